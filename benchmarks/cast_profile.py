"""Where a CPU cast's time goes: its two passes, in cache and out of it, beside a copy.

python -m benchmarks.cast_profile
"""

import torch

from benchmarks.timing import race, row, table
from float8_scalar import kernels
from float8_scalar.cast import cast_on, with_scale

GRID = ((1, 0), (None, 0))


def nanoseconds(x):
    cast = cast_on(torch.float8_e4m3fn, GRID)
    scaled = kernels.quantize(x, cast)
    works = {
        "copy": x.clone,
        "amax": lambda: kernels.amax(x, GRID),
        "round": lambda: kernels.quantize(x, with_scale(cast, scaled.scale)),
        "both": lambda: kernels.quantize(x, cast),
        "dequantize": lambda: kernels.dequantize(scaled, x.dtype),
    }
    return [1e6 * time / x.numel() for time in race(works).values()]


def main():
    torch.set_num_threads(1)
    table("Rowwise, ns per element", "Input", "Copy", "Amax", "Round", "Quantize", "Dequantize")
    for dtype in (torch.float32, torch.bfloat16):
        for size in (512, 2048):
            x = torch.randn(size, size, dtype=dtype)
            name = f"{str(dtype).removeprefix('torch.')}, {size} x {size}"
            row(name, *nanoseconds(x))
            row(f"{name}, transposed", *nanoseconds(x.t()))


if __name__ == "__main__":
    main()
