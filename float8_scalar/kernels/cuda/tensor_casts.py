"""Operand casts with one scale for the whole matrix, on Triton.

A scale from the data takes a pass to measure and one to cast. A speculative or delayed scale takes
one pass that does both, and a second launch that reads nothing unless the first's scale was wrong.
"""

from functools import lru_cache
from typing import NamedTuple

import torch

from float8_scalar.cast import Cast
from float8_scalar.kernels.computed import Matrix
from float8_scalar.kernels.cuda.cast_inputs import (
    FUSES_IN_INDUCTOR,
    as_pointer,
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


class _Plan(NamedTuple):
    format: torch.dtype
    rule: str
    shape: tuple[int, int]
    sizes: tuple[int, ...]
    stages: tuple[Launcher, ...]
    is_native: bool


@lru_cache(maxsize=1024)
def _plan(signature: OperandSignature) -> _Plan:
    assert signature.gpu is not None
    cast, shape = signature.casts[0], padded_shape(signature.shape)
    native = signature.gpu.has_native_cast(cast.dtype)
    tiles = _PAIR_TILES if signature.op == "gated_backward" else _TILES
    is_row_major = signature.strides[0][1] == 1
    stages = [(MEASURE, _WIDE_TILES if is_row_major else tiles[:1]), (CAST, tiles)]
    if cast.scaling == "fixed":
        stages = [(CAST, tiles)]
    elif _is_one_pass(signature):
        stages = [(CAST_AND_MEASURE, tiles), (RECAST, tiles[:1])]
    launchers = tuple(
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
    )
    return _Plan(cast.dtype, cast.scaling, shape, (*signature.shape, *shape), launchers, native)


def run(
    signature: OperandSignature,
    x: Matrix,
    along_rows: Cast | None,
    along_columns: Cast | None,
    *states: CastState,
) -> list[Prepared]:
    format, rule, shape, sizes, stages, is_native = _plan(signature)
    device, wide, made, targets = signature.device, torch.float32, [], []
    for state in states:
        rows = columns = amax = known = None
        if along_rows is not None:
            rows = torch.empty_strided(shape, (shape[1], 1), dtype=format, device=device)
        if along_columns is not None:
            columns = torch.empty_strided(shape, (1, shape[0]), dtype=format, device=device)
        if rule == "fixed":
            work = scale = tensors_of(along_rows or along_columns)[0]
        else:
            scale = torch.empty_strided((), (), dtype=wide, device=device)
            if rule == "speculative" and (known := state.guess) is not None:
                work = known.clone()  # which a cast on another stream cannot change meanwhile
            else:
                work = torch.zeros(2, dtype=wide, device=device)
            if rule == "delayed":
                known = work.new_zeros(()) if state.past is None else state.past
                amax = torch.empty_strided((), (), dtype=wide, device=device)
        first = None if rows is None else Scaled(rows, scale, None)
        made.append(
            Prepared(first, None if columns is None else Scaled(columns, scale, None), amax)
        )
        if not is_native:
            rows, columns = as_pointer(rows, signature.gpu), as_pointer(columns, signature.gpu)
        # Triton cannot take None inside a nested tuple, so `scale` stands in for what is not used.
        target = rows, columns, scale, work, known, amax
        targets.append(tuple([scale if each is None else each for each in target]))
    source = input_argument(signature, x)
    for stage in stages:
        stage(source, sizes, tuple(targets))
    return made
