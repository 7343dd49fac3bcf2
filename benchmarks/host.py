"""Host time of an eager linear layer on the CUDA path, with every launch stubbed.

    python -m benchmarks.host

It needs no GPU. The library is told that it has an H100, the tensors are tiny and on the CPU, and
a Triton launch does nothing. torch's float8 product only allocates its result. The bfloat16 layer
does multiply, but so few elements that dispatch is most of its time.
"""

import os
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch import nn

import float8_scalar as f8
from benchmarks import llama
from benchmarks.timing import race, ratio, row, table
from float8_scalar.kernels import compat, selection
from float8_scalar.kernels.cuda import block_casts, folded_casts, gpus, launching, tensor_casts

VARIANTS = ["bfloat16", "tensorwise", "speculative", "delayed", "rowwise", "torchao tensorwise"]
# The tokens, and the options of `quantize_`.
SERVING = {
    "weight-only, one token": (1, {}),
    "with activations, one token": (1, {"activations": True}),
    "with activations, 128x128 blocks, one token": (1, {"activations": True, "block": (128, 128)}),
    "weight-only, 16 tokens and a split sum": (16, {}),
    "with activations, 16 tokens and a split sum": (16, {"activations": True}),
}


def allocating_product(a, b, *_, out_dtype, **__):
    return torch.empty(a.shape[0], b.shape[1], dtype=out_dtype)


@contextmanager
def stubbed_h100(products=True):
    h100 = gpus.nvidia(90)
    stubs = [
        (gpus, "gpu_at", lambda device: h100),
        (gpus, "is_capturing", lambda device: False),
        (selection, "chosen", {}),
        (selection, "_is_checked", lambda kernel, signature: False),
        (selection, "_fastest", lambda work, signature, kernels: kernels[0]),
        (launching, "launch", lambda *arguments, **options: None),
        (launching, "autotune", lambda launcher, arguments: launcher.tiles[0]),
    ]
    for module in (launching, tensor_casts, block_casts, folded_casts):
        stubs.append((module, "triton_kernel", lambda *names: names))
    if products:
        stubs += [
            (owner, n, allocating_product)
            for owner, n in ((compat, "scaled_mm"), (torch, "_scaled_mm"))
        ]
    with ExitStack() as stack:
        for stub in stubs:
            stack.enter_context(patch.object(*stub))
        yield


def training_step(model, x):
    grad = torch.ones_like(x)

    def step():
        model(x).backward(grad)
        x.grad = model[0].weight.grad = None

    return step


def python_calls(work):
    """How many calls a warm `work` makes in the package, and how many files they lie in."""
    files, package = [], os.path.dirname(f8.__file__)
    work()
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    work()
    sys.setprofile(None)
    files = [name for name in files if name.startswith(package)]
    return len(files), len(set(files))


def main():
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # its set-up would flatter us
    model = nn.Sequential(nn.Linear(16, 16, bias=False, dtype=torch.bfloat16))
    x = torch.ones(2, 8, 16, dtype=torch.bfloat16, requires_grad=True)
    with stubbed_h100():
        times = race({name: training_step(llama.variant(model, name), x) for name in VARIANTS}, 25)
    table("Host time of a linear layer, forward and backward", "Variant", "µs", "Over bfloat16's")
    for name, took in times.items():
        row(name, 1e3 * took, ratio(times, name, "bfloat16"))
    table("The same on the CPU's own kernels", "Variant", "Python calls", "Files")
    for name in VARIANTS[1:-1]:
        row(name, *python_calls(training_step(llama.variant(model, name), x)))
    plain = nn.Linear(32, 16, bias=False, dtype=torch.bfloat16)
    works = {"bfloat16": partial(plain, torch.ones(1, 1, 32, dtype=torch.bfloat16))}
    for name, (tokens, options) in SERVING.items():
        layer = f8.quantize_(nn.Linear(1024, 16, bias=False, dtype=torch.bfloat16), **options)
        works[name] = partial(layer, torch.ones(tokens, 1, 1024, dtype=torch.bfloat16))
    with stubbed_h100(), torch.no_grad():
        times = race(works, 25)
    table("Host time of a quantized layer", "Variant", "µs", "Over bfloat16's")
    for name, took in times.items():
        row(name, 1e3 * took, ratio(times, name, "bfloat16"))


if __name__ == "__main__":
    main()
