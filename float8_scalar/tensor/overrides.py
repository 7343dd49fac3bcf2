"""Ops that torch gets wrong for a subclass before its `__torch_dispatch__` is asked.

`plain.data = float8_tensor` would give the plain tensor the wrapper's storage, which has no memory,
and crash the process. `linalg.matrix_rank(float8_tensor, out=out)` would leave `out` unset.
The alpha dropouts add to their product in place, which would round a float8 product.
The dispatcher overlooks the nested lists of some collectives, which would use that storage too.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.tensor.dispatch import check_may_dequantize, run

_library = torch.library.Library("aten", "IMPL")
_collectives = torch.library.Library("c10d", "IMPL")
_WITH_NESTED_LISTS = (
    "scatter_",
    "gather_",
    "allgather_",
    "allgather_coalesced_",
    "reduce_scatter_",
)
_lock = threading.Lock()
_installed: list[type] = []


def install_overrides(kind: type) -> None:
    """Answer those ops from now on. Calls that involve no `kind` get torch's own answer."""
    if _installed:
        return
    with _lock:
        if not _installed:
            _override(compat.MAY_SET_DATA, _may_set_data, kind)
            rank = torch.ops.aten.linalg_matrix_rank
            for name in rank.overloads():
                if "out" in name:
                    _override(getattr(rank, name), _dequantize_first, kind)
            for op in (torch.ops.aten.alpha_dropout, torch.ops.aten.feature_alpha_dropout):
                _override(op.default, partial(_alpha_dropout, op.default), kind)
            for name in _WITH_NESTED_LISTS if torch.distributed.is_available() else ():
                op = getattr(torch.ops.c10d, name).default
                kernel = partial(_collective, op, kind)
                _collectives.impl(op, kernel, "BackendSelect", with_keyset=True)
            _installed.append(kind)


def _override(op: compat.OpOverload, kernel: Callable[..., Any], kind: type) -> None:
    stock = torch.library.get_kernel(op, compat.SUBCLASS_KEY).call_boxed
    _library.impl(op, partial(kernel, kind, stock), compat.SUBCLASS_KEY, with_keyset=True)


def _may_set_data(kind: type, stock: Any, keys: Any, target: Tensor, source: Tensor) -> bool:
    if isinstance(source, kind) and not isinstance(target, kind):
        raise TypeError(
            f"the .data of a {type(target).__name__} cannot be a Float8Tensor, since an object "
            "cannot change its class; assign module.weight = torch.nn.Parameter(t), or call "
            "f8.quantize_(module)"
        )
    return stock(keys, target, source)


def _dequantize_first(
    kind: Any, stock: Any, keys: Any, x: Any, *args: Any, **kwargs: Any
) -> Tensor:
    return stock(keys, x.dequantize() if type(x) is kind else x, *args, **kwargs)


def _alpha_dropout(
    op: compat.OpOverload,
    kind: type,
    stock: Callable[..., Tensor],
    keys: torch.DispatchKeySet,
    x: Tensor,
    p: float,
    train: bool,
) -> Tensor:
    if type(x) is kind and train and p != 0:
        check_may_dequantize(op)
        x = x.dequantize()
    return stock(keys, x, p, train)


def _collective(
    op: compat.OpOverload, kind: type, keys: torch.DispatchKeySet, *args: object, **kwargs: object
) -> object:
    if any(isinstance(each, kind) for each in compat.tree_leaves(args[:2])):
        return run(op, args, kwargs)
    return op.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)
