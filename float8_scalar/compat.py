"""The private torch names that the tensor needs. `tests/test_compat.py` has a canary for each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# Tracing wraps plain tensors in these. They are not foreign subclasses.
TRACING_TYPES = (FakeTensor, FunctionalTensor)

make_wrapper: Any = Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
share_storage: Any = torch._functionalize_unsafe_set
assume: Any = torch._check
in_func_transform: Any = torch._C._are_functorch_transforms_active
is_alias: Any = torch._C._is_alias_of  # type: ignore[attr-defined]


def is_traced(x: Tensor) -> bool:
    return isinstance(x, TRACING_TYPES)


def is_functional(x: Tensor) -> bool:
    """Whether AOTAutograd is turning the writes to `x` into pure ops."""
    return isinstance(x, FunctionalTensor)


def functional_source(x: Tensor) -> tuple[Any, Tensor]:
    """The running functionalisation, if it wraps `x`, and the tensor that it wraps."""
    if not isinstance(x, FunctionalTensor):
        return None, x
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
    return mode, torch._from_functional_tensor(x.elem)


def storage_id(x: Tensor) -> int:
    return x.untyped_storage()._cdata


def arguments(op: OpOverload) -> list[Any]:
    return op._schema.arguments


def is_composite(op: OpOverload) -> bool:
    """Whether torch defines `op` by other ops, and so it can be decomposed."""
    return op.namespace != "prim" and op._can_decompose()


def is_zero(size: int) -> bool:
    """`size == 0`, taking a size that depends on data to be positive."""
    if isinstance(size, int):
        return size == 0
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(size == 0)


def surely_equal(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """`first == second`, without adding a guard on symbolic sizes."""
    if all(isinstance(size, int) for size in first + second):
        return first == second
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    return statically_known_true(sym_eq(first, second))


def in_backward_formula() -> bool:
    """Whether one of torch's own derivative formulas is running, and not a recomputed forward."""
    node = torch._C._current_autograd_node()
    if node is None or isinstance(node, torch.autograd.function.BackwardCFunction):
        return False
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> Any:
    """The autograd node that this thread is inside of, or None."""
    return torch._C._current_autograd_node()


def backward_pass_id() -> int:
    return torch._C._current_graph_task_id()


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


def record_call(function: Callable[..., Tensor], args: tuple[Any, ...], result: Tensor) -> None:
    """Tell a bare `make_fx` how a subclass was made; it would bake the result in as a constant.

    Nothing is recorded under AOTAutograd, which takes subclasses apart itself.
    """
    keys = torch._C._TorchDispatchModeKey
    mode = torch._C._get_dispatch_mode(keys.PROXY)
    if mode is None or torch._C._get_dispatch_mode(keys.FUNCTIONAL) is not None:
        return
    from torch.fx.experimental.proxy_tensor import get_proxy_slot, track_tensor_tree

    tracer = mode.tracer
    table = getattr(mode, "decomposition_table", None)
    if table is None:  # torch 2.11 keeps it in a global
        table = vars(torch.fx.experimental.proxy_tensor)["CURRENT_DECOMPOSITION_TABLE"]
    if function not in table:
        args = tree_map_only(
            Tensor, lambda x: get_proxy_slot(x, tracer, x, lambda e: e.proxy), args
        )
        proxy = tracer.create_proxy("call_function", function, args, {})
        track_tensor_tree(result, proxy, constant=None, tracer=tracer)


def wait_for_collective(result: Any) -> None:
    """Wait for the work object among the results of a c10d op."""
    for item in tree_leaves(result):
        if isinstance(item, torch.ScriptObject):
            work = torch._C._distributed_c10d.Work.unbox(item)
            if work is not None:
                work.wait()


def all_max(x: Tensor, groups: Sequence[str]) -> Tensor:
    """The elementwise maximum over the ranks of the named process groups."""
    for name in groups:
        collectives = torch.ops._c10d_functional
        x = collectives.wait_tensor(collectives.all_reduce(x.contiguous(), "max", name))
    return x


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def unsafe_view(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`view` of a temporary, which autograd need not track as a view when it is written to."""
    return x if x.ndim == len(shape) else torch.ops.aten._unsafe_view(x, shape)


def all_gather(x: Tensor, dim: int, group: str, ranks: int) -> Tensor:
    collectives = torch.ops._c10d_functional
    joined = collectives.wait_tensor(
        collectives.all_gather_into_tensor(x.contiguous(), ranks, group)
    )
    return torch.cat(joined.unflatten(0, (ranks, x.shape[0])).unbind(), dim) if dim else joined


def reduce_scatter(x: Tensor, dim: int, group: str, ranks: int) -> Tensor:
    collectives = torch.ops._c10d_functional
    stacked = torch.cat(x.chunk(ranks, dim)) if dim else x.contiguous()
    return collectives.wait_tensor(collectives.reduce_scatter_tensor(stacked, "sum", ranks, group))


def outside_fake_mode() -> AbstractContextManager[Any]:
    """For work on real tensors that a compiler asks for while it traces."""
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is None:
        return nullcontext()
    return torch.utils._python_dispatch._disable_current_modes()


def new_fake_mode() -> Any:
    """A mode whose tensors have no memory, and whose `item()` gives a symbol."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return torch._subclasses.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)


def view_base(x: Tensor) -> Tensor | None:
    return x._base


def not_compiled(function: Callable[..., Any]) -> Any:
    return torch._disable_dynamo(function)


def run_while_tracing(function: Callable[..., Any]) -> Any:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def active_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, if any."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


def reshards_to_a_subgroup(model: torch.nn.Module) -> bool:
    """Whether any FSDP module in `model` has an integer `reshard_after_forward`."""
    for module in model.modules():
        if hasattr(module, "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            if any(group is not None and group._use_post_forward_mesh for group in groups):
                return True
    return False
