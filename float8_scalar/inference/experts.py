"""Rounding the inputs of stacked experts, whatever product their own `forward` calls."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from float8_scalar.tensor import quantize

_PRODUCTS = ("linear", "matmul", "bmm", "grouped_mm", "_grouped_mm", "grouped_mm_fallback")


class RoundedInputs(TorchFunctionMode):
    """Each token gets a scale for every `width` features, or one if that is None."""

    def __init__(self, dtype: torch.dtype, width: int | None, scale: str) -> None:
        super().__init__()
        self.dtype, self.width, self.scale = dtype, width, scale

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", None)
        if name in _PRODUCTS and len(args) > 1:
            a, b, *rest = args
            if name == "bmm" and b.shape[-1] == 1:  # each token is a column after its own matrix
                args = a, quantize(b, self.dtype, (self.width, 1), self.scale), *rest
            else:
                args = quantize(a, self.dtype, (self.width,), self.scale), b, *rest
        return func(*args, **(kwargs or {}))
