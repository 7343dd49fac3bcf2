"""CPU speed against torchao, float32 and bfloat16. Run: python benchmarks/cpu.py --threads 1"""

import argparse
import copy
import importlib.util
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from timing import Work, race, ratio, row, table
from torch import Tensor

import float8_scalar as f8
from float8_scalar import kernels
from float8_scalar.kernels import selection
from float8_scalar.kernels.generic import bfloat16_product

E4M3 = torch.float8_e4m3fn
BLOCKS = (None, (1, None), (None, 1), (1, 128), (128, 128), (1, 32))
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
HAS_TORCHAO = importlib.util.find_spec("torchao") is not None


def torchao_cast(block: Any) -> Callable[[Tensor], Any]:
    """Its training cast. That has no block scales, so blocks meet the nearest: its rowwise cast."""
    from torchao.float8.config import ScalingGranularity
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.float8.float8_training_tensor import LinearMMConfig

    options = {}
    if block is not None:
        dim = 0 if block == (None, 1) else -1
        options = {"scaling_granularity": ScalingGranularity.AXISWISE, "axiswise_dim": dim}
    config = LinearMMConfig()
    return lambda x: hp_tensor_to_float8_dynamic(x, E4M3, config, **options)


def matrices(size: int) -> list[tuple[str, Tensor]]:
    x = torch.randn(size, size)
    half = x.bfloat16()
    return [("float32", x), ("float32.T", x.t()), ("bfloat16", half), ("bfloat16.T", half.t())]


def casts(size: int, compiled: bool) -> None:
    table(
        f"Casts of {size} x {size}",
        *("block", "from", "quantize, ms", "of a copy", "torchao eager", "torchao compiled"),
        *("dequantize, ms", "of a copy", "torchao"),
    )
    for block, (name, x) in itertools.product(BLOCKS, matrices(size)):
        quantize = partial(f8.quantize, x, E4M3, block, "mx" if block == (1, 32) else None)
        works: dict[str, Work] = {"q": quantize, "d": quantize().dequantize, "copy": x.clone}
        if HAS_TORCHAO:
            cast = torchao_cast(block)
            works |= {"ao q": partial(cast, x), "ao d": cast(x).to_original_precision}
            if compiled:
                torch.compiler.reset()
                works["ao compiled"] = partial(torch.compile(cast, dynamic=False), x)
        t = race(works)
        row(
            *(str(block), name, t["q"], ratio(t, "q", "copy"), ratio(t, "ao q", "q")),
            *(ratio(t, "ao compiled", "q"), t["d"], ratio(t, "d", "copy"), ratio(t, "ao d", "d")),
        )


def training_step(layer: Callable[[Tensor], Tensor], weight: Tensor, m: int) -> Work:
    x = torch.randn(m, weight.shape[1], dtype=weight.dtype, requires_grad=True)
    grad = torch.randn(m, weight.shape[0], dtype=weight.dtype)
    return lambda: torch.autograd.grad(layer(x), (x, weight), grad)


def linear(size: int, compiled: bool) -> None:
    m, k = size // 4, size // 2
    models = {"float32": torch.nn.Sequential(torch.nn.Linear(k, k, bias=False))}
    for recipe in ("tensorwise", "rowwise", "blockwise", "mxfp8"):
        models[recipe] = f8.convert(torch.nn.Sequential(torch.nn.Linear(k, k, bias=False)), recipe)
    if HAS_TORCHAO:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        model = torch.nn.Sequential(torch.nn.Linear(k, k, bias=False))
        models["torchao"] = convert_to_float8_training(
            model, config=Float8LinearConfig(emulate=True)
        )
    works = {name: training_step(model, model[0].weight, m) for name, model in models.items()}
    for name in models.keys() & {"tensorwise", "torchao"} if compiled else ():
        model = models[name]
        works[f"{name}, compiled"] = training_step(torch.compile(model), model[0].weight, m)
    times = race(works, rounds=15)
    table(f"Linear forward and backward, {m} x {k} x {k}", "layer", "ms", "of float32's time")
    for name, took in times.items():
        row(name, took, ratio(times, name, "float32"))


def layers(count: int, size: int, dtype: torch.dtype) -> torch.nn.Sequential:
    made = (torch.nn.Linear(size, size, bias=False, dtype=dtype) for _ in range(count))
    return torch.nn.Sequential(*made)


def training(size: int, compiled: bool) -> None:
    """The float8 layers have bfloat16 weights and inputs."""
    models = {name: layers(1, size, dtype) for name, dtype in DTYPES.items()}
    for recipe in ("tensorwise", "rowwise", "blockwise", "mxfp8"):
        models[recipe] = f8.convert(layers(1, size, torch.bfloat16), recipe)
    t = race({name: training_step(m, m[0].weight, size // 2) for name, m in models.items()}, 3)
    title = (
        f"Training a layer of {size} x {size} on {size // 2} tokens. Target: 0.85x over bfloat16"
    )
    table(title, "layer", "ms", "speed over float32", "over bfloat16")
    for name, took in t.items():
        row(name, took, *(ratio(t, peer, name) for peer in DTYPES))


@torch.inference_mode()
def serving(size: int, compiled: bool) -> None:
    """The layers come in a stack that outgrows the cache, as a model's do. Each float8 stack has
    the inputs of the one that it is compared with."""
    counts = 1, 8, 32, 128, 512
    title = f"Served layers of {size} x {size}, by tokens. Targets: 3x, 1.3x, 1x, 1x, 0.95x"
    table(title, "speed over", "scales", *map(str, counts))
    for (name, dtype), block in itertools.product(DTYPES.items(), ((1, None), (128, 128))):
        plain = layers(16, size, dtype)
        models = {name: plain, "float8": f8.quantize_(copy.deepcopy(plain), block=block)}
        inputs = [torch.randn(count, size, dtype=dtype) for count in counts]
        times = [race({n: partial(each_of, m, x) for n, m in models.items()}, 3) for x in inputs]
        row(name, str(block), *(ratio(t, name, "float8") for t in times))


def around(size: int, compiled: bool) -> None:
    """What a processor with bfloat16 instructions adds to torch's bfloat16 products, which are
    stubbed, so that any processor can time it."""

    def stub(a: Tensor, b: Tensor) -> Tensor:
        return a.new_ones(len(a), b.shape[1])

    table("Time outside torch's bfloat16 products", "work", "ms", "share of float32's whole time")
    plain, tokens = layers(1, size, torch.float32), size // 2
    x = torch.randn(size // 4, size)
    served = f8.quantize_(layers(1, size, torch.bfloat16)).requires_grad_(False)
    works = {
        "training": training_step(plain, plain[0].weight, tokens),
        "serving": partial(F.linear, x, plain[0].weight.detach()),
        f"serving {len(x)} tokens": partial(served, x.bfloat16()),
    }
    for recipe in ("tensorwise", "rowwise"):
        model = f8.convert(layers(1, size, torch.bfloat16), recipe)
        works[f"training {recipe}"] = training_step(model, model[0].weight, tokens)
    with (
        patch.object(bfloat16_product, "cpu_has", lambda *names: "bf16" in names),
        patch.object(selection, "_is_checked", lambda kernel, signature: False),
        patch.object(selection, "_fastest", lambda work, signature, kernels: kernels[0]),
        patch.object(selection, "chosen", {}),
        patch.object(Tensor, "__matmul__", stub),
        f8.use_kernels("bfloat16", "staged", "cpu_cast", "cpu_dequantize"),
    ):
        t = race(works)
    for name in list(works)[2:]:
        row(name, t[name], f"{t[name] / t[name.split()[0]]:.1%}")


def each_of(stack: torch.nn.Sequential, x: Tensor) -> list[Tensor]:
    """With many tokens, reading the weights takes no time to speak of, and two layers do."""
    return [layer(x) for layer in (stack if len(x) <= 32 else stack[:2])]


def growth(size: int, compiled: bool) -> None:
    table("Growth, in ns per element", "rows", "quantize", "dequantize", "one token", "copy")
    for rows in (size, 3 * size, 10 * size):
        x, token = torch.randn(rows, size), torch.randn(1, size)
        quantize = partial(f8.quantize, x, E4M3, (1, None))
        product = partial(F.linear, token, quantize())
        times = race({"q": quantize, "d": quantize().dequantize, "mv": product, "copy": x.clone})
        row(rows, *(1e6 * took / x.numel() for took in times.values()))


def optimizer(size: int, compiled: bool) -> None:
    """Float8 parameters have bfloat16 gradients, and race torch's step on bfloat16 ones."""
    table("An AdamW step", "parameters", "dtype", "ms", "over torch's fused one")
    small = max(size * 9 // 32, 1)
    sets = {"4 large": [(size, size)] * 4, "60 small": [(small, small), (small,)] * 30}
    for (name, shapes), kind in itertools.product(sets.items(), (*DTYPES, "float8")):
        values = [torch.randn(shape, dtype=DTYPES.get(kind, torch.bfloat16)) for shape in shapes]
        stored = [
            f8.quantize(x, block=(1, None)) if kind == "float8" and x.ndim == 2 else x
            for x in values
        ]
        ours, theirs = ([torch.nn.Parameter(x) for x in each] for each in (stored, values))
        for p, q in zip(ours, theirs, strict=True):
            p.grad = q.grad = torch.randn_like(q)
        steps = {
            "ours": f8.optim.AdamW(ours).step,
            "torch": torch.optim.AdamW(theirs, fused=True).step,
        }
        t = race(steps)
        row(name, kind, t["ours"], ratio(t, "ours", "torch"))


PARTS = {
    part.__name__: part for part in (casts, linear, training, serving, around, growth, optimizer)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--size", type=int, default=2048, help="the casts' side; the rest follow")
    parser.add_argument("--compiled", action="store_true", help="add Inductor; takes minutes")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    kernel = kernels.check_device("cpu")[0].kernel
    print(f"torch {torch.__version__}, {arguments.threads} thread(s), {kernel}")
    for name in arguments.only:
        PARTS[name](arguments.size, arguments.compiled)


if __name__ == "__main__":
    main()
