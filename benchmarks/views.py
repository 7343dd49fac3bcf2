"""What a view costs: beside torchao's, and at 100 times the size.

python -m benchmarks.views
"""

from functools import partial

import torch
from torchao.float8.config import ScalingGranularity
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.float8.float8_training_tensor import LinearMMConfig
from torchao.quantization import Float8Tensor as InferenceTensor

import float8_scalar as f8
from benchmarks.timing import race, ratio, row, table

VIEWS = {
    "t.t()": lambda t: t.t(),
    "t[128:]": lambda t: t[128:],
    "t.view(2, -1, t.shape[1])": lambda t: t.view(2, -1, t.shape[1]),
}


def main():
    x = torch.randn(256, 256)
    cast = partial(hp_tensor_to_float8_dynamic, x, torch.float8_e4m3fn, LinearMMConfig())
    per_row = {"scaling_granularity": ScalingGranularity.AXISWISE, "axiswise_dim": -1}
    pairs = {
        "training, tensorwise": (f8.quantize(x), cast()),
        "training, rowwise": (f8.quantize(x, block=(1, None)), cast(**per_row)),
        "inference, rowwise": (f8.quantize(x, block=(1, None)), InferenceTensor.from_hp(x)),
    }
    table("t.t(), microseconds", "torchao's tensor", "Ours", "torchao", "Ours / torchao")
    for name, (ours, theirs) in pairs.items():
        times = race({"ours": ours.t, "theirs": theirs.t}, rounds=25)
        row(name, 1e3 * times["ours"], 1e3 * times["theirs"], ratio(times, "ours", "theirs"))

    table("128x128 blocks, microseconds", "View", "256 x 256", "2560 x 2560", "Ratio")
    sizes = {str(n): f8.quantize(torch.randn(n, n), block=(128, 128)) for n in (256, 2560)}
    for name, view in VIEWS.items():
        times = race({n: lambda t=t, view=view: view(t) for n, t in sizes.items()}, rounds=25)
        row(name, 1e3 * times["256"], 1e3 * times["2560"], ratio(times, "2560", "256"))


if __name__ == "__main__":
    main()
