"""Linear layers whose products run in float8."""

import copyreg
import itertools
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.compat import callers
from float8_scalar.nn import delayed
from float8_scalar.nn.functional import stateful_linear
from float8_scalar.nn.pickling import reduced
from float8_scalar.nn.recipes import Recipe, as_recipe, name_of
from float8_scalar.nn.sharded import check_shards
from float8_scalar.tensor.dtensors import from_local, group_names, is_dtensor, local

_created = itertools.count()
# A copy or a pickle of a layer starts without these.
_LOCAL = ("_probe", "_amax_groups", "_guesses")


class Float8Layer(torch.nn.Module):
    """What a layer gains by conversion. It adds no parameter."""

    weight: Tensor
    bias: Tensor | None
    amax_history: Tensor | None
    original_class: type  # what the layer was
    transposed = False  # the weight is (in_features, out_features), as in GPT-2's Conv1D

    _probe: Tensor | None = None
    _guesses: Tensor | None = None  # the last speculative scales. No result depends on them
    _place: tuple[int, int] | None = None  # among the siblings that share casts; set by `fuse`
    _joined_with: tuple["Float8Layer", ...] = ()  # gate and up, whose weights `fuse` casts as one
    _amax_groups: tuple[str, ...] = ()  # the process groups that share one history
    _gatherer: Any = None  # set by `enable_float8_all_gather`
    _rank_order: int  # gives the layers the same order on every rank

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | str) -> None:
        check_shards(self, as_recipe(recipe), self.transposed)
        self._recipe = as_recipe(recipe)
        history = self._buffers.get("amax_history")
        if not self._recipe.is_delayed:
            self._set_history(None)
        elif history is None or history.shape[1] != self._recipe.history:
            self._set_history(delayed.new_history(self._recipe.history, self.weight.device))
        self._place_guesses()

    def __setattr__(self, name: str, value: Any) -> None:
        """Sharding shows in what torch assigns. That tells which ranks share the history, and lets
        a set-up that cannot work fail in the call that makes it."""
        super().__setattr__(name, value)
        if name == compat.PARALLEL_MARK:
            check_shards(self, self._recipe, self.transposed)
        elif name == compat.FSDP_MARK and self._gatherer is not None:
            self._gatherer.check(self)
        elif name in ("weight", "recipe") and is_dtensor(self.weight):
            groups = group_names(self.weight.device_mesh)  # type: ignore[attr-defined]
            self._amax_groups = tuple(dict.fromkeys(self._amax_groups + groups))
        if name == "weight" and "_recipe" in vars(self) and value is not None:
            self._place_guesses()

    def _place_guesses(self) -> None:
        """They follow the weight's device. They are no buffer, as they are not to be saved."""
        guesses = None
        if self._recipe.is_speculative:
            guesses, device = self._guesses, self.weight.device
            if guesses is None or guesses.device != device:
                with torch.inference_mode(False):
                    guesses = kernels.new_guesses(3, device)
        vars(self)["_guesses"] = guesses

    def _set_history(self, history: Tensor | None) -> None:
        self._buffers["amax_history"] = history
        self._probe = None if history is None else delayed.new_probe(self)
        if history is not None:
            vars(self).setdefault("_rank_order", next(_created))

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.t() if self.transposed else self.weight
        history, probe = self._history_and_probe()
        state = history, probe, self._guesses, self._place
        return stateful_linear(input, weight, self.bias, self._recipe, *state)

    def _history_and_probe(self) -> tuple[Tensor | None, Tensor | None]:
        if self._probe is None:
            return None, None
        if self.training:
            delayed.join_ddp()
        return self.amax_history, self._probe if self.training else None

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"recipe={name_of(self._recipe)}"]))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The history follows the device. It ignores `half()`, and starts empty after meta."""
        before = self.amax_history
        super()._apply(fn, recurse)
        if before is not None and self.amax_history is not None:
            history = delayed.new_history(before.shape[1], self.amax_history.device)
            if history.device != before.device:
                before = history if before.is_meta else history.copy_(local(before))
            self._set_history(before)
        self._place_guesses()
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """A checkpoint with weights but no history starts the history afresh."""
        key, weight = prefix + "amax_history", state.get(prefix + "weight")
        if self.amax_history is not None and key not in state and weight is not None:
            empty = delayed.new_history(self._recipe.history, weight.device)
            state[key] = (
                from_local(empty, self.amax_history) if is_dtensor(self.amax_history) else empty
            )
        super()._load_from_state_dict(state, prefix, *args)
        self._set_history(self.amax_history)

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = {name: value for name, value in self.__getstate__().items() if name not in _LOCAL}
        if not callers.peft_copies_to_train():
            return reduced(self, float8_class, state)
        for name in ("_recipe", "_rank_order", "_place", "_joined_with"):
            state.pop(name, None)
        state["_buffers"] = {n: t for n, t in self._buffers.items() if n != "amax_history"}
        return copyreg.__newobj__, (self.original_class,), state  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._set_history(self.amax_history)
        self._place_guesses()


class Linear(Float8Layer, torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear` with float8 products. Its parameters stay in high precision.

    Args:
        in_features: The size of the input's last dimension.
        out_features: The size of the output's.
        bias: Whether to add a bias.
        device: That of the parameters.
        dtype: That of the parameters.
        recipe: A `Recipe`, or a name that `Recipe.named` lists. Assign to `layer.recipe` to change
            it later.

    Raises:
        ValueError: The recipe is unknown.

    Example:
        >>> layer = f8.nn.Linear(64, 10, recipe="rowwise")
        >>> layer(torch.randn(32, 64)).sum().backward()
        >>> layer.weight.grad.dtype
        torch.float32
    """

    original_class = torch.nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        recipe: Recipe | str = "tensorwise",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = recipe


@cache
def float8_class(original: type) -> type[Float8Layer]:
    """The float8 subclass of `original`, so that `isinstance` checks on a layer keep holding."""
    if original is torch.nn.Linear:
        return Linear
    attributes: dict[str, Any] = {"original_class": original}
    if not issubclass(original, torch.nn.Linear):
        attributes |= {"transposed": True, "__repr__": torch.nn.Module.__repr__}
    return type(f"Float8{original.__name__}", (Float8Layer, original), attributes)
