"""Operators: their schemas, kernels and decompositions, and dispatch modes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from . import private
from .kinds import Args, Function, OpOverload


@functools.cache
def clamp_ignores_a_lone_nan() -> bool:
    """Whether `clamp` by one scalar that is NaN returns its input, as in torch 2.11."""
    with private._disable_current_modes(), private.DisableTorchFunction():
        return not torch.zeros((), device="cpu").clamp(max=torch.nan).isnan()


@functools.cache
def nan_stops_gradients() -> bool:
    """Whether `hardtanh` and its kin give no gradient where they meet a NaN, as from torch 2.16."""
    with private._disable_current_modes(), private.DisableTorchFunction():
        one = torch.ones(1, device="cpu")  # with no dimension, it takes a loop that differs
        return not torch.ops.aten.hardtanh_backward(one, one * torch.nan, -1, 1)


@functools.cache
def clamp_passes_ties() -> bool:
    """Whether `clamp` by a scalar passes the gradient of an element that equals the bound.

    From torch 2.14 it passes none, while `clamp` by a tensor passes half.
    """
    no_modes, no_overrides = private._disable_current_modes, private.DisableTorchFunction
    with no_modes(), no_overrides(), torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(min=0.0), x)[0])


def check(condition: torch.Tensor, message: str) -> None:
    """Raise if `condition` is false. On a GPU this is a device-side assertion, with no sync."""
    private._assert_async(condition, message)


def rounded(value: float, dtype: torch.dtype) -> float:
    """Return `value` as eager holds it in `dtype`."""
    with private._disable_current_modes(), private.DisableTorchFunction():
        return torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()


def op_name(target: object) -> tuple[str, str] | None:
    """Return the namespace and name of a `torch.ops` operator."""
    if isinstance(target, private.OpOverload):
        target = target.overloadpacket
    if not isinstance(target, private.OpOverloadPacket):
        return None
    namespace, name = target._qualified_op_name.split("::")
    return namespace, name


def custom_op(target: object) -> Any:
    """Return the overload that `target` calls, if that is known and is not one of torch's own."""
    if isinstance(target, private.OpOverloadPacket) and len(target.overloads()) == 1:
        target = getattr(target, target.overloads()[0])
    if not isinstance(target, private.OpOverload) or target.namespace in ("aten", "prims"):
        return None
    return target


def fake_kernel(target: object) -> Function | None:
    """Return the fake kernel of a custom op, if it is written in Python."""
    op = custom_op(target)
    return None if op is None else private.singleton.find(op.name()).fake_impl.kernel


def decomposition(function: Any) -> Function | None:
    """Return torch's implementation in Python of a function or ATen op, if it has one."""
    if isinstance(function, private.OpOverloadPacket):
        function = getattr(function, "default", None)
    return private.torch_to_refs_map().get(function) or private.decomposition_table.get(function)


def written_by(op: OpOverload, args: Args, kwargs: Any) -> list[object]:
    """Return the arguments that an ATen call writes to. Batch norm's schema hides two."""
    parameters = op._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    hidden = ("running_mean", "running_var") if given.get("training", True) else ()
    return [
        given.get(each.name)
        for each in parameters
        if (each.alias_info and each.alias_info.is_write)
        or (each.name in hidden and op.namespace == "aten")
    ]


def as_returned_by(
    op: OpOverload, tensors: list[torch.Tensor]
) -> torch.Tensor | Sequence[torch.Tensor]:
    """Return a flat list of tensors in the form that an op returns them in."""
    returns = op._schema.returns
    if len(returns) == 1:
        return tensors if isinstance(returns[0].type, torch.ListType) else tensors[0]
    return tuple(tensors)


def returns_only_tensors(target: object) -> bool:
    """Whether `target` is a custom op whose result `as_returned_by` can rebuild."""
    op = custom_op(target)
    kinds = [] if op is None else [str(each.type) for each in op._schema.returns]
    return kinds == ["List[Tensor]"] or set(kinds) == {"Tensor"}


@contextlib.contextmanager
def autograd_inside_kernel() -> Iterator[None]:
    """Record gradients in an op's kernel, which the dispatcher runs below autograd."""
    exclude = private._SetExcludeDispatchKeyGuard
    with contextlib.ExitStack() as stack:
        for key in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
            stack.enter_context(exclude(getattr(private.DispatchKey, key), False))
        stack.enter_context(torch.enable_grad())
        yield


def dispatch_mode(
    handler: Callable[[Any, Any, Any], Any],
) -> contextlib.AbstractContextManager[object]:
    """Return a mode that hands each ATen call to `handler(func, args, kwargs)`."""
    return _mode_class()(handler)


@functools.cache
def _mode_class() -> type:
    class Mode(private.TorchDispatchMode):  # type: ignore[name-defined]
        def __init__(self, handler: Function) -> None:
            super().__init__()
            self.handler = handler

        def __torch_dispatch__(
            self, func: OpOverload, types: object, args: Args, kwargs: Any = None
        ) -> object:
            return self.handler(func, args, kwargs or {})

    return Mode
