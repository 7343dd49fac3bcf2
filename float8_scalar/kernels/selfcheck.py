"""Which kernels a device uses, and whether they agree with the reference."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from float8_scalar.blocks import grid_of
from float8_scalar.kernels import probes, reference, routing
from float8_scalar.kernels.cpu import extension
from float8_scalar.kernels.cuda import cards, trust
from float8_scalar.kernels.planning import plan
from float8_scalar.kernels.scaled import Encoding, Scaled

_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

# The encodings of an input and of a weight.
_RECIPES = {
    "tensorwise": (Encoding(_E5M2, None), Encoding(_E4M3, None)),
    "rowwise": (Encoding(_E4M3, grid_of((1, None), 2), "pow2"),) * 2,
    "blockwise": (Encoding(_E4M3, grid_of((1, 128), 2)), Encoding(_E4M3, grid_of((128, 128), 2))),
    "mxfp8": (Encoding(_E4M3, grid_of((1, 32), 2), "mx"),) * 2,
    "weight-only": (None, Encoding(_E4M3, grid_of((1, None), 2))),
}


class Check(NamedTuple):
    name: str
    kernel: str
    ok: bool


def _cast_kernel(device: torch.device) -> str:
    if card := cards.card_of(torch.empty(0, device=device)):
        return "Triton" if card.triton else "torch ops (Triton is not at hand)"
    if device.type != "cpu":
        return "torch ops"
    if extension.native is None:
        return "torch ops (the C extension is not built; reinstall with a C compiler present)"
    threads = "threaded" if extension.native.THREADED else "one thread"
    return f"C extension ({extension.native.INSTRUCTIONS}, {threads})"


def _casts_match(encoding: Encoding, device: torch.device) -> bool:
    x = probes.values((200, 300), torch.bfloat16)
    actual = routing.quantize(x.to(device), encoding)
    expected = reference.quantize(x, encoding)
    decoded = routing.dequantize(actual, torch.float32)
    return probes.same_cast(actual, expected) and probes.identical(
        decoded, reference.dequantize(expected, torch.float32)
    )


def _product_check(name: str, rows: int, device: torch.device) -> Check:
    encodings, dtype = _RECIPES[name], torch.bfloat16
    matrices = probes.normal((rows, 512), 1).to(dtype), probes.normal((200, 512), 2).to(dtype)
    here, there = [], []
    for matrix, encoding in zip(matrices, encodings, strict=True):
        prepared: Scaled | None = routing.prepare(matrix.to(device), encoding, None)[0]
        there.append(prepared or matrix.to(device))
        here.append(reference.quantize(matrix, encoding) if encoding else matrix)
    actual = routing.matmul(there[0], there[1].t(), dtype, shape=(rows, 200))
    ok = probes.same_product(actual, reference.matmul(here[0], here[1].t(), dtype))
    path = plan(encodings[0], encodings[1], rows, 512, dtype, device)
    return Check(f"{name} product of {rows} rows", path.name, ok)


def _checks(device: torch.device) -> Iterator[Check]:
    for name, encodings in _RECIPES.items():
        if encodings[0] is not None:
            ok = all(_casts_match(encoding, device) for encoding in encodings if encoding)
            yield Check(f"{name} casts", _cast_kernel(device), ok)
        yield _product_check(name, 7 if encodings[0] is None else 100, device)
    for (where, kernel, _), why in list(trust.verdicts.items()):
        if why is not None and where.type == device.type:
            yield Check(f"{kernel} on {where}", f"not used: it {why}", ok=False)


def self_check(device: torch.device | str) -> list[Check]:
    """Runs each recipe's casts and product on `device`, and compares them with the reference."""
    return list(_checks(torch.device(device)))
