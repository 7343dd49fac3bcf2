"""Linear layers whose products run in float8."""

import itertools
import weakref
from collections.abc import Callable
from functools import cache
from typing import Self

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.cast import Cast
from float8_scalar.kernels.reference import delayed_scale
from float8_scalar.nn.classes import derived
from float8_scalar.nn.fuse.marks import Fusion, fusion_in_graphs
from float8_scalar.nn.trained_weights import Converted, share_residuals
from float8_scalar.products import delayed
from float8_scalar.products.plans import plan_of
from float8_scalar.products.product import Projection, product
from float8_scalar.products.sharded import check_blocks
from float8_scalar.recipe import Recipe
from float8_scalar.tensor import Float8Tensor
from float8_scalar.tensor.dtensors import from_local, group_names, is_dtensor, local

_created = itertools.count()


class Float8Layer(Converted):
    """A base class of every converted linear layer. It adds no parameter.

    Example:
        >>> from float8_scalar.integrations.torchao import Float8Linear
        >>> isinstance(f8.convert(nn.Linear(8, 8)), Float8Linear)
        True
    """

    weight: Tensor
    bias: Tensor | None
    amax_history: Tensor | None
    transposed = False  # the weight is (in_features, out_features), as in GPT-2's Conv1D

    _probe: Tensor | None = None
    _guesses: Tensor | None = None
    _fusion: Fusion | None = None
    _amax_groups: tuple[str, ...] = ()  # the process groups that share one history
    _rank_order: int  # gives the layers the same order on every rank

    _unsaved = ("_probe", "_amax_groups", "_guesses")
    _settings = (*_unsaved, "amax_history", "_recipe", "_rank_order", "_fusion")

    def _take_recipe(self, recipe: Recipe) -> None:
        check_shards(self, recipe, self.transposed)
        super()._take_recipe(recipe)
        history = self._buffers.get("amax_history")
        if not self._recipe.is_delayed:
            self._set_history(None)
        elif history is None or history.shape[1] != self._recipe.history:
            self._set_history(delayed.new_history(self._recipe.history, self.weight.device))
        self._place_guesses()

    def __setattr__(self, name: str, value: Tensor | torch.nn.Module) -> None:
        """Sharding shows in what torch assigns. That tells which ranks share the history, and lets
        a set-up that cannot work fail in the call that makes it."""
        super().__setattr__(name, value)
        if name == compat.PARALLEL_MARK:
            check_shards(self, self._recipe, self.transposed)
        elif name == compat.FSDP_MARK and self._gatherer is not None:
            self._gatherer.check(self)
        elif name in ("weight", "recipe") and is_dtensor(self.weight):
            groups = group_names(self.weight.device_mesh)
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
        self._probe = None if history is None else delayed.new_probe(self)  # type: ignore[arg-type]
        if history is not None:
            vars(self).setdefault("_rank_order", next(_created))

    def forward(self, input: Tensor) -> Tensor:
        history, probe = None, self._probe if self.training else None
        if self._probe is not None:
            history = self.amax_history
            if self.training:
                join_ddp()
        try:  # `Module.__getattr__` takes as long as a launch
            weight, bias = self._parameters["weight"], self._parameters["bias"]
        except KeyError:
            weight, bias = self.weight, self.bias  # type: ignore[assignment]
        assert weight is not None
        if type(weight) is Float8Tensor:
            share_residuals()
        layer = Projection(weight, bias, history, probe, self._guesses, self.transposed)
        fusion = self._fusion
        if fusion is None and torch.compiler.is_dynamo_compiling():
            fusion = fusion_in_graphs(self._recipe)
        return (product if fusion is None else fusion.product)(input, layer, self._recipe)

    def _input_scale(self, cast: Cast) -> Tensor | None:
        if self.amax_history is None or self.amax_history.is_meta or cast.scaling != "delayed":
            return super()._input_scale(cast)
        past = local(self.amax_history)[0].amax()
        return delayed_scale(past, past, self._recipe.margin, cast.dtype) if past > 0 else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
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

    def _load_from_state_dict(
        self, state: dict[str, Tensor], prefix: str, *args: compat.OpArgument
    ) -> None:
        """A checkpoint with weights but no history starts the history afresh."""
        key, weight = prefix + "amax_history", state.get(prefix + "weight")
        if self.amax_history is not None and key not in state and weight is not None:
            empty = delayed.new_history(self._recipe.history, weight.device)
            state[key] = (
                from_local(empty, self.amax_history) if is_dtensor(self.amax_history) else empty
            )
        super()._load_from_state_dict(state, prefix, *args)
        self._set_history(self.amax_history)

    def __setstate__(self, state: dict[str, object]) -> None:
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
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        recipe: Recipe | str = "tensorwise",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = recipe


@cache
def float8_class(original: type) -> type[Float8Layer]:
    if original is torch.nn.Linear:
        return Linear
    return derived("Float8", Float8Layer, original, float8_class)


Linear.derive = staticmethod(float8_class)


def check_shards(layer: torch.nn.Module, recipe: Recipe, transposed: bool) -> None:
    """Raise if the layer's tensor parallelism rules out `recipe`. FSDP's shards rule out none."""
    parallel = compat.PARALLEL_MARK in vars(layer) and compat.FSDP_MARK not in vars(layer)
    if parallel and is_dtensor(layer.weight):
        check_blocks(plan_of(recipe), layer.weight, transposed)


_joined: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


@compat.run_while_tracing
def join_ddp() -> None:
    """Make the layers of the running DDP model share their histories. Where ranks may use
    different layers, DDP's broadcast of buffers keeps them alike instead."""
    ddp = compat.active_ddp()
    if ddp is not None and not ddp.find_unused_parameters and ddp not in _joined:
        _joined.add(ddp)
        for layer in ddp.modules():
            if isinstance(layer, Float8Layer):
                groups = *layer._amax_groups, ddp.process_group.group_name
                layer._amax_groups = tuple(dict.fromkeys(groups))
