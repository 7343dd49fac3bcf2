"""A gated MLP that is fused from the start."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from float8_scalar.kernels.computed import ACTIVATIONS
from float8_scalar.nn.fuse.fusing import candidates, mark
from float8_scalar.nn.linear import Linear
from float8_scalar.recipe import Recipe


class GatedMLP(Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))` in float8, fused as by `fuse`.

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
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        recipe: Recipe | str = "tensorwise",
        compact: bool = False,
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}; accepted are {', '.join(ACTIVATIONS)}")
        self.gate_proj = Linear(in_features, hidden_features, bias, device, dtype, recipe)
        self.up_proj = Linear(in_features, hidden_features, bias, device, dtype, recipe)
        self.down_proj = Linear(hidden_features, in_features, bias, device, dtype, recipe)
        self.activation, self.compact = activation, compact

    @property
    def compact(self) -> bool:
        """Whether backward gets gate and up in float8."""
        fusion = getattr(self.gate_proj, "_fusion", None)
        return fusion is not None and fusion.compact

    @compact.setter
    def compact(self, compact: bool) -> None:
        self._is_compact = bool(compact)  # which a later `fuse` keeps
        for candidate in candidates(self):
            mark(candidate, self._is_compact)

    def forward(self, x: Tensor) -> Tensor:
        gate, how = self.gate_proj(x), "tanh" if self.activation == "gelu_tanh" else "none"
        gate = F.silu(gate) if self.activation == "silu" else F.gelu(gate, approximate=how)
        return self.down_proj(gate * self.up_proj(x))

    def extra_repr(self) -> str:
        return f"activation={self.activation}, compact={self.compact}"
