"""The private torch names that kernels use. tests/kernels/test_compat.py has their canaries."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

scaled_mm = torch._scaled_mm
scaled_mm_v2: Any = torch.nn.functional.scaled_mm
scaled_grouped_mm = torch._scaled_grouped_mm
assert_async = torch._assert_async
mm_to_float32 = partial(torch.mm, out_dtype=torch.float32)  # which only a GPU has
spin = torch.cuda._sleep
add_to_each = torch._foreach_add_

count_dispatch_modes = torch._C._len_torch_dispatch_stack
_under_functorch = torch._C._are_functorch_transforms_active
_under_jit_trace = torch._C._is_tracing
# What `autograd.grad(is_grads_batched=True)` passes to backward. Its type is `Tensor`.
is_batched_grad = torch._C._functorch.is_legacy_batchedtensor

_PLAIN = (Tensor, torch.nn.Parameter)
_TRACEABLE = (*_PLAIN, FakeTensor, FunctionalTensor)


def tracer_of(*tensors: Tensor | None) -> str | None:
    """None if a kernel may use these tensors' memory, with no tracer or mode missing the work.

    Otherwise "graph", or "transform" for vmap and for other libraries' subclasses, which know
    only torch's own ops.
    """
    if _under_functorch() or _under_jit_trace():
        return "transform"
    tracer = "graph" if count_dispatch_modes() else None
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _TRACEABLE or is_batched_grad(tensor):
            return "transform"
        if type(tensor) not in _PLAIN or tensor.is_neg():
            tracer = "graph"
    return tracer


def is_untraced(*tensors: Tensor) -> bool:
    """Whether these are real tensors, with no tracer or mode about."""
    return tracer_of(*tensors) is None


def guard_of(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test of whether as many distinct tensors differ from these only in their memory.

    It compares class, dtype, device, shape, strides and dispatch keys, which also show vmap,
    `jit.trace` and a negated view. It does not see every dispatch mode.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_known(condition: bool) -> bool:
    """Whether a condition on sizes holds for certain. It adds no guard to a compiled graph."""
    if isinstance(condition, bool):
        return condition
    if _under_jit_trace():  # where sizes are tensors
        raise RuntimeError("torch.jit.trace cannot record this float8 product; use torch.export")
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def unsafe_view(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`view` of a temporary, which autograd need not track as a view when it is written to."""
    return torch.ops.aten._unsafe_view.default(x, shape)
