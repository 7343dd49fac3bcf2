"""Defining the custom ops by which tracers and dispatch modes see the kernels.

An op selects its kernel when it runs, so a cached graph works with or without the C extension
and Triton.
"""

from collections.abc import Callable, Sequence

import torch

from float8_scalar import compat
from float8_scalar.blocks import Grid
from float8_scalar.compat import OpArgument as OpArgument
from float8_scalar.kernels.scaled import Operand, Scaled

OpKernel = Callable[..., OpArgument]

_library = torch.library.Library("float8_kernels", "FRAGMENT")

# Each op in torch's own ops, for graphs that must run without this library.
DECOMPOSITIONS: dict[compat.OpOverload, OpKernel] = {}


def define(
    schema: str,
    kernel: OpKernel,
    fake: OpKernel,
    decomposition: OpKernel | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> OpKernel:
    name = schema.partition("(")[0]
    _library.define(
        schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag, *tags)
    )
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, fake, "Meta")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    op = getattr(torch.ops.float8_kernels, name).default
    if decomposition is not None:
        DECOMPOSITIONS[op] = decomposition
    return op


def define_with_results(schema: str, *functions: OpKernel) -> OpKernel:
    """`define` for an op with several results, which gains an argument that `functions` never see.

    AOTAutograd merges equal calls, as of a layer that is used twice. From torch 2.16 it cannot
    partition a graph where such a call spans two activation checkpoints, and backward needs a
    result in one of them only. The checkpoint's number keeps those calls apart.
    """
    count = schema.partition("->")[0].count(",") + 1
    bare = [lambda *given, each=each: each(*given[:count]) for each in functions]
    op = define(schema.replace(") ->", ", int checkpoint=0) ->"), *bare)  # type: ignore[arg-type]
    return lambda *arguments: op(*arguments, compat.checkpoint_region())


def flatten_grid(grid: Grid) -> list[int]:
    return [number for block, offset in grid or () for number in (block or 0, offset)]


def unflatten_grid(flat: list[int]) -> Grid:
    return tuple((flat[i] or None, flat[i + 1]) for i in range(0, len(flat), 2)) or None


def flattened(*operands: Operand) -> list[OpArgument]:
    """Three arguments for each: its data, its scale and its grid."""
    flat: list[OpArgument] = []
    for x in operands:
        flat += (x.qdata, x.scale, flatten_grid(x.grid)) if isinstance(x, Scaled) else (x, None, [])
    return flat


def unflattened(flat: Sequence[OpArgument]) -> list[Operand]:
    return [
        data if scale is None else Scaled(data, scale, unflatten_grid(grid))
        for data, scale, grid in zip(flat[::3], flat[1::3], flat[2::3], strict=True)
    ]
