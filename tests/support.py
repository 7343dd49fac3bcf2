"""What the tests share."""

import torch

import float8_scalar as f8

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FORMATS = [E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]

# name -> (block, scale rule). "ragged" divides none of the usual sizes.
GRANULARITIES = {
    "tensorwise": (None, None),
    "rowwise": ((1, None), None),
    "columnwise": ((None, 1), None),
    "ragged": ((3, 5), None),
    "mx": ((1, 4), "mx"),
}


def varied(*shape, dtype=torch.float32, seed=0):
    """Values whose magnitudes differ enough that a wrong scale cannot go unseen."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(shape, generator=generator)
    return (x * torch.exp(torch.randn(shape, generator=generator))).to(dtype)


def quantized(x, granularity, dtype=E4M3):
    block, scale = GRANULARITIES[granularity]
    if block is not None:
        block = block[-x.ndim :] if x.ndim else None
    return f8.quantize(x, dtype, block, scale)


def value(x):
    return x.dequantize() if isinstance(x, f8.Float8Tensor) else x


def assert_same(actual, expected):
    torch.testing.assert_close(value(actual), value(expected), rtol=0, atol=0, equal_nan=True)


def assert_close(actual, expected, **tolerances):
    torch.testing.assert_close(value(actual), value(expected), equal_nan=True, **tolerances)


def relative_error(actual, expected):
    actual, expected = value(actual).double(), value(expected).double()
    return ((actual - expected).norm() / expected.norm()).item()
