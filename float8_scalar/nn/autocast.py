"""`autocast`: every product with a parameter in float8, with no change to the model."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ContextDecorator
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar import compat
from float8_scalar.compat import OpArgument
from float8_scalar.products.interception import WeightProducts, parameter_of, with_source
from float8_scalar.recipe import Recipe, as_recipe


class Seen(NamedTuple):
    """One kind of product that an `autocast` block met."""

    function: str
    parameter: str | None  # its name in the model, or else its shape
    left_because: str | None  # None if it ran in float8
    calls: int


class autocast(ContextDecorator):
    """A context, or a decorator, in which products of activations with parameters run in float8.

    It takes `F.linear`, `@`, `matmul`, `addmm`, `bmm`, `einsum`, grouped products and the
    projections of `nn.MultiheadAttention`, also with a view, slice or cast of the parameter.
    Backward and activation checkpointing follow the same recipe, wherever they run. The innermost
    block decides, converted layers keep their own recipes, and other threads are not affected.

    Args:
        recipe: A `Recipe`, or its name.
        filter: A function `(parameter) -> bool` that chooses among the parameters.

    Raises:
        ValueError: The recipe is unknown, or is delayed, which needs a layer to hold its history.

    Example:
        >>> weight, x = nn.Parameter(torch.randn(8, 4)), torch.randn(2, 8)
        >>> with f8.autocast("rowwise") as products:
        ...     y = torch.einsum("bi,io->bo", x, weight)
        >>> products.report()
        [Seen(function='einsum', parameter='(8, 4)', left_because=None, calls=1)]
    """

    def __init__(
        self, recipe: Recipe | str = "tensorwise", filter: Callable[[Tensor], bool] | None = None
    ) -> None:
        self._recipe, self._filter = as_recipe(recipe), filter
        if self._recipe.is_delayed:
            raise ValueError(
                "delayed scaling keeps a history, which f8.autocast has nowhere to store; use "
                '"speculative", or f8.convert'
            )
        if filter is not None and not callable(filter):
            raise TypeError(f"filter is {filter!r}; accepted is a function (parameter) -> bool")
        self._seen: Counter[tuple[str, Tensor | None, str | None]] = Counter()

    def __enter__(self) -> Self:
        _Autocasting(self, is_recomputing=False).__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        compat.pop_function_mode()

    def report(self, model: Module | None = None) -> list[Seen]:
        """The products of eager code so far: which it took, and which it left and why.

        Args:
            model: It gives the parameters their names.
        """
        named = () if model is None else model.named_parameters()
        names: dict[Tensor, str] = {p: name for name, p in named}
        return [
            Seen(function, None if p is None else names.get(p, str(tuple(p.shape))), why, calls)
            for (function, p, why), calls in self._seen.items()
        ]


class _Autocasting(WeightProducts):
    decides_for_all = True

    def __init__(self, block: autocast, is_recomputing: bool) -> None:
        super().__init__()
        self.block, self.is_recomputing = block, is_recomputing
        # Those that began before the block will enter it again themselves.
        if not torch.compiler.is_compiling():
            self.checkpoints = weakref.WeakSet(compat.open_checkpoints(True))

    def recipe_for(self, parameter: Tensor) -> Recipe | None:
        chosen = self.block._filter is None or self.block._filter(parameter)
        return self.block._recipe if chosen else None

    def note(self, function: str, parameter: Tensor | None, why: str | None) -> None:
        if not torch.compiler.is_compiling():
            self.block._seen[function.replace("__", ""), parameter, why] += not self.is_recomputing
            self._follow_checkpoints(is_thorough=not torch.is_grad_enabled())

    def __torch_function__(
        self,
        func: Callable[..., OpArgument],
        types: object,
        args: tuple[OpArgument, ...] = (),
        kwargs: Mapping[str, OpArgument] | None = None,
    ) -> OpArgument:
        if not torch.compiler.is_compiling():
            self._follow_checkpoints(is_thorough=False)
        return super().__torch_function__(func, types, args, kwargs)

    def _follow_checkpoints(self, is_thorough: bool) -> None:
        """torch's recomputation restores its own autocast, and no function mode."""
        for checkpoint, arguments in compat.open_checkpoints(is_thorough).items():
            if checkpoint not in self.checkpoints:
                self.checkpoints.add(checkpoint)
                sources = [parameter_of(each) for each in arguments]
                compat.wrap_recomputation(checkpoint, partial(_recomputed, self.block, sources))


def _recomputed(
    block: autocast, sources: list[Tensor | None], function: Callable[..., object], *args: object
) -> object:
    """`sources` are the parameters behind the arguments, which a reentrant checkpoint detaches."""
    for argument, parameter in zip(args, sources, strict=False):
        if parameter is not None:
            with_source(argument, parameter)
    with _Autocasting(block, is_recomputing=True):
        return function(*args)
