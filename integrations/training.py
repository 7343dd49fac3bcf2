"""What each training framework's integration does to a model."""

import dataclasses
from typing import Literal

from torch.nn import Module

from float8_scalar.nn.fuse.fusing import fuse
from float8_scalar.nn.trained_weights import Converted
from float8_scalar.nn.walk.choosing import spared_by
from float8_scalar.nn.walk.converting import check_weights, convert
from float8_scalar.nn.walk.layers import Filter, check_filter
from float8_scalar.optim.residual import is_float8
from float8_scalar.recipe import Recipe, as_recipe

Weights = Literal["float8"] | None
Fuse = bool | Literal["compact"]


@dataclasses.dataclass(frozen=True)
class Conversion:
    recipe: Recipe | str
    filter: Filter | None
    weights: Weights
    fuse: Fuse

    def __post_init__(self) -> None:
        as_recipe(self.recipe), check_filter(self.filter)  # type: ignore[func-returns-value]
        check_weights(self.weights)
        if self.fuse not in (False, True, "compact"):
            raise ValueError(f'fuse is {self.fuse!r}; accepted are False, True and "compact"')

    def apply(self, model: Module, loss: bool = False) -> None:
        """With no filter, a language model's output layer stays in high precision."""
        spared = spared_by(model, self.filter)
        convert(
            model, self.recipe, self.filter or (lambda m, _: m not in spared), weights=self.weights
        )
        if self.fuse or loss:
            fuse(model, None if self.fuse else lambda *_: False, self.fuse == "compact", loss=loss)

    def apply_to_reference(self, reference: Module, model: Module) -> None:
        """It rounds as `model` does, and keeps its weights as they are: it may be sharded by now,
        or be averaged with the model later."""
        recipes: dict[Recipe, set[str]] = {}
        for name, layer in model.named_modules():
            if isinstance(layer, Converted):
                is_stored = any(map(is_float8, layer.parameters(False)))
                recipe = _as_stored(layer.recipe) if is_stored else layer.recipe
                recipes.setdefault(recipe, set()).add(_bare(name))
        for recipe, names in recipes.items():
            convert(reference, recipe, lambda _, name, names=names: _bare(name) in names)  # type: ignore[misc]
        if self.fuse:
            fuse(reference)


def _bare(name: str) -> str:
    """Without the parts that compiling, checkpointing and PEFT add."""
    added = ("_orig_mod", "_checkpoint_wrapped_module", "base_layer")
    return ".".join(x for x in name.removeprefix("base_model.model.").split(".") if x not in added)


def _as_stored(recipe: Recipe) -> Recipe:
    x, weight = recipe.casts[:2]
    assert weight is not None
    return dataclasses.replace(recipe, output=(x, dataclasses.replace(weight, scale="pow2")))


def send_float8(model: Module, weights: bool, gradients: bool) -> None:
    """Call this before FSDP2 shards the model."""
    from float8_scalar.integrations import distributed

    def on_first_call(sharded: Module, _: object) -> None:
        hook.remove()
        distributed.enable_float8_reduce_scatter(sharded)

    if weights:
        distributed.enable_float8_all_gather(model)
    if gradients:
        hook = model.register_forward_pre_hook(on_first_call)
