"""Refusing `plain.data = float8_tensor`, which would crash the process.

torch would give the plain tensor the wrapper's storage, which has no memory. The float8 tensor is
not told of that assignment, but torch first asks an op whether the two tensors are compatible.
"""

import threading
from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat

_library = torch.library.Library("aten", "IMPL")
_lock = threading.Lock()
_guarded: list[type] = []


def guard_plain_tensors(kind: type) -> None:
    """Answer that op from now on. Calls that involve no `kind` get torch's own answer."""
    if _guarded:
        return
    with _lock:
        if not _guarded:
            _register(kind)
            _guarded.append(kind)


def _register(kind: type) -> None:
    stock = torch.library.get_kernel(compat.MAY_SET_DATA, compat.SUBCLASS_KEY)

    def may_set_data(keys: Any, target: Tensor, source: Tensor) -> bool:
        if isinstance(source, kind) and not isinstance(target, kind):
            raise TypeError(
                f"the .data of a {type(target).__name__} cannot be a Float8Tensor, since an object "
                "cannot change its class; assign module.weight = torch.nn.Parameter(t), or call "
                "f8.quantize_(module)"
            )
        return stock.call_boxed(keys, target, source)

    _library.impl(compat.MAY_SET_DATA, may_set_data, compat.SUBCLASS_KEY, with_keyset=True)
