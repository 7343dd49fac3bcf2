"""Running each work on a device, to see which kernels take it and whether they are right."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from float8_scalar.blocks import grid_of
from float8_scalar.cast import Cast, cast_on
from float8_scalar.kernels import adamw, adamw_reference, casts, probes, reference, verdicts
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.operands import prepare
from float8_scalar.kernels.product import matmul
from float8_scalar.kernels.restriction import use_kernels
from float8_scalar.kernels.selection import run
from float8_scalar.kernels.signatures import AdamWSignature

_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

# The casts of an input and of a weight.
_RECIPES = {
    "tensorwise": (cast_on(_E5M2, None), cast_on(_E4M3, None)),
    "speculative": (cast_on(_E5M2, None, "speculative"), cast_on(_E4M3, None, "speculative")),
    "rowwise": (cast_on(_E4M3, grid_of((1, None), 2), "pow2"),) * 2,
    "blockwise": (cast_on(_E4M3, grid_of((1, 128), 2)), cast_on(_E4M3, grid_of((128, 128), 2))),
    "mxfp8": (cast_on(_E4M3, grid_of((1, 32), 2), "mx"),) * 2,
    "weight-only": (None, cast_on(_E4M3, grid_of((1, None), 2))),
}


class Check(NamedTuple):
    name: str
    kernel: str  # those that ran
    ok: bool


def _casts_match(pair: list[Cast], device: torch.device) -> bool:
    x = probes.values((200, 300), torch.bfloat16)
    for cast in pair:
        actual, expected = casts.quantize(x.to(device), cast), reference.quantize(x, cast)
        dequantized = casts.dequantize(actual, x.dtype), reference.dequantize(expected, x.dtype)
        if not probes.identical(actual, expected) or not probes.identical(*dequantized):
            return False
    return True


def _product_matches(pair: list[Cast | None], rows: int, device: torch.device) -> bool:
    dtype, here, there = torch.bfloat16, [], []
    matrices = probes.normal((rows, 512), 1).to(dtype), probes.normal((200, 512), 2).to(dtype)
    for matrix, cast in zip(matrices, pair, strict=True):
        there.append(prepare(matrix.to(device), cast, None).rows or matrix.to(device))
        here.append(reference.quantize(matrix, cast) if cast else matrix)
    actual = matmul(there[0], there[1].t(), dtype, shape=(rows, 200))
    return probes.same_product(actual, reference.matmul(here[0], here[1].t(), dtype))


def _adamw_matches(device: torch.device) -> bool:
    work, dtype = adamw.ADAMW, torch.bfloat16
    signature = AdamWSignature(device, gpus.gpu_at(device), None, dtype, dtype, True)
    expected = adamw_reference.run(signature, *work.probe(signature))
    return work.agree(signature, run(work, signature, *work.probe(signature)), expected)


def _check(name: str, matches: Callable[[], bool], *works: str) -> Check:
    with use_kernels() as ran:
        ok = matches()
    return Check(name, ", ".join(k for work in works for k in sorted(ran.get(work, ()))), ok)


def _checks(device: torch.device) -> Iterator[Check]:
    gpu = gpus.gpu_at(device)
    for name, given in _RECIPES.items():
        pair = [e and cast_on(gpus.native_format(e.dtype, gpu), e.grid, e.scale) for e in given]
        if pair[0] is not None:
            matches = partial(_casts_match, list(filter(None, pair)), device)
            yield _check(f"{name} casts", matches, "cast", "dequantize")
        rows = 7 if pair[0] is None else 100
        matches = partial(_product_matches, pair, rows, device)
        works = ("product",) if gpu is None else ("operand cast", "product")
        yield _check(f"{name} product of {rows} rows", matches, *works)
    yield _check("AdamW step", partial(_adamw_matches, device), "AdamW")
    for (where, kernel, _), why in list(verdicts.faults.items()):
        if why is not None and where.type == device.type:
            yield Check(f"{kernel} on {where}", f"not used: it {why}", ok=False)


def self_check(device: torch.device | str) -> list[Check]:
    """Runs each recipe's casts and product on `device`, and compares them with the reference."""
    return list(_checks(torch.empty(0, device=device).device))
