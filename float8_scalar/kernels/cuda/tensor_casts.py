"""Operand casts with one scale for the whole matrix, on Triton.

A scale from the data takes a pass to measure and one to cast. A speculative or delayed scale takes
one pass that does both, and a second launch that reads nothing unless the first's scale was wrong.
"""

from collections.abc import Callable
from functools import lru_cache

import torch

from float8_scalar.cast import Cast
from float8_scalar.kernels.computed import Matrix
from float8_scalar.kernels.cuda.cast_inputs import (
    FUSES_IN_INDUCTOR,
    input_argument,
    input_constants,
    input_refusal,
    rule_id,
)
from float8_scalar.kernels.cuda.launching import Launcher, Tile, triton_kernel
from float8_scalar.kernels.ids import FORMAT_IDS
from float8_scalar.kernels.padding import padded_shape
from float8_scalar.kernels.scaled import CastState, Prepared, Scaled, tensors_of
from float8_scalar.kernels.signatures import UNSUITED, OperandSignature

MEASURE, CAST, CAST_AND_MEASURE, RECAST = range(4)  # the stages of triton_tensor_casts.py

_TILES = (Tile(64, 64, 4), Tile(64, 128, 8), Tile(128, 64, 8))
_PAIR_TILES = (Tile(64, 64, 8), Tile(32, 128, 8))  # for two gradients at once
_WIDE_TILES = (Tile(8, 512, 4),)
_RECAST_PROGRAMS = 1024  # enough to fill a GPU, and few enough to cost little when they only exit


def refusal(signature: OperandSignature) -> str | None:
    first, *others = signature.casts
    if first.grid is not None or (others and not signature.same):
        return UNSUITED
    if signature.tracer and signature.gpu and signature.op is None and not _is_one_pass(signature):
        return FUSES_IN_INDUCTOR
    return input_refusal(signature)


def _is_one_pass(signature: OperandSignature) -> bool:
    rule = signature.casts[0].scaling
    return rule == "delayed" or (rule == "speculative" and signature.has_guess)


def _stages(signature: OperandSignature, shape: tuple[int, int]) -> list[Launcher]:
    assert signature.gpu is not None
    cast = signature.casts[0]
    native = signature.gpu.has_native_cast(cast.dtype)
    tiles = _PAIR_TILES if signature.op == "gated_backward" else _TILES
    is_row_major = signature.strides[0][1] == 1
    stages = [(MEASURE, _WIDE_TILES if is_row_major else tiles[:1]), (CAST, tiles)]
    if cast.scaling == "fixed":
        stages = [(CAST, tiles)]
    elif _is_one_pass(signature):
        stages = [(CAST_AND_MEASURE, tiles), (RECAST, tiles[:1])]
    return [
        Launcher(
            triton_kernel("triton_tensor_casts", "cast_tensor"),
            signature,
            shape,
            choices,
            max_programs=_RECAST_PROGRAMS if stage == RECAST else 2**31,
            **input_constants(signature),
            STAGE=stage,
            FORMAT=FORMAT_IDS[cast.dtype],
            NATIVE=native,
            RULE=rule_id(signature, cast.scaling),
            MARGIN=signature.margin if cast.scaling == "delayed" else 0,
            ROWS=signature.along_rows is not None,
            COLUMNS=signature.along_columns is not None,
        )
        for stage, choices in stages
    ]


@lru_cache(maxsize=1024)
def bind(signature: OperandSignature) -> Callable[..., list[Prepared]]:
    format, rule = signature.casts[0].dtype, signature.casts[0].scaling
    shape, device = padded_shape(signature.shape), signature.device
    stages, sizes = _stages(signature, shape), (*signature.shape, *shape)
    is_native, wide = stages[0].constants["NATIVE"], torch.float32
    row_major, column_major = (shape[1], 1), (1, shape[0])

    def cast(
        x: Matrix, along_rows: Cast | None, along_columns: Cast | None, *states: CastState
    ) -> list[Prepared]:
        made, targets = [], []
        for guess, past, _ in states:
            if rule == "fixed":
                (scale,) = tensors_of(along_rows or along_columns)
            else:
                scale = torch.empty_strided((), (), dtype=wide, device=device)
            # Triton cannot take None inside a nested tuple, so `scale` stands for what is not used.
            rows = columns = work = known = amax = scale
            first = second = None
            if along_rows is not None:
                rows = torch.empty_strided(shape, row_major, dtype=format, device=device)
                first = Scaled(rows, scale, None)
            if along_columns is not None:
                columns = torch.empty_strided(shape, column_major, dtype=format, device=device)
                second = Scaled(columns, scale, None)
            if rule == "speculative" and guess is not None:
                known, work = guess, guess.clone()  # which no other stream changes meanwhile
            elif rule != "fixed":
                work = torch.zeros(2, dtype=wide, device=device)
            if rule == "delayed":
                known = work.new_zeros(()) if past is None else past
                amax = torch.empty_strided((), (), dtype=wide, device=device)
            made.append(Prepared(first, second, None if amax is scale else amax))
            if not is_native:  # Triton refuses a pointer to a format that it lacks
                rows, columns = (t if t is scale else t.view(torch.uint8) for t in (rows, columns))
            targets.append((rows, columns, scale, work, known, amax))
        arguments = input_argument(signature, x), sizes, tuple(targets)
        for stage in stages:
            stage(*arguments)
        return made

    return cast
