"""Host time of an eager linear layer on the CUDA path, with every launch stubbed.

    python -m benchmarks.host

It needs no GPU. The library is told that it has an H100, the tensors are tiny and on the CPU, and
a Triton launch does nothing. A product, in float8 or not, only allocates its result.
"""

import copy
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
    layers = {"bfloat16": nn.Linear(32, 16, bias=False, dtype=torch.bfloat16)}
    for name, activations in (("weight-only", False), ("with activations", True)):
        layers[name] = f8.quantize_(copy.deepcopy(layers["bfloat16"]), activations=activations)
    token = torch.ones(1, 1, 32, dtype=torch.bfloat16)
    with stubbed_h100(), torch.no_grad():
        times = race({name: partial(layer, token) for name, layer in layers.items()}, 25)
    table("Host time of a quantised layer, for one token", "Variant", "µs", "Over bfloat16's")
    for name, took in times.items():
        row(name, 1e3 * took, ratio(times, name, "bfloat16"))


if __name__ == "__main__":
    main()
