"""Layers that train in float8."""

from float8_scalar.nn import migration  # noqa: F401
from float8_scalar.nn.functional import grouped_mm
from float8_scalar.nn.fuse.mlp import GatedMLP
from float8_scalar.nn.linear import Linear
from float8_scalar.nn.loss import linear_cross_entropy

__all__ = ["GatedMLP", "Linear", "grouped_mm", "linear_cross_entropy"]
