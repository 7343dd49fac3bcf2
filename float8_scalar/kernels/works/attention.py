"""The work of attending to float8 keys and values, which have a scale for each token and head."""

import torch
from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE
from float8_scalar.kernels import compat
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.entries import Work
from float8_scalar.kernels.generic import attention
from float8_scalar.kernels.scaled import Scaled
from float8_scalar.kernels.selection import run
from float8_scalar.kernels.signatures import AttentionSignature
from float8_scalar.kernels.works.custom_ops import OpArgument, define

GRID = (EACH, EACH, EACH, WHOLE)
_FORMAT = torch.float8_e4m3fn


def attend(
    query: Tensor, keys: Scaled, values: Scaled, mask: Tensor | None, scale: float, softcap: float
) -> Tensor:
    """`scaled_dot_product_attention`, with a result of (batch, queries, heads, width).

    The operands are (batch, heads, tokens, width), and several of the query's heads may share one
    of the others'. `mask` is boolean or is added. A `softcap` other than 0 bounds the scores first.
    """
    arguments = query, keys, values, mask, scale, softcap
    if (
        torch.compiler.is_compiling()
        or compat.tracer_of(query, keys[0], values[0], mask) == "graph"
    ):
        return _as_op(*arguments)
    return _run(*arguments)


def _run(
    query: Tensor, keys: Scaled, values: Scaled, mask: Tensor | None, scale: float, softcap: float
) -> Tensor:
    (batch, heads, queries, width), k, v = query.shape, keys.qdata, values.qdata
    device, tracer = query.device, compat.tracer_of(query, k, v, mask)
    fits = k.shape[0] == batch > 0 and k.shape[:3] == v.shape[:3] and k.shape[3] == width
    fits = fits and k.shape[1] > 0 and heads % k.shape[1] == 0 and k.shape[2] > 0
    fits = fits and (mask is None or mask.device == device)
    is_regular = fits and not tracer and _is_regular(keys, device) and _is_regular(values, device)
    sizes = heads // max(k.shape[1], 1), queries, (width, v.shape[3])
    kinds = query.dtype, None if mask is None else mask.dtype, bool(softcap), is_regular
    fields = device, gpus.gpu_at(device), tracer, *kinds, *sizes
    return run(ATTENTION, fields, query, keys, values, mask, scale, softcap)


def _is_regular(x: Scaled, device: torch.device) -> bool:
    qdata, scale, _ = x
    first, second, third, last = qdata.stride()
    if last != 1 or any(each % 4 for each in (first, second, third, qdata.storage_offset())):
        return False
    is_whole = scale.shape == (*qdata.shape[:3], 1) and qdata.device == scale.device == device
    return is_whole and qdata.dtype is _FORMAT and scale.dtype is torch.float32


def _probe(signature: AttentionSignature) -> tuple[object, ...]:
    """Several spans of tokens, the last of them ragged. A mask hides a whole one, and some more."""
    device, tokens, mask = signature.device, 1300, None
    shape = 2, 2 * signature.group, signature.queries, signature.widths[0]
    query = probes.normal(shape).to(device, signature.dtype)
    rows = [
        probes.moved(probes.quantized((2, 2, tokens, width), _FORMAT, GRID, seed), device)
        for seed, width in enumerate(signature.widths, 1)
    ]
    if signature.mask is not None:
        mask = probes.normal((2, 1, signature.queries, tokens), 3) > -1
        mask[1, ..., :600] = False
        mask = (mask if signature.mask == torch.bool else mask.log()).to(device, signature.mask)
    return query, *rows, mask, 2 / shape[3] ** 0.5, 5.0 * signature.has_softcap


def _as_op(
    query: Tensor, keys: Scaled, values: Scaled, mask: Tensor | None, scale: float, softcap: float
) -> Tensor:
    return _op(query, keys[0], keys[1], values[0], values[1], mask, scale, softcap)


def _operands(flat: tuple[OpArgument, ...]) -> tuple[OpArgument, ...]:
    return flat[0], Scaled(flat[1], flat[2], GRID), Scaled(flat[3], flat[4], GRID), *flat[5:]


_op = define(
    "attend(Tensor query, Tensor keys, Tensor key_scale, Tensor values, Tensor value_scale, "
    "Tensor? mask, float scale, float softcap) -> Tensor",
    lambda *flat: _run(*_operands(flat)),
    lambda q, k, _, v, *rest: q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]),
    lambda *flat: attention.run(None, *_operands(flat)),
)
ATTENTION: Work[AttentionSignature, Tensor] = Work(
    "attention",
    AttentionSignature._make,
    _as_op,
    lambda signature: signature,
    _probe,
    agree=lambda _, actual, expected: probes.same_product(actual, expected),
)
