"""The private torch names that kernels use. tests/kernels/test_compat.py has their canaries."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

scaled_mm = torch._scaled_mm
scaled_grouped_mm = torch._scaled_grouped_mm
assert_async = torch._assert_async

_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_under_functorch = torch._C._are_functorch_transforms_active
_under_jit_trace = torch._C._is_tracing

_PLAIN = (Tensor, torch.nn.Parameter)
_TRACEABLE = (*_PLAIN, FakeTensor, FunctionalTensor)


def is_direct(*tensors: Tensor) -> bool:
    """Whether a kernel may use these tensors' memory, with no tracer or mode missing the work."""
    if _count_dispatch_modes() or _under_functorch() or _under_jit_trace():
        return False
    for tensor in tensors:  # noqa: SIM110  (all() costs a microsecond on a hot path)
        if type(tensor) not in _PLAIN or tensor.is_neg():
            return False
    return True


def takes_custom_ops(*tensors: Tensor) -> bool:
    """False for vmap and for other libraries' subclasses, which know only torch's own ops."""
    if _under_functorch() or _under_jit_trace():
        return False
    return all(type(tensor) in _TRACEABLE for tensor in tensors)


def is_known(condition: bool) -> bool:
    """Whether a condition on sizes holds for certain. It adds no guard to a compiled graph."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)
