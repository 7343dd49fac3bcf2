"""Recipes: how each operand of a linear layer's three products is cast."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from float8_scalar.cast import Cast

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

Scale = str | float | Tensor
Product = tuple[Cast | None, Cast | None] | None


@dataclass(frozen=True)
class Recipe:
    """The casts of a linear layer's three products. By default, those of "tensorwise".

    Each product takes a `Cast` pair. None leaves an operand, or a product, in high precision.
    An operand that is a `Float8Tensor` already enters the forward product as it is.

    Args:
        output: The casts of (input, weight).
        grad_input: Those of (gradient, weight).
        grad_weight: Those of (gradient, input).
        history: The number of backward passes whose largest magnitude sets a delayed scale.
        margin: A delayed scale leaves room for 2 ** margin times that magnitude.
        recast_weight: Backward casts the rounded weight that forward used, not the original.
        fast_accum: Lets the forward product use the faster, less exact accumulation of GPU kernels.

    Raises:
        TypeError: A product is neither None nor a pair.
        ValueError: `history` is not positive, or `margin` is outside 0 to 16.

    Example:
        >>> recipe = f8.Recipe(grad_weight=None)  # the weight's gradient stays in high precision
        >>> f8.nn.Linear(8, 8, recipe=recipe).recipe.grad_weight is None
        True
    """

    output: Product = field(default_factory=lambda: (Cast(), Cast()))
    grad_input: Product = field(default_factory=lambda: (Cast(E5M2), Cast()))
    grad_weight: Product = field(default_factory=lambda: (Cast(E5M2), Cast()))
    history: int = 16
    margin: int = 0
    recast_weight: bool = False
    fast_accum: bool = True

    def __post_init__(self) -> None:
        for name in ("output", "grad_input", "grad_weight"):
            pair = getattr(self, name)
            if pair is not None and not (
                isinstance(pair, tuple)
                and len(pair) == 2
                and all(cast is None or isinstance(cast, Cast) for cast in pair)
            ):
                raise TypeError(f"{name} is {pair!r}; accepted are None and a tuple of two Casts")
        if type(self.history) is not int or self.history < 1:
            raise ValueError(f"history is {self.history!r}; accepted is a positive integer")
        if type(self.margin) is not int or not 0 <= self.margin <= 16:
            raise ValueError(f"margin is {self.margin!r}; accepted are the integers 0 to 16")

    @staticmethod
    def named(name: str) -> "Recipe":
        """The recipe that a name stands for, to inspect or to vary with `dataclasses.replace`.

        Args:
            name: "tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8", "delayed" or
                "speculative".

        Raises:
            ValueError: The name is another.

        Example:
            >>> f8.Recipe.named("blockwise").output[1].block
            (128, 128)
        """
        if not isinstance(name, str) or name not in NAMED:
            raise ValueError(f"recipe is {name!r}; accepted are {', '.join(NAMED)} and a Recipe")
        return NAMED[name]

    @staticmethod
    def delayed(history: int = 16, margin: int = 0) -> "Recipe":
        """A recipe that scales inputs and gradients from earlier steps, and weights from this one.

        Args:
            history: As in `Recipe`.
            margin: As in `Recipe`.

        Example:
            >>> f8.Recipe.delayed(history=1024).is_delayed
            True
        """
        x, w, g = Cast(scale="delayed"), Cast(), Cast(E5M2, scale="delayed")
        return Recipe((x, w), (g, w), (g, x), history, margin)

    @staticmethod
    def fixed(input: Scale = "amax", weight: Scale = "amax", grad: Scale = "amax") -> "Recipe":
        """A tensorwise recipe with scales of your own, such that `value = float8 * scale`.

        Args:
            input: The input's scale: a float, or a one-element tensor that you may change in place
                between steps. With "amax" the scale is found on each call.
            weight: The same for the weight.
            grad: The same for the output's gradient.

        Example:
            >>> f8.Recipe.fixed(input=0.5).output[0].scale
            0.5
        """
        x, w, g = Cast(scale=input), Cast(scale=weight), Cast(E5M2, scale=grad)
        return Recipe((x, w), (g, w), (g, x))

    @property
    def casts(self) -> tuple[Cast | None, ...]:
        """All six, in the order of the fields."""
        none = (None, None)
        return (*(self.output or none), *(self.grad_input or none), *(self.grad_weight or none))

    @property
    def serves(self) -> bool:
        """Whether it takes the weight as it is, rounds nothing for its gradient, and has no state.
        Such is the recipe of a layer from `quantize_`."""
        x, weight, grad, weight_again, *for_weight = self.casts
        has_state = any(
            c is not None and c.scaling in ("delayed", "speculative") for c in (x, grad)
        )
        casts_weight = any(cast is not None for cast in (weight, weight_again, *for_weight))
        return not (has_state or casts_weight or (self.fast_accum and x is not None))

    @property
    def is_delayed(self) -> bool:
        """Whether any scale comes from earlier steps."""
        return any(cast is not None and cast.scaling == "delayed" for cast in self.casts)

    @property
    def is_speculative(self) -> bool:
        """Whether any scale is guessed from the last call, and checked during the cast."""
        return any(cast is not None and cast.scaling == "speculative" for cast in self.casts)


def as_recipe(recipe: "Recipe | str") -> Recipe:
    return recipe if isinstance(recipe, Recipe) else Recipe.named(recipe)


def name_of(recipe: Recipe) -> str:
    if any(cast is not None and cast.scaling == "fixed" for cast in recipe.casts):
        return "fixed"
    return next((name for name, known in NAMED.items() if known == recipe), "custom")


# Power-of-two scales round a value alike along rows and along columns.
_ROW = Cast(block=(1, None), scale="pow2")
_STRIP, _TILE = Cast(block=(1, 128)), Cast(block=(128, 128))
# The specification's scale can clip a block's largest value, which would bias gradients.
_MX, _MX_UP = Cast(block=(1, 32), scale="mx"), Cast(block=(1, 32), scale="pow2")
_COARSE, _COARSE_GRAD = Cast(scale="speculative"), Cast(E5M2, scale="speculative")

NAMED = {
    "tensorwise": Recipe(),
    "rowwise": Recipe((_ROW, _ROW), (_ROW, _ROW), (_ROW, _ROW)),
    "rowwise_with_gw_hp": Recipe((_ROW, _ROW), (_ROW, Cast(scale="pow2")), None),
    "blockwise": Recipe((_STRIP, _TILE), (_STRIP, _TILE), (_STRIP, _STRIP), fast_accum=False),
    "mxfp8": Recipe((_MX, _MX), (_MX_UP, _MX), (_MX_UP, _MX), recast_weight=True, fast_accum=False),
    "delayed": Recipe.delayed(),
    "speculative": Recipe((_COARSE, _COARSE), (_COARSE_GRAD, _COARSE), (_COARSE_GRAD, _COARSE)),
}
