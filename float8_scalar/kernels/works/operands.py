"""The work of casting a matrix for the products that read it, in the layouts that they need.

Its kernels take a `CastState` for each matrix that the input stands for, and give as many results.
"""

import ast
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from float8_scalar.blocks import scale_shape
from float8_scalar.cast import Cast, cast_on, round_alike, with_scale
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import compat, reference
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.computed import COMPACT_GRID, Computed, Matrix
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.entries import Fields, Work
from float8_scalar.kernels.generic import staged
from float8_scalar.kernels.padding import pad, padded_shape
from float8_scalar.kernels.scaled import (
    NO_STATE,
    CastState,
    Prepared,
    Scaled,
    as_rows,
    data_of,
    tensors_of,
)
from float8_scalar.kernels.scales import with_exponent_scale
from float8_scalar.kernels.selection import keep, recall, run, settled
from float8_scalar.kernels.signatures import OperandSignature, static
from float8_scalar.kernels.works import argument_checks
from float8_scalar.kernels.works.custom_ops import define_with_results


def prepare(
    x: Matrix, along_rows: Cast | None, along_columns: Cast | None, state: CastState = NO_STATE
) -> Prepared:
    """Cast a matrix for a product that sums along its rows, one that sums along its columns,
    or both at once. A tensor of another rank stands for its rows.

    Both results are oriented as `x` is, in the layout that `matmul` is fastest with on this
    device. They may be padded with zeros, at the end of either dimension, and may be one object.
    On a GPU with MX kernels their scales may be exponent bytes, which only `matmul` and
    `dequantize` read. A scale for the whole matrix may also have the rule "delayed".
    """
    if along_rows is None and along_columns is None:
        return Prepared(None, None, None)
    return prepare_each(x, along_rows, along_columns, state)[0]


def prepare_each(
    x: Matrix, rows: Cast | None, columns: Cast | None, *states: CastState
) -> list[Prepared]:
    """`prepare` of each matrix that `x` stands for, from one read of its inputs."""
    guess, past, margin = states[0]
    if isinstance(x, Computed):
        tensors, activation = tensors_of(x.gate, x.up, x.grad), x.activation
    else:
        tensors, activation = [x], None
    if rows is not None and not isinstance(rows.scale, (str, float)):
        tensors.append(rows.scale)
    if columns is not None and columns is not rows and not isinstance(columns.scale, (str, float)):
        tensors.append(columns.scale)
    if guess is not None:
        tensors.append(guess)
    if past is not None:
        tensors.append(past)
    first, second = rows and rows.key, columns and columns.key
    key = x.shape, activation, first, second, rows is columns, guess is None, len(tensors), margin
    if bound := recall(key, tensors):
        return bound(x, rows, columns, *states)
    matrix = as_rows(x) if isinstance(x, Tensor) else x
    fields = fields_of(matrix, rows, columns, *states)
    made = run(OPERAND_CAST, fields, matrix, rows, columns, *states)
    for i in _with_exponent_scales(x, rows, columns):
        made = [m._replace(**{m._fields[i]: with_exponent_scale(m[i])}) for m in made]  # type: ignore[arg-type]
    if compat.is_untraced(*tensors) and (bound := bound_cast(x, rows, columns, *states)):
        keep(key, tensors, bound)
    return made


def _with_exponent_scales(x: Matrix, *casts: Cast | None) -> list[int]:
    gpu = gpus.gpu_at(x.device)
    return [i for i in (0, 1) if gpus.takes_exponent_scales(gpu, x.dtype, casts[i], i == 1)]


def bound_cast(
    x: Matrix, rows: Cast | None, columns: Cast | None, *states: CastState
) -> Callable[..., list[Prepared]] | None:
    """The kernel that this `prepare_each` has settled on, as a function of its arguments."""
    matrix = as_rows(x) if isinstance(x, Tensor) else x
    if _with_exponent_scales(x, rows, columns) or not (matrix is x or x.is_contiguous()):  # type: ignore[union-attr]
        return None
    if (found := settled(OPERAND_CAST, fields_of(matrix, rows, columns, *states))) is None:
        return None
    kernel, signature = found
    if kernel.bind is not None:
        return kernel.bind(signature)
    cast = partial(kernel.run, signature)
    return cast if matrix is x else lambda x, *rest: cast(as_rows(x), *rest)


def fields_of(x: Matrix, rows: Cast | None, columns: Cast | None, *states: CastState) -> Fields:
    """Those of an `OperandSignature`, with each cast's key in its place."""
    device, (guess, past, margin) = x.device, states[0]
    tensors, same = [guess, past], rows is not None and columns is not None
    for cast in (rows, columns):
        if cast is not None and isinstance(scale := cast.scale, Tensor):
            tensors.append(scale)
            same = same and round_alike(rows, columns)
            if cast.grid is not None or scale.ndim or scale.device != device:
                argument_checks.check_scale(x, scale, cast.grid)
    first, second = rows and rows.key, columns and columns.key
    casts = first, second, same and first == second, guess is not None, margin
    if isinstance(x, Tensor):
        tracer, strides, computed = compat.tracer_of(x, *tensors), [x.stride()], ()
    else:
        inputs = tensors_of(x.gate, x.up, x.grad)
        tracer, strides = compat.tracer_of(*inputs, *tensors), [t.stride() for t in inputs]
        computed = x.op, x.activation, x.gate.qdata.dtype if isinstance(x.gate, Scaled) else None  # type: ignore[assignment]
    geometry = (static(x.shape), None) if tracer else (x.shape, tuple(strides))
    return device, gpus.gpu_at(device), tracer, x.dtype, *casts, *geometry, *computed


def _signature(fields: Fields) -> OperandSignature:
    plain = OperandSignature(*fields)  # type: ignore[arg-type]
    rows, columns = (key and cast_on(*key) for key in fields[4:6])  # type: ignore[misc]
    is_delayed = any(cast.scaling == "delayed" for cast in (rows, columns) if cast)  # type: ignore[attr-defined]
    return plain._replace(along_rows=rows, along_columns=columns, is_delayed=is_delayed)  # type: ignore[arg-type]


def _check(x: Matrix, along_rows: Cast | None, along_columns: Cast | None, *_: CastState) -> None:
    for cast in filter(None, (along_rows, along_columns)):
        is_delayed = cast.scaling == "delayed" and cast.grid is None
        argument_checks.check_cast(x, with_scale(cast, "amax") if is_delayed else cast)


def _compiles(signature: OperandSignature) -> bool:
    """Plain ops would recompile as a symbolic size passes the ends of blocks."""
    gpu = signature.gpu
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
    is_transposed = signature.op is None and signature.strides and signature.strides[0][1] != 1
    strides = [(1, rows) if is_transposed else (columns, 1)]
    if signature.input_format is not None:
        strides.append((-(-columns // 128), 1))
    if signature.op is not None:
        strides = strides * 2 + [(columns, 1)] * (signature.matrices - 1)
    return signature._replace(shape=(rows, columns), strides=tuple(strides))


def _probe(signature: OperandSignature) -> tuple[object, ...]:
    """The guesses are wrong, so that both stages run. The histories are known, and too small."""
    device = signature.device
    given: list[Cast | None] = []
    for cast in (signature.along_rows, signature.along_columns):
        if cast is not None and cast.scaling.startswith("fixed"):
            scale = probes.scales(signature.shape, cast.grid).to(device)
            cast = with_scale(cast, scale if cast.scaling == "fixed" else scale.double())
        given.append(given[0] if given and signature.same else cast)
    guesses = new_guesses(2, device) if signature.has_guess else [None, None]
    pasts = torch.tensor([30.0, 0.5], device=device, dtype=torch.float32)
    states = [CastState(guesses[i], pasts[i], signature.margin) for i in range(signature.matrices)]
    return _probe_matrix(signature), *given, *states


def _probe_matrix(signature: OperandSignature) -> Matrix:
    shape, dtype, device = signature.shape, signature.dtype, signature.device
    if signature.activation is None:
        empty = torch.empty_strided(shape, signature.strides[0], dtype=dtype, device=device)
        return empty.copy_(probes.values(shape, dtype))
    gate, up, grad = (probes.normal(shape, seed).to(device, dtype) for seed in range(3))
    x = Computed(gate, up, signature.activation, grad if signature.matrices == 2 else None)
    if signature.input_format is None:
        return x
    cast = cast_on(signature.input_format, COMPACT_GRID)
    return x._replace(gate=reference.quantize(gate, cast), up=reference.quantize(up, cast))


def new_guesses(count: int, device: torch.device) -> Tensor:
    """Rows for `CastState.guess`: two zeros that maxima start from, the scale, and padding."""
    return torch.zeros(count, 4, dtype=torch.float32, device=device)


def _agree(signature: OperandSignature, actual: list[Prepared], expected: list[Prepared]) -> bool:
    same: Callable[..., bool] = (
        probes.identical if signature.activation is None else probes.within_one_code
    )
    pairs = (
        pair for both in zip(actual, expected, strict=True) for pair in zip(*both, strict=True)
    )
    return all(same(a, e) for a, e in pairs if e is not None)


# The custom op takes the tensors in two lists, and all the rest as one literal. For each matrix it
# returns the bytes of each layout, then the scales that it found, then the amax of a delayed cast.
# It leaves the update of the guess out of its schema, as no result depends on that.


def _as_op(
    x: Matrix, rows: Cast | None, columns: Cast | None, *states: CastState
) -> list[Prepared]:
    same, pair = round_alike(rows, columns), (rows, columns)
    described = [e and (str(e.dtype).removeprefix("torch."), e.grid, e.scaling) for e in pair]
    given = [e.scale if e and isinstance(e.scale, Tensor) else None for e in pair]
    inputs = [x] if isinstance(x, Tensor) else tensors_of(x.gate, x.up, x.grad)
    call = described, same, states[0].margin, None if isinstance(x, Tensor) else x.activation
    others = [*given, *(tensor for state in states for tensor in state[:2])]
    outputs = iter(_prepare_op(inputs, others, repr(call)))

    def scaled(qdata: Tensor, cast: Cast, scale: Tensor | None) -> Scaled:
        shape = scale_shape(qdata.shape, cast.grid)
        return Scaled(qdata, next(outputs) if scale is None else pad(scale, shape, 1), cast.grid)

    def prepared() -> Prepared:
        codes = {side: next(outputs) for side, cast in enumerate(pair) if cast}
        first = scaled(codes[0], rows, given[0]) if rows else None
        if first and same:
            second: Scaled | None = first._replace(qdata=codes[1])
        else:
            second = scaled(codes[1], columns, given[1]) if columns else None
        is_delayed = any(cast.scaling == "delayed" for cast in pair if cast)
        return Prepared(first, second, next(outputs) if is_delayed else None)

    return [prepared() for _ in states]


_parse = cache(ast.literal_eval)


def _op_kernel(
    kernel: Callable[..., list[Prepared]], inputs: list[Tensor], others: list[Tensor], call: str
) -> list[Tensor]:
    described, same, margin, activation = _parse(call)
    rows, columns = (
        each and cast_on(getattr(torch, each[0]), each[1], each[2] if given is None else given)
        for each, given in zip(described, others, strict=False)
    )
    x: Matrix = inputs[0]
    if len(inputs) == 5:
        gate, up = (Scaled(inputs[i], inputs[i + 1], COMPACT_GRID) for i in (0, 2))
        x = Computed(gate, up, activation, inputs[4])
    elif activation is not None:
        x = Computed(inputs[0], inputs[1], activation, *inputs[2:])
    states = [CastState(others[i], others[i + 1], margin) for i in range(2, len(others), 2)]
    casts = rows, rows if same else columns
    finds = [e is not None and e.scaling != "fixed" for e in (rows, None if same else columns)]
    outputs = []
    for *layouts, amax in kernel(fields_of(x, *casts, *states), x, *casts, *states):
        outputs += [made.qdata for made in layouts if made]  # type: ignore[union-attr]
        outputs += [m.scale.contiguous() for m, found in zip(layouts, finds, strict=True) if found]  # type: ignore[union-attr]
        outputs += tensors_of(amax)
    return outputs


def _fake(fields: Fields, x: Matrix, *_: object) -> list[Prepared]:
    signature = _signature(fields)
    like, wide = x if isinstance(x, Tensor) else data_of(x.gate), scale_dtype(x.dtype)
    shape = x.shape if signature.gpu is None else padded_shape(x.shape)

    def empty(cast: Cast | None, is_column_major: bool) -> Scaled | None:
        if cast is None:
            return None
        strides = (1, shape[0]) if is_column_major else (shape[1], 1)
        return Scaled(
            like.new_empty_strided(shape, strides, dtype=cast.dtype),
            like.new_empty(scale_shape(shape, cast.grid), dtype=wide),
            cast.grid,
        )

    return [
        Prepared(
            empty(signature.along_rows, False),
            empty(signature.along_columns, signature.gpu is not None),
            like.new_empty((), dtype=wide) if signature.is_delayed else None,
        )
        for _ in range(signature.matrices)
    ]


OPERAND_CAST: Work[OperandSignature, list[Prepared]] = Work(
    "operand cast",
    _signature,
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
    partial(_op_kernel, lambda fields, *rest: staged.run_reference(_signature(fields), *rest)),
)
