"""What a module's class gains when it is fused.

Each call first asks whether the fused function still stands for the module's own forward. If a
hook, an adapter or a shard has come between, that forward runs instead.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar import compat
from float8_scalar.kernels.computed import ACTIVATIONS, activate
from float8_scalar.nn.frozen import FrozenLayer, gate_and_up
from float8_scalar.nn.gated import gated_mlp
from float8_scalar.nn.modules import Float8Layer, Linear
from float8_scalar.nn.pickling import reduced
from float8_scalar.nn.recipes import Recipe
from float8_scalar.nn.rms_norm import rms_norm
from float8_scalar.tensor import Float8Tensor
from float8_scalar.tensor.dtensors import is_dtensor


class Fused(Module):
    """`_fusion` is what `matching.py` found the module to be. Pickles hold it, so it is a dict."""

    original_class: type
    _fusion: dict[str, Any]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, Fused):  # reverted since an offloading hook kept this method
            return type(self).forward(self, *args, **kwargs)
        inputs = (*args, *kwargs.values())
        is_named = not kwargs or self._fusion["argument"] in kwargs
        if len(inputs) == 1 and is_named and runs_fused(self, inputs[0]):
            return self._fused_forward(inputs[0])
        return super().forward(*args, **kwargs)

    def _fused_forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _obstacle(self) -> str | None:
        """The forward was traced with the settings that the module had then."""
        for name, before in self._fusion["settings"].items():
            now = getattr(self, name, None)
            if now is not before if callable(before) else now != before:
                return f"{name} has changed since it was fused"
        return None

    def __reduce_ex__(self, protocol: Any) -> Any:
        derive = fused_mlp_class if isinstance(self, FusedMLP) else fused_norm_class
        return reduced(self, derive, self.__getstate__())


def runs_fused(module: Any, x: Any) -> bool:
    if not isinstance(x, Tensor) or is_dtensor(x) or x.is_nested or x.ndim == 0:
        return False
    if compat.in_func_transform() or isinstance(x, Float8Tensor):
        return False
    if isinstance(module, FusedNorm):
        weight = _weight_of(module)
        fits = x.shape[-1:] == weight.shape and x.is_floating_point()
        return fits and not is_dtensor(weight) and module._obstacle() is None
    if module._obstacle() is not None:
        return False
    return not any(is_dtensor(_weight_of(layer)) for layer in module._layers())


def _weight_of(module: Any) -> Tensor:
    """`Module.__getattr__` is slow beside the work for one token."""
    weight = module._parameters.get("weight")
    return module.weight if weight is None else weight


def bypassed(module: Module) -> str | None:
    """Why the children of `module` must be called one by one, if they must."""
    for name, child in module._modules.items():
        if child is None:
            continue
        if compat.PARALLEL_MARK in child.__dict__:
            return f"{name} is tensor parallel"
        if compat.has_hooks(child) or "forward" in child.__dict__:
            return f"{name} has hooks, from your code, from sharding or from offloading"
        if reason := bypassed(child):
            return f"{name}.{reason}"
    return None


def mlp_obstacle(layers: list[Any]) -> str | None:
    """Why these layers cannot be one function: gate, up and down, or a joined layer and down."""
    kind: Any = FrozenLayer if isinstance(layers[0], FrozenLayer) else Float8Layer
    for layer in layers:
        if not isinstance(layer, kind) or type(layer).forward is not kind.forward:
            return "one of its projections is not a converted linear layer; an adapter, say"
        if layer.transposed:
            return "its weights are transposed"
    gate, up = layers[0], layers[-2]
    if gate is up:
        return None
    if kind is FrozenLayer:
        return (
            None
            if gate.activations == up.activations
            else "only one of gate and up rounds its input"
        )
    if gate.recipe is not up.recipe and not _same_recipe(gate.recipe, up.recipe):
        return "gate and up have different recipes"
    if gate.weight.dtype != up.weight.dtype or (gate.bias is None) != (up.bias is None):
        return "gate and up differ in dtype, or only one has a bias"
    if gate._gatherer is not up._gatherer:
        return "only one of gate and up has a float8 all-gather"
    if gate._gatherer is None and any(isinstance(x.weight, Float8Tensor) for x in (gate, up)):
        return "gate or up has a float8 weight"
    return None


def _same_recipe(first: Recipe, second: Recipe) -> bool:
    scales = [c.scale for c in (*first.casts, *second.casts) if c is not None]
    return not any(isinstance(scale, Tensor) for scale in scales) and first == second


class FusedMLP(Fused):
    def _layers(self) -> list[Any]:
        return [self._modules.get(name) for name in self._fusion["layers"]]

    def _obstacle(self) -> str | None:
        for name, child in self._fusion["children"].items():
            if self._modules.get(name) is not child:
                return f"{name} was replaced since it was fused; by an adapter, say"
        return super()._obstacle() or bypassed(self) or mlp_obstacle(self._layers())

    def _fused_forward(self, x: Tensor) -> Tensor:
        return _run_mlp(x, self._layers(), self._fusion["activation"], self._fusion["compact"])


def _run_mlp(x: Tensor, layers: list[Any], activation: str, compact: bool) -> Tensor:
    if not isinstance(layers[0], FrozenLayer):
        return gated_mlp(x, layers, activation, compact)
    gate, up = gate_and_up(x, *layers[:2]) if len(layers) == 3 else layers[0](x).chunk(2, -1)
    return layers[-1].forward(activate(gate, activation) * up)


class FusedNorm(Fused):
    weight: Tensor

    def _obstacle(self) -> str | None:
        is_float8 = isinstance(_weight_of(self), Float8Tensor)
        return "its weight is float8" if is_float8 else super()._obstacle()

    def _fused_forward(self, x: Tensor) -> Tensor:
        fusion, weight = self._fusion, _weight_of(self)
        eps = getattr(self, fusion["eps"])
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
        return rms_norm(x, weight, eps, fusion["offset"], norm_dtype(fusion["dtype"], x, weight))


def norm_dtype(rule: str, x: Tensor, weight: Tensor) -> torch.dtype:
    if rule == "promoted":
        return torch.promote_types(x.dtype, weight.dtype)
    return x.dtype if rule == "input" else weight.dtype


def _derived(base: type, original: type) -> type:
    """A subclass of `original`, so that `isinstance` checks on the module keep holding."""
    return type(f"Fused{original.__name__}", (base, original), {"original_class": original})


@cache
def fused_mlp_class(original: type) -> type:
    return _derived(FusedMLP, original)


@cache
def fused_norm_class(original: type) -> type:
    return _derived(FusedNorm, original)


def join(layers: list[Any]) -> None:
    """Tell gate and up of each other, so that an all-gather can give them one scale. Frozen ones
    share their input's cast also once adapters have come between."""
    for place, layer in enumerate(layers[:-1] if len(layers) == 3 else ()):
        if isinstance(layer, FrozenLayer):
            layer._place = place, 2
        else:
            layer._joined_with = tuple(layers[:-1])


class GatedMLP(Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))` in float8, as one function.

    Args:
        in_features: The size of the input's last dimension, and of the output's.
        hidden_features: The size of gate and of up.
        activation: "silu", "gelu", or "gelu_tanh" for GELU's tanh approximation.
        bias: Whether the three projections have biases.
        device: That of the parameters.
        dtype: That of the parameters, which stay in high precision.
        recipe: A `Recipe`, or a name that `Recipe.named` lists.
        compact: Keep gate and up in float8 for backward, which halves their memory.

    Raises:
        ValueError: The activation or the recipe is unknown.

    Example:
        >>> mlp = f8.nn.GatedMLP(64, 256, recipe="speculative")
        >>> mlp(torch.randn(2, 8, 64)).shape
        torch.Size([2, 8, 64])
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        activation: str = "silu",
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        recipe: Recipe | str = "tensorwise",
        compact: bool = False,
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}; accepted are {', '.join(ACTIVATIONS)}")
        self.activation, self.compact = activation, compact
        self.gate_proj = Linear(in_features, hidden_features, bias, device, dtype, recipe)
        self.up_proj = Linear(in_features, hidden_features, bias, device, dtype, recipe)
        self.down_proj = Linear(hidden_features, in_features, bias, device, dtype, recipe)
        join(self._layers())

    def _layers(self) -> list[Any]:
        return [self.gate_proj, self.up_proj, self.down_proj]

    def _obstacle(self) -> str | None:
        return bypassed(self) or mlp_obstacle(self._layers())

    def forward(self, x: Tensor) -> Tensor:
        if runs_fused(self, x):
            return _run_mlp(x, self._layers(), self.activation, self.compact)
        return self.down_proj(activate(self.gate_proj(x), self.activation) * self.up_proj(x))

    def extra_repr(self) -> str:
        return f"activation={self.activation}, compact={self.compact}"
