"""`other.data = x` and `other.set_(x)` take the memory of `x`, and torch shows neither to its
class. Both pass through the dispatcher, where they end the watch."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.nn.fuse.watched import LOCK, Watched
from float8_scalar.products.deferred import Deferred

_SET = torch.ops.aten.set_
_OPS = (compat.MAY_SET_DATA, _SET.source_Tensor, _SET.source_Tensor_storage_offset)
_AUTOGRAD = ("AutogradCPU", "AutogradCUDA")


def watch_hidden_calls() -> None:
    with LOCK:
        _overrides()


@cache
def _overrides() -> torch.library.Library:
    """Other tensors get torch's own answer. The result keeps the overrides alive."""
    library = torch.library.Library("aten", "IMPL")
    for op in _OPS:
        stocks = {key: torch.library.get_kernel(op, key).call_boxed for key in _AUTOGRAD}
        # `inference_mode` skips those.
        for key, stock in (stocks | {"BackendSelect": partial(_redispatch, op)}).items():
            library.impl(op, partial(_with_plain_source, op, stock), key, with_keyset=True)
    return library


def _redispatch(op: compat.OpOverload, keys: torch.DispatchKeySet, *args: object) -> object:
    return op.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args)


def _with_plain_source(
    op: compat.OpOverload,
    stock: Callable[..., object],
    keys: torch.DispatchKeySet,
    target: Tensor,
    source: Tensor,
    *rest: object,
) -> object:
    if isinstance(source, Deferred):
        if op is compat.MAY_SET_DATA:
            raise RuntimeError(
                "this value of a fused module has not been computed, so it has no memory to assign "
                "as .data; assign value.detach(), or leave the module out of f8.fuse"
            )
    elif isinstance(source, Watched):
        source.as_plain()
    return stock(keys, target, source, *rest)
