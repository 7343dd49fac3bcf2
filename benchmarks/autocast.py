"""The share of a model's weight products that float8 reaches, and the time of `autocast`.

    python -m benchmarks.autocast

The ViT is measured if torchvision is installed.
"""

import copy
import importlib.util
from unittest.mock import patch

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import float8_scalar as f8
from benchmarks.timing import race, ratio, row, table
from float8_scalar import kernels


class WithEinsum(nn.Module):
    def __init__(self, width=256, heads=4):
        super().__init__()
        self.qkv = nn.Parameter(torch.randn(3, heads, width // heads, width) / width)
        self.out = nn.Parameter(torch.randn(heads, width // heads, width) / width)

    def forward(self, x):
        q, k, v = torch.einsum("btd,shed->sbhte", x, self.qkv)
        mixed = torch.einsum("bhts,bhse->bhte", (q @ k.mT).softmax(-1), v)
        return torch.einsum("bhte,hed->btd", mixed, self.out)


def flops(model, inputs):
    with FlopCounterMode(display=False) as counter:
        model(*(x.clone().requires_grad_() for x in inputs)).sum().backward()
    return counter.get_total_flops()


def in_float8(function, inputs):
    """The FLOPs of its forward products in float8."""
    with patch.object(kernels, "matmul", wraps=kernels.matmul) as matmul:
        function(*inputs)
    return sum(
        2 * call.args[0].qdata.numel() * call.args[1].qdata.shape[1] for call in matmul.mock_calls
    )


def coverage():
    tokens = torch.randn(32, 2, 256)
    models = {"nn.Transformer": (nn.Transformer(256, 4, 2, 2, 1024), (tokens, tokens + 1))}
    models["einsum"] = WithEinsum(), (tokens,)
    if importlib.util.find_spec("torchvision"):
        from torchvision.models import vit_b_16

        models["ViT-B/16"] = vit_b_16(), (torch.randn(1, 3, 224, 224),)
    table("Share of the FLOPs of weight products in float8", "Model", "autocast", "convert")
    for name, (model, inputs) in models.items():
        # A weight's gradient takes as many FLOPs as its forward product.
        total = flops(model, inputs) - flops(copy.deepcopy(model).requires_grad_(False), inputs)
        ways = f8.autocast("rowwise")(model.forward), f8.convert(copy.deepcopy(model), "rowwise")
        row(name, *(f"{in_float8(way, inputs) / total:.1%}" for way in ways))


def step_time():
    model = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))
    x, converted = torch.randn(256, 512), f8.convert(copy.deepcopy(model), "rowwise")
    ways = {"converted": torch.compile(converted, fullgraph=True)}
    ways["autocast"] = f8.autocast("rowwise")(torch.compile(model, fullgraph=True).forward)
    times = race({name: lambda way=way: way(x).sum().backward() for name, way in ways.items()}, 30)
    table("A compiled step", "Converted, ms", "autocast, ms", "Ratio")
    row(times["converted"], times["autocast"], ratio(times, "autocast", "converted"))


if __name__ == "__main__":
    coverage()
    step_time()
