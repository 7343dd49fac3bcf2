"""Wrapper subclasses, storage and op schemas."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload as OpOverload
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# The op that `x.data = y` asks first, and a dispatch key that only Python subclasses reach.
MAY_SET_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default
SUBCLASS_KEY = "PythonTLSSnapshot"

OpArgument = Any  # its type is in the schema of the op

without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
with_subclass_overrides = torch._C._EnableTorchFunction
refuse_address = torch._C._set_throw_on_mutable_data_ptr  # to C++ code, which would crash on it
swap_contents = torch._C._swap_tensor_impl
make_wrapper: Any = Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
share_storage: Any = torch._functionalize_unsafe_set
is_alias: Any = torch._C._is_alias_of  # type: ignore[attr-defined]


def storage_id(x: Tensor) -> int:
    return x.untyped_storage()._cdata


def storages_of(x: Tensor) -> list[int]:
    """Its own, or for a subclass those of the tensors that it holds."""
    if not hasattr(x, "__tensor_flatten__"):
        return [storage_id(x)] if x.layout is torch.strided else []
    inner = (getattr(x, name) for name in x.__tensor_flatten__()[0])
    return [storage for each in inner if isinstance(each, Tensor) for storage in storages_of(each)]


def sharing_state(x: Tensor) -> tuple[int, int]:
    """How many tensors have the memory of `x`, itself included, and how many writes it counted."""
    users = torch._C._storage_Use_Count(x.untyped_storage()._cdata) - 1
    return users, 0 if x.is_inference() else x._version


def lazy_copy(x: Tensor) -> Tensor | None:
    """A copy that shares the memory of `x` until any code, also in C++, asks for an address that it
    may write to. Only then, and only if both are alive, is anything copied. No mode sees this."""
    with torch._C._DisableTorchDispatch():
        try:
            return torch._lazy_clone(x)
        except RuntimeError:  # memory that is shared or pinned
            return None


# Whether nothing has asked for that address since. `data_ptr()` is one way to ask.
is_untouched: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def holders(x: Tensor) -> int:
    """Who holds this very tensor: Python counts once, as does each view of it or DLPack capsule."""
    return x._use_count()  # type: ignore[attr-defined]


def view_base(x: Tensor) -> Tensor | None:
    return x._base


def arguments(op: OpOverload) -> list[Any]:
    return op._schema.arguments


def is_composite(op: OpOverload) -> bool:
    """Whether torch defines `op` by other ops, and so it can be decomposed."""
    return op.namespace != "prim" and op._can_decompose()


@contextmanager
def _metadata_only() -> Iterator[None]:
    before = torch._C._meta_in_tls_dispatch_include()
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            yield
        finally:
            torch._C._set_meta_in_tls_dispatch_include(before)


def set_geometry(wrapper: Tensor, size: Sequence[int], stride: Sequence[int], offset: Any) -> None:
    """Change a wrapper subclass's own sizes, without dispatching to it."""
    with _metadata_only():
        torch.ops.aten.as_strided_.default(wrapper, size, stride, offset)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def swap(param: Tensor, other: Tensor) -> None:
    """`swap_tensors`, after which `param` keeps its hooks. They stay with the Python object, and
    must be set again for the new tensor inside it to call them."""
    torch.utils.swap_tensors(param, other)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(param, name)) is not None:
            setattr(param, name, hooks)


has_function_modes = torch._C._is_torch_function_mode_enabled
pop_function_mode = torch._C._pop_torch_function_stack
without_overrides = torch._C.DisableTorchFunction
