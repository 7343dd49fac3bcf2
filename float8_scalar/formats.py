"""The float8 formats and their limits."""

from typing import NamedTuple

import torch


class Format(NamedTuple):
    max: float
    mantissa_bits: int
    bias: int
    has_inf: bool
    unsigned_zero: bool  # the "fnuz" formats spend the code of -0 on their only NaN

    @property
    def nan_code(self) -> int:
        """The byte that every back end writes for NaN."""
        return 0x80 if self.unsigned_zero else 0x7F


FORMATS = {
    torch.float8_e4m3fn: Format(448.0, 3, 7, has_inf=False, unsigned_zero=False),
    torch.float8_e5m2: Format(57344.0, 2, 15, has_inf=True, unsigned_zero=False),
    torch.float8_e4m3fnuz: Format(240.0, 3, 8, has_inf=False, unsigned_zero=True),
    torch.float8_e5m2fnuz: Format(57344.0, 2, 16, has_inf=False, unsigned_zero=True),
}

HIGH_PRECISION = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def format_of(dtype: object, what: str = "dtype") -> Format:
    if not isinstance(dtype, torch.dtype) or dtype not in FORMATS:
        raise TypeError(f"{what} is {dtype!r}; accepted are {', '.join(map(str, FORMATS))}")
    return FORMATS[dtype]


def check_high_precision(dtype: object, what: str) -> None:
    if dtype not in HIGH_PRECISION:
        raise TypeError(f"{what} is {dtype!r}; accepted are {', '.join(map(str, HIGH_PRECISION))}")


def scale_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the scale, and of the arithmetic, for values of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32
