"""Ops without a rule: dequantize, run the op, and write back what its schema says it changes."""

from functools import cache
from typing import Any

import torch

from float8_scalar import compat
from float8_scalar.compat import OpOverload, tree_leaves, tree_map_only
from float8_scalar.ops.bits import Bits
from float8_scalar.ops.common import aten, become
from float8_scalar.ops.write_buffer import WriteBuffer, store
from float8_scalar.tensor import Float8Tensor, dequantize_no_grad
from float8_scalar.tensor.dispatch import check_may_dequantize, rule
from float8_scalar.tensor.parameters import refuse_addition

# The batch norm ops change these without their schemas saying so. So do all of c10d's collectives.
_UNDECLARED_WRITES = ("running_mean", "running_var")


@rule(None, result="plain")
def fallback(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    if compat.is_composite(op):  # under inference_mode, ops such as `linear` arrive whole
        return op.decompose(*args, **kwargs)
    if _aliases_input(op) and isinstance(args[0], Float8Tensor):
        if op is aten.view.dtype and (args[0].dtype, args[1]) == (torch.bfloat16, torch.int16):
            return Bits(args[0])
        raise RuntimeError(
            f"{op} would share or reinterpret the memory of its input, which for a Float8Tensor "
            "holds no plain values; apply it to .dequantize(), or use .qdata for the bytes"
        )
    check_may_dequantize(op)
    return run_dequantized(op, args, kwargs)


@cache
def _aliases_input(op: OpOverload) -> bool:
    changes_geometry = torch.Tag.inplace_view in op.tags
    return changes_geometry or (op.is_view and op.namespace in ("aten", "prims"))


@cache
def _written(op: OpOverload) -> list[tuple[int, str]]:
    return [
        (position, argument.name)
        for position, argument in enumerate(compat.arguments(op))
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or (argument.name in _UNDECLARED_WRITES and "batch_norm" in op.name())
        or op.namespace == "c10d"
    ]


def run_dequantized(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    written = [args[i] if i < len(args) else kwargs.get(name) for i, name in _written(op)]
    targets = {id(t): t for t in tree_leaves(written) if isinstance(t, Float8Tensor)}
    by_storage: dict[int, list[Float8Tensor]] = {}
    for t in targets.values():
        by_storage.setdefault(compat.storage_id(t.qdata), []).append(t)
    if op.name().startswith("aten::_foreach_") and targets:  # a later entry reads an earlier write
        for t in tree_leaves(args):
            if isinstance(t, Float8Tensor) and id(t) not in targets:
                by_storage.get(compat.storage_id(t.qdata), []).append(t)
    buffers = {key: WriteBuffer(group) for key, group in by_storage.items()}
    given = tree_leaves(args) if targets else ()
    read = {compat.storage_id(t.qdata) for t in given if isinstance(t, Float8Tensor)}
    for key, group in by_storage.items():
        if key in read and group[0]._base_state.is_parameter:
            refuse_addition(op, _accumulates(op, args, kwargs))
        # Only `out` arguments are written and not positional
        buffers[key].replaced = key not in read and not all(t._is_subview for t in group)
    views = {id(t): buffers[key].view(t) for key, group in by_storage.items() for t in group}

    plain_args, plain_kwargs = tree_map_only(
        Float8Tensor,
        lambda t: views[id(t)] if id(t) in views else dequantize_no_grad(t),
        (args, kwargs),
    )
    result = op(*plain_args, **plain_kwargs)
    for tensors in written:
        if isinstance(tensors, list | tuple) and op.namespace == "aten":
            # Autograd leaves it to the kernel of such an op to count its writes.
            torch.autograd.graph.increment_version(tensors)
    if not targets:
        return result

    resized = {key: t for key, t in targets.items() if views[key].shape != t.shape}
    for key, t in resized.items():
        _check_resize(op, t, views[key].shape)
    if op.namespace == "c10d":
        compat.wait_for_collective(result)
    for buffer, (qdata, scale, _) in [(buffer, buffer.rounded()) for buffer in buffers.values()]:
        store(buffer.base, buffer.box, qdata, scale)
    for key, t in resized.items():
        become(t, t.view(views[key].shape))  # type: ignore[arg-type]
    originals = {id(views[key]): t for key, t in targets.items()}
    return tree_map_only(torch.Tensor, lambda x: originals.get(id(x), x), result)


def _accumulates(op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    given = dict(zip((each.name for each in compat.arguments(op)), args, strict=False)) | kwargs
    return bool(given.get("accumulate")) or given.get("reduce") == "add"


def _check_resize(op: OpOverload, t: Float8Tensor, shape: torch.Size) -> None:
    if shape.numel() != t.numel() or not t.is_contiguous():
        raise RuntimeError(
            f"{op} needs an output of shape {tuple(shape)}, and a Float8Tensor of shape "
            f"{tuple(t.shape)} cannot be resized; pass one of the right shape"
        )
