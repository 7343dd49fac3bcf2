"""What `doctor` runs: each work on a device, to see which kernel takes it and if it is right."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE, grid_of
from float8_scalar.cast import Cast, cast_on
from float8_scalar.kernels import reference
from float8_scalar.kernels.checks import probes, self_check
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.generic import adamw_reference, attention
from float8_scalar.kernels.restriction import use_kernels
from float8_scalar.kernels.scaled import CastState, Prepared, Scaled
from float8_scalar.kernels.selection import run
from float8_scalar.kernels.signatures import AdamWSignature, AttentionSignature
from float8_scalar.kernels.works import adamw, casts
from float8_scalar.kernels.works.attention import ATTENTION
from float8_scalar.kernels.works.grouped import grouped_matmul
from float8_scalar.kernels.works.operands import prepare
from float8_scalar.kernels.works.paired import paired_matmul
from float8_scalar.kernels.works.product import matmul

_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

# The casts of an input and of a weight.
_RECIPES = {
    "tensorwise": (cast_on(_E5M2, None), cast_on(_E4M3, None)),
    "speculative": (cast_on(_E5M2, None, "speculative"), cast_on(_E4M3, None, "speculative")),
    "rowwise": (cast_on(_E4M3, grid_of((1, None), 2), "pow2"),) * 2,
    "blockwise": (cast_on(_E4M3, grid_of((1, 128), 2)), cast_on(_E4M3, grid_of((128, 128), 2))),
    "mxfp8": (cast_on(_E4M3, grid_of((1, 32), 2), "mx"),) * 2,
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


def _product_matches(pair: Sequence[Cast | None], rows: int, device: torch.device) -> bool:
    dtype, here, there = torch.bfloat16, [], []
    matrices = probes.normal((rows, 512), 1).to(dtype), probes.normal((200, 512), 2).to(dtype)
    for matrix, cast in zip(matrices, pair, strict=True):
        there.append(prepare(matrix.to(device), cast, None).rows or matrix.to(device))
        here.append(reference.quantize(matrix, cast) if cast else matrix)
    actual = matmul(there[0], there[1].t(), dtype, shape=(rows, 200))
    return probes.same_product(actual, reference.matmul(here[0], here[1].t(), dtype))


def _delayed_cast(format: torch.dtype, device: torch.device) -> Prepared:
    """The history is too small, so some values saturate."""
    x, cast = probes.values((208, 304), torch.bfloat16), cast_on(format, None, "delayed")
    state = CastState(None, torch.full((), 30.0, device=device, dtype=torch.float32))
    return prepare(x.to(device), cast, cast, state)


def _rowwise(
    shape: tuple[int, ...], format: torch.dtype, seed: int, device: torch.device
) -> Scaled:
    grid = *[EACH] * (len(shape) - 1), WHOLE
    return probes.moved(probes.quantized(shape, format, grid, seed), device)  # type: ignore[return-value]


def _paired_products(rows: int, format: torch.dtype, device: torch.device) -> list[Tensor]:
    weights = [_rowwise((200, 512), format, seed, device).t() for seed in (1, 2)]
    x = probes.normal((rows, 512)).to(device, torch.bfloat16)
    return paired_matmul(x, weights, x.dtype, [None, None], (rows, 200))


def _grouped_product(
    rows: int, is_high_precision: bool, format: torch.dtype, device: torch.device
) -> list[Tensor]:
    """One expert has no token, and some rows have no expert."""
    rounded = _rowwise((rows, 256), format, 0, device)
    a = rounded.qdata.to(torch.bfloat16) if is_high_precision else rounded
    b, ends = _rowwise((3, 80, 256), format, 1, device), torch.tensor([3, 3, rows - 2])
    return [grouped_matmul(a, b, ends.to(device), torch.bfloat16)]


def _grouped_weight_gradient(format: torch.dtype, device: torch.device) -> list[Tensor]:
    """Each expert has its own scales."""
    a, b = (_rowwise((80, 256), format, seed, device) for seed in (0, 1))
    a, b = (x._replace(scale=torch.cat([x.scale, 2 * x.scale], 1)) for x in (a, b))
    return [grouped_matmul(a, b, torch.tensor([48, 256], device=device), torch.bfloat16)]


def _adamw_matches(device: torch.device) -> bool:
    work, dtype = adamw.ADAMW, torch.bfloat16
    signature = AdamWSignature(device, gpus.gpu_at(device), None, dtype, dtype, True)
    expected = adamw_reference.run(signature, *work.probe(signature))  # type: ignore[arg-type]
    return work.agree(signature, run(work, signature, *work.probe(signature)), expected)


def _attention_matches(device: torch.device) -> bool:
    where, sizes = (device, gpus.gpu_at(device), None), (4, 1, (64, 64))
    signature = AttentionSignature(*where, torch.bfloat16, torch.bool, False, True, *sizes)
    arguments = ATTENTION.probe(signature)
    expected = attention.run(signature, *arguments)  # type: ignore[arg-type]
    return probes.same_product(run(ATTENTION, signature, *arguments), expected)


def _check(name: str, matches: Callable[[], bool], *works: str) -> Check:
    with use_kernels() as ran:
        ok = matches()
    return Check(name, ", ".join(k for work in works for k in sorted(ran.get(work, ()))), ok)


def _against_reference(
    name: str,
    call: Callable[[torch.device], Iterable[object]],
    same: Callable[..., bool],
    device: torch.device,
    work: str,
) -> Check:
    """`call(device)` gives a sequence of results."""
    with use_kernels("reference"):
        expected = call(torch.device("cpu"))
    return _check(name, lambda: all(map(same, call(device), expected)), work)


def _checks(device: torch.device) -> Iterator[Check]:
    gpu = gpus.gpu_at(device)
    works = ("product",) if gpu is None else ("operand cast", "product")
    format = gpus.native_format(_E4M3, gpu)
    for name, given in _RECIPES.items():
        pair = [cast_on(gpus.native_format(e.dtype, gpu), e.grid, e.scale) for e in given]
        yield _check(f"{name} casts", partial(_casts_match, pair, device), "cast", "dequantize")
        matches = partial(_product_matches, pair, 200, device)  # too many for `split_k`
        yield _check(f"{name} product of 200 rows", matches, *works)
    delayed = partial(_delayed_cast, format)
    yield _against_reference("delayed cast", delayed, probes.identical, device, "operand cast")
    weights, same = cast_on(format, (EACH, WHOLE)), probes.same_product
    for rows, size in ((1, "1 row"), (7, "7 rows")):
        for name, inputs in (("weight-only", None), ("quantised", weights)):
            matches = partial(_product_matches, [inputs, weights], rows, device)
            yield _check(f"{name} product of {size}", matches, *works)
        call = partial(_paired_products, rows, format)
        yield _against_reference(f"gate and up of {size}", call, same, device, "paired product")
    for name, call in {
        "weight-only experts": partial(_grouped_product, 9, True, format),
        "rowwise experts": partial(_grouped_product, 400, False, format),
        "rowwise experts' weight gradient": partial(_grouped_weight_gradient, format),
    }.items():
        yield _against_reference(name, call, same, device, "grouped product")
    yield _check("attention", partial(_attention_matches, device), "attention")
    yield _check("AdamW step", partial(_adamw_matches, device), "AdamW")
    for (where, kernel, _), why in list(self_check.faults.items()):
        if why is not None and where.type == device.type:
            yield Check(f"{kernel} on {where}", f"not used: it {why}", ok=False)


def check_device(device: torch.device | str) -> list[Check]:
    """Runs each kind of cast, product and step on `device`, and compares it with the reference."""
    return list(_checks(torch.empty(0, device=device).device))
