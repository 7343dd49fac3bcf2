"""Layers that train in float8."""

from float8_scalar.nn.fused_modules import GatedMLP
from float8_scalar.nn.grouped import grouped_mm
from float8_scalar.nn.modules import Linear

__all__ = ["GatedMLP", "Linear", "grouped_mm"]
