"""GPU speed against bfloat16 and torchao. With no GPU it runs at toy sizes, to show that it works.

Run: python benchmarks/gpu.py
"""

import argparse
import copy
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from timing import Work, race, ratio, row, table
from torch import Tensor, nn

import float8_scalar as f8
from float8_scalar import kernels
from float8_scalar.blocks import grid_of
from float8_scalar.kernels.cuda import trust

ON_GPU = torch.cuda.is_available()
SHRINK = 1 if ON_GPU else 128
LIKE = {"device": "cuda" if ON_GPU else "cpu", "dtype": torch.bfloat16}
E4M3 = torch.float8_e4m3fn
timed = partial(race, rounds=5 if ON_GPU else 1, on_gpu=ON_GPU)
failures: list[str] = []


@contextmanager
def surviving(what: str) -> Iterator[None]:
    """Time on a card is scarce, so one failure must not cost the other figures."""
    try:
        yield
    except Exception:
        traceback.print_exc()
        failures.append(what)


class LlamaBlock(nn.Module):
    """One block of Llama 3 8B, without rotary embeddings."""

    def __init__(self) -> None:
        super().__init__()
        width, hidden = 4096 // min(SHRINK, 64), 14336 // SHRINK
        linear = partial(nn.Linear, bias=False)
        self.norms = nn.ModuleList([nn.RMSNorm(width), nn.RMSNorm(width)])
        self.q, self.o = linear(width, width), linear(width, width)
        self.k, self.v = linear(width, width // 4), linear(width, width // 4)
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        self.down = linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        h, head = self.norms[0](x), x.shape[-1] // 32
        q, k, v = (f(h).unflatten(-1, (-1, head)).transpose(1, 2) for f in (self.q, self.k, self.v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def casts(compiler: Callable[..., nn.Module]) -> None:
    x = torch.randn(16384 // SHRINK, 8192 // SHRINK, **LIKE)
    table(
        f"Casts of {tuple(x.shape)} bfloat16, as shares of a copy's bandwidth (target: 90%)",
        *("block", "reads of the input", "quantise", "both layouts", "dequantise"),
    )
    # A scale that spans tiles must be known before any byte is written, which takes a second read.
    for block, reads, reads_for_both in (
        (None, 2, 2),
        ((1, None), 1, 2),
        ((1, 128), 1, 1),
        ((128, 128), 1, 1),
        ((1, 32), 1, 1),
    ):
        rule = "mx" if block == (1, 32) else "amax"
        rows, columns = (
            kernels.Encoding(E4M3, grid_of(b, 2), rule) for b in (block, block and block[::-1])
        )
        works = {
            "quantise": partial(kernels.quantize, x, rows),
            "both": partial(kernels.prepare, x, rows, columns),
            "dequantise": partial(kernels.dequantize, kernels.quantize(x, rows), x.dtype),
        }
        times = timed({**works, "copy": x.clone})
        moved = zip(works, (2 * reads + 1, 2 * reads_for_both + 2, 3), strict=True)
        shares = (f"{size / times[name] / (4 / times['copy']):.0%}" for name, size in moved)
        row(str(block), f"{reads}, {reads_for_both} for both", *shares)


def variants(model: nn.Module, recipes: tuple[str, ...]) -> dict[str, nn.Module]:
    models = {"bfloat16": model.to(**LIKE)}
    models |= {recipe: f8.convert(copy.deepcopy(model), recipe) for recipe in recipes}
    if importlib.util.find_spec("torchao") is not None:
        with surviving("torchao"):
            from torchao.float8 import Float8LinearConfig, convert_to_float8_training

            emulate = not ON_GPU or torch.cuda.get_device_capability() < (8, 9)
            config = Float8LinearConfig(emulate=emulate)
            models["torchao"] = convert_to_float8_training(copy.deepcopy(model), config=config)
    return models


def training_step(model: nn.Module, x: Tensor) -> Work:
    inputs, grad = [x.requires_grad_(), *model.parameters()], torch.randn_like(x)
    return lambda: torch.autograd.grad(model(x), inputs, grad)


def report(title: str, works: dict[str, Work]) -> None:
    sound = {}
    for name, work in works.items():
        with surviving(f"{name} in: {title}"):
            work()
            sound[name] = work
    times = timed(sound)
    table(title, "model", "ms", "speed-up over bfloat16", "over torchao's tensorwise")
    for name, took in times.items():
        row(name, took, ratio(times, "bfloat16", name), ratio(times, "torchao", name))


def linear(compiler: Callable[..., nn.Module]) -> None:
    m, k = 16384 // SHRINK, 8192 // SHRINK
    recipes = ("tensorwise", "rowwise", "blockwise", "mxfp8")
    models = variants(nn.Sequential(nn.Linear(k, k, bias=False)), recipes)
    x, title = torch.randn(m, k, **LIKE), f"Linear forward and backward, {m} x {k} x {k}"
    report(
        f"{title}, eager (tensorwise target: 1.3x torchao)",
        {name: training_step(model, x) for name, model in models.items()},
    )
    report(
        f"{title}, compiled (tensorwise targets: 1.7x bfloat16, 1.05x torchao)",
        {name: training_step(compiler(model), x) for name, model in models.items()},
    )


def llama(compiler: Callable[..., nn.Module]) -> None:
    models = variants(LlamaBlock(), ("tensorwise",))
    x = torch.randn(2, 8192 // SHRINK, models["bfloat16"].q.in_features, **LIKE)
    report(
        f"Llama 3 8B block on {tuple(x.shape)}, compiled (targets: 1.35x bfloat16, 1x torchao)",
        {name: training_step(compiler(model), x) for name, model in models.items()},
    )


def weight_only(compiler: Callable[..., nn.Module]) -> None:
    weight = torch.randn(28672 // SHRINK, 8192 // SHRINK, **LIKE)
    quantized = f8.quantize(weight, E4M3, (1, None))
    scaled = kernels.Scaled(quantized.qdata, quantized.scale, grid_of((1, None), 2))
    # For few tokens the subclass's dispatch can take the host longer than the card's work.
    calls = ("the kernel, as layers from quantize_ call it", "F.linear on a Float8Tensor")
    table(f"Float8 weights of {tuple(weight.shape)}: speed-up over bfloat16", "batch", *calls)
    for batch in (1, 16, 64, 1024):
        x = torch.randn(batch, weight.shape[1], **LIKE)
        ours = partial(kernels.linear, x, scaled), partial(F.linear, x, quantized)
        works = {"bfloat16": partial(F.linear, x, weight), **dict(zip(calls, ours, strict=True))}
        times = timed(works)
        row(batch, *(ratio(times, "bfloat16", call) for call in calls))


PARTS = {part.__name__: part for part in (casts, linear, llama, weight_only)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--backend", default="inductor" if ON_GPU else "aot_eager")
    arguments = parser.parse_args()
    name = torch.cuda.get_device_name() if ON_GPU else "no GPU: these figures mean nothing"
    print(f"torch {torch.__version__}, {name}")
    # Without `fullgraph`, a graph break or too many recompiles would time eager code unnoticed.
    compiler = partial(torch.compile, backend=arguments.backend, dynamic=False, fullgraph=True)
    for part in arguments.only:
        torch.compiler.reset()
        with surviving(part):
            PARTS[part](compiler)
    failures.extend(f"{v.kernel} {why}" for v, why in trust.verdicts.items() if why is not None)
    if failures:
        sys.exit("Missing above, or timed with a slower stand-in:\n" + "\n".join(failures))


if __name__ == "__main__":
    main()
