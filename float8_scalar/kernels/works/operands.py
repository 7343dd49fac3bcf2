"""The work of casting a matrix for the products that read it, in the layouts that they need."""

import ast
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from float8_scalar.blocks import scale_shape
from float8_scalar.cast import Cast, cast_on, round_alike, with_scale
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import compat, reference
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.computed import COMPACT_GRID, Computed, Matrix
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.generic import staged
from float8_scalar.kernels.padding import pad, padded_shape
from float8_scalar.kernels.scaled import NO_STATE, CastState, Prepared, Scaled, data_of, tensors_of
from float8_scalar.kernels.scales import with_exponent_scale
from float8_scalar.kernels.selection import Work, run
from float8_scalar.kernels.signatures import OperandSignature, static
from float8_scalar.kernels.works import argument_checks
from float8_scalar.kernels.works.custom_ops import define_with_results


def prepare(
    x: Matrix,
    along_rows: Cast | None,
    along_columns: Cast | None,
    state: CastState = NO_STATE,
) -> Prepared:
    """Cast a matrix for a product that sums along its rows, one that sums along its columns,
    or both at once.

    Both results are oriented as `x` is, in the layout that `matmul` is fastest with on this
    device. They may be padded with zeros, at the end of either dimension, and may be one object.
    On a GPU with MX kernels their scales may be exponent bytes, which only `matmul` and
    `dequantize` read. A scale for the whole matrix may also have the rule "delayed".
    """
    if along_rows is None and along_columns is None:
        return Prepared(None, None, None)
    fields = fields_of(x, along_rows, along_columns, state)
    made, gpu = run(OPERAND_CAST, fields, x, along_rows, along_columns, state), fields[1]
    if gpu is not None and gpu.sm >= 100:
        if gpus.takes_exponent_scales(gpu, x.dtype, along_rows, False):
            made = made._replace(rows=with_exponent_scale(made.rows))
        if gpus.takes_exponent_scales(gpu, x.dtype, along_columns, True):
            made = made._replace(columns=with_exponent_scale(made.columns))
    return made


def fields_of(x: Matrix, rows: Any, columns: Any, state: CastState) -> tuple[Any, ...]:
    """Those of an `OperandSignature`."""
    same, device, (guess, past, margin) = round_alike(rows, columns), x.device, state
    tensors = [guess, past]
    if rows is not None and type(rows.scale) is not str:
        tensors.append(rows.scale)
        rows = _without_scale(x, rows)
    if columns is not None and type(columns.scale) is not str:
        tensors.append(columns.scale)
        columns = _without_scale(x, columns)
    if isinstance(x, Computed):
        inputs = tensors_of(x.first, x.second, x.grad)
        tracer, strides = compat.tracer_of(*inputs, *tensors), tuple(t.stride() for t in inputs)
        computed = x.op, x.activation, x.first.qdata.dtype if isinstance(x.first, Scaled) else None
    else:
        tracer, strides, computed = compat.tracer_of(x, *tensors), (x.stride(),), (None,) * 3  # type: ignore[assignment]
    geometry = (static(x.shape), None) if tracer else (x.shape, strides)
    casts = rows, columns, same, guess is not None, margin
    return device, gpus.gpu_at(device), tracer, x.dtype, *casts, *geometry, *computed


def _without_scale(x: Any, cast: Cast) -> Cast:
    dtype, grid, scale = cast.dtype, cast.grid, cast.scale
    assert isinstance(scale, Tensor)
    if grid is not None or scale.ndim or scale.device != x.device:
        argument_checks.check_scale(x, scale, grid)
    return cast_on(dtype, grid, "fixed" if scale.dtype == torch.float32 else "fixed float64")


def _check(x: Any, along_rows: Any, along_columns: Any, state: CastState) -> None:
    for cast in filter(None, (along_rows, along_columns)):
        is_delayed = cast.scaling == "delayed" and cast.grid is None
        argument_checks.check_cast(x, with_scale(cast, "amax") if is_delayed else cast)


def _compiles(signature: OperandSignature) -> bool:
    """Plain ops would recompile as a symbolic size passes the ends of blocks. Of joined weights,
    the partitioner would keep a copy for backward."""
    gpu = signature.gpu
    if signature.op == "join":
        return False
    return gpu is None or all(
        gpu.has_triton_type(cast.dtype)
        and all(
            size is not None or block in (None, 1)
            for size, (block, _) in zip(signature.shape, cast.grid or (), strict=False)
        )
        for cast in signature.casts
    )


def _size_class(signature: OperandSignature) -> OperandSignature:
    rows, columns = probes.size_class(*(size or 16 for size in signature.shape))
    if signature.op == "join":
        rows = max(rows // 256, 1) * 256
    if signature.op == "gated_backward":
        columns = max(columns // 256, 1) * 256
    width = columns // 2 if signature.op == "gated_backward" else columns
    strides: Any = [(width, 1)]
    if signature.op is None and signature.strides and signature.strides[0][1] != 1:
        strides = [(1, rows)]
    if signature.input_format is not None:
        strides.append((-(-width // 128), 1))
    if signature.op is not None:
        strides = strides * 2 + [(width, 1)] * (signature.op == "gated_backward")
    return signature._replace(shape=(rows, columns), strides=tuple(strides))


def _probe(signature: OperandSignature) -> tuple[Any, ...]:
    """The guess is wrong, so that both stages run. The history is known, and too small."""
    device = signature.device
    given: list[Any] = []
    for cast in (signature.along_rows, signature.along_columns):
        if cast is not None and cast.scaling.startswith("fixed"):
            scale = probes.scales(signature.shape, cast.grid).to(device)
            cast = with_scale(cast, scale if cast.scaling == "fixed" else scale.double())
        given.append(given[0] if given and signature.same else cast)
    guess = new_guesses(1, device)[0] if signature.has_guess else None
    past = torch.full((), 30.0, device=device, dtype=torch.float32)
    return _probe_matrix(signature), *given, CastState(guess, past, signature.margin)


def _probe_matrix(signature: OperandSignature) -> Matrix:
    (rows, columns), dtype, device = signature.shape, signature.dtype, signature.device
    if signature.op is None:
        x = torch.empty_strided(signature.shape, signature.strides[0], dtype=dtype, device=device)
        return x.copy_(probes.values(signature.shape, dtype))
    if signature.op == "join":
        first, second = probes.values(signature.shape, dtype).to(device).chunk(2)
        return Computed("join", first, second)
    shape = rows, columns // 2 if signature.op == "gated_backward" else columns
    inputs: Any = [probes.normal(shape, seed).to(device, dtype) for seed in range(3)]
    if signature.input_format is not None:
        cast = cast_on(signature.input_format, COMPACT_GRID)
        inputs[:2] = [reference.quantize(each, cast) for each in inputs[:2]]
    grad = inputs[2] if signature.op == "gated_backward" else None
    return Computed(signature.op, inputs[0], inputs[1], signature.activation, grad)


def new_guesses(count: int, device: torch.device) -> Tensor:
    """Rows for `CastState.guess`: two zeros that maxima start from, the scale, and padding."""
    return torch.zeros(count, 4, dtype=torch.float32, device=device)


def _agree(signature: OperandSignature, actual: Any, expected: Any) -> bool:
    same = probes.identical if signature.activation is None else probes.within_one_code
    return all(same(a, e) for a, e in zip(actual, expected, strict=True) if e is not None)


# The custom op takes the tensors in two lists, and all the rest as one literal. It returns the
# bytes of each layout, then the scales that it found, then the amax of a delayed cast. It leaves
# the update of the guess out of its schema, as no result depends on that.


def _as_op(x: Matrix, along_rows: Any, along_columns: Any, state: CastState) -> Prepared:
    same, pair = round_alike(along_rows, along_columns), (along_rows, along_columns)
    described = [e and (str(e.dtype).removeprefix("torch."), e.grid, e.scaling) for e in pair]
    given = [e.scale if e and e.scaling == "fixed" else None for e in pair]
    computed = (None, None) if isinstance(x, Tensor) else (x.op, x.activation)
    inputs = [x] if isinstance(x, Tensor) else tensors_of(x.first, x.second, x.grad)
    call = repr((described, same, state.margin, *computed))
    outputs = iter(_prepare_op(inputs, [*given, state.guess, state.past], call))
    made: list[Any] = [e and next(outputs) for e in pair]
    for side, cast in enumerate(pair):
        if side and same:
            made[1] = made[0]._replace(qdata=made[1])
        elif cast is not None:
            shape = scale_shape(made[side].shape, cast.grid)
            scale = next(outputs) if given[side] is None else pad(cast.scale, shape, 1)
            made[side] = Scaled(made[side], scale, cast.grid)
    return Prepared(made[0], made[1], next(outputs, None))


_parse = cache(ast.literal_eval)


def _arguments(inputs: list[Tensor], others: list[Any], call: str) -> tuple[Any, ...]:
    described, same, margin, op, activation = _parse(call)
    casts = [
        each and cast_on(getattr(torch, each[0]), each[1], each[2] if given is None else given)
        for each, given in zip(described, others, strict=False)
    ]
    x: Any = inputs[0]
    if len(inputs) == 5:
        gate, up = (Scaled(inputs[i], inputs[i + 1], COMPACT_GRID) for i in (0, 2))
        x = Computed(op, gate, up, activation, inputs[4])
    elif op is not None:
        x = Computed(op, inputs[0], inputs[1], activation, *inputs[2:])
    return x, casts[0], casts[0 if same else 1], CastState(others[2], others[3], margin)


def _op_kernel(kernel: Callable[..., Prepared], *flat: Any) -> list[Tensor]:
    arguments = _arguments(*flat)
    signature = OperandSignature._make(fields_of(*arguments))
    rows, columns, amax = kernel(signature, *arguments)
    pairs = [(rows, arguments[1]), (columns, None if signature.same else arguments[2])]
    scales = [made.scale.contiguous() for made, e in pairs if made and e and e.scaling != "fixed"]
    return [*(made.qdata for made in (rows, columns) if made), *scales, *tensors_of(amax)]


def _fake(signature: OperandSignature, x: Matrix, *_: Any) -> Prepared:
    like, wide = x if isinstance(x, Tensor) else data_of(x.first), scale_dtype(x.dtype)
    shape = x.shape if signature.gpu is None else padded_shape(x.shape)
    made: list[Any] = []
    column_strides = (shape[1], 1) if signature.gpu is None else (1, shape[0])
    layouts = (signature.along_rows, (shape[1], 1)), (signature.along_columns, column_strides)
    for cast, strides in layouts:
        made.append(
            cast
            and Scaled(
                like.new_empty_strided(shape, strides, dtype=cast.dtype),
                like.new_empty(scale_shape(shape, cast.grid), dtype=wide),
                cast.grid,
            )
        )
    is_delayed = any(cast.scaling == "delayed" for cast in signature.casts)
    return Prepared(made[0], made[1], like.new_empty((), dtype=wide) if is_delayed else None)


OPERAND_CAST = Work(
    "operand cast",
    OperandSignature._make,
    _as_op,
    _size_class,
    _probe,
    _agree,
    same_bytes=lambda signature: signature.activation is None,
    compiles=_compiles,
    check=_check,
)
_prepare_op = define_with_results(
    "prepare(Tensor[] inputs, Tensor?[] others, str call) -> Tensor[]",
    partial(_op_kernel, partial(run, OPERAND_CAST)),
    partial(_op_kernel, _fake),
    partial(_op_kernel, staged.run_reference),
)
