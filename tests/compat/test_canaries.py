"""Canaries: each private torch name still does what the tensor relies on."""

import pytest
import torch
import torch.distributed as dist
from torch._functorch.aot_autograd import aot_function
from torch._functorch.compilers import nop
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import float8_scalar as f8
from float8_scalar import compat

aten = torch.ops.aten


def test_storage_and_geometry():
    t, other = f8.quantize(torch.ones(4, 6)), f8.quantize(torch.ones(4, 6))
    assert compat.storage_id(t.t()) == compat.storage_id(t) != compat.storage_id(other)
    assert compat.is_alias(t.qdata[1], t.qdata) and not compat.is_alias(t.qdata, other.qdata)
    compat.set_geometry(t, (2, 3), (1, 2), 5)
    assert (t.shape, t.stride(), t.storage_offset()) == ((2, 3), (1, 2), 5)
    x = torch.ones(4)
    assert compat.view_base(x[1:]) is x


def test_a_wrapper_has_no_torch_function_and_can_share_storage():
    class Wrapper(torch.Tensor):
        __torch_function__ = compat.no_torch_function
        __torch_dispatch__ = classmethod(lambda cls, op, *_: op)

    first, second = (compat.make_wrapper(Wrapper, (2, 3)) for _ in range(2))
    assert not torch.overrides.has_torch_function((first,))
    compat.share_storage(first, second)
    assert compat.storage_id(first) == compat.storage_id(second)
    assert torch.library.get_kernel(compat.MAY_SET_DATA, compat.SUBCLASS_KEY) is not None


def test_lists_of_tensors():
    targets = [torch.zeros(2), torch.zeros(())]
    compat.copy_each(targets, compat.tree_map_only(torch.Tensor, lambda x: x + 1, targets))
    assert [x.sum() for x in compat.tree_leaves({"a": targets})] == [2, 1]
    assert compat.was_written(targets[0]) and not compat.was_written(torch.zeros(2))


def test_schemas():
    assert isinstance(aten.mm.default, compat.OpOverload)
    assert compat.is_composite(aten.linear.default) and not compat.is_composite(aten.mm.default)
    assert compat.arguments(aten.add_.Tensor)[0].alias_info.is_write


def test_fake_tensors():
    with compat.new_fake_mode():
        assert compat.is_traced(torch.ones(1))
        with compat.outside_fake_mode():
            assert not compat.is_traced(torch.ones(1))


def test_sizes_that_depend_on_data():
    with compat.new_fake_mode():
        assert isinstance(torch.ones(1), compat.TRACING_TYPES)
        first, second = (torch.ones(4).nonzero().shape[0] for _ in range(2))
        assert not compat.is_zero(first) and not compat.surely_equal((first,), (second,))
        compat.assume(first == second)
        assert compat.surely_equal((first,), (second,))


def test_what_aotautograd_shows_while_it_traces():
    seen = []

    def backend(module, inputs):
        def probe(*args):
            trace, source = compat.functional_source(args[0])
            shapes = sorted(tuple(x.shape) for x in compat.dynamo_inputs().values())
            facts = compat.is_functional(args[0]), compat.is_functional(source), trace is not None
            seen.append((*facts, shapes))
            return module(*args)

        aot_function(probe, nop)(*inputs)
        return module

    torch.compile(lambda x, y, unused: x + y, backend=backend)(*map(torch.ones, (1, 2, 3)))
    assert seen[-1] == (True, False, True, [(1,), (2,)]) and compat.dynamo_inputs() == {}


def test_a_recorded_call_enters_a_bare_graph():
    constant = torch.ones(2)

    def function(x):
        result = constant.new_empty(2)
        compat.record_call(torch.neg, (x,), result)
        return result

    x = torch.arange(2.0)
    assert torch.equal(make_fx(function)(constant * 5)(x), -x)


def test_transforms_and_autocast():
    inside = torch.func.vmap(lambda x: x + compat.in_func_transform())(torch.zeros(1))
    assert inside == 1 and not compat.in_func_transform()
    with torch.autocast("cpu", torch.bfloat16), compat.no_autocast(torch.device("cpu")):
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.float32


def test_whatever_observes_a_call_is_noticed():
    seen = []

    def look(x):
        seen.append((compat.is_unobserved(), compat.in_forward_ad(), compat.bare_make_fx_mode()))
        return x + 1

    x = torch.ones(2)
    look(x)
    with torch.autograd.forward_ad.dual_level():
        look(x)
    with torch.autocast("cpu"):
        look(x)
    torch.vmap(look)(x)
    make_fx(look)(x)
    aot_function(look, nop)(x)
    assert [unobserved for unobserved, _, _ in seen] == [True] + [False] * (len(seen) - 1)
    assert [i for i, (_, forward, _) in enumerate(seen) if forward] == [1]
    assert [i for i, (_, _, mode) in enumerate(seen) if mode is not None] == [4]


def test_a_nested_pass_ends_inside_the_outer_node():
    nodes = []

    def forward(x):
        y = x.exp()
        if y.requires_grad:
            y.register_hook(
                lambda _: compat.after_backward(lambda: nodes.append(compat.running_node()))
            )
        return y

    forward(torch.ones(2, requires_grad=True)).sum().backward()
    y = checkpoint(forward, torch.ones(2, requires_grad=True), use_reentrant=True)
    y.sum().backward()
    assert nodes == [None, y.grad_fn]


def test_export_is_told_from_compile():
    class Adds(torch.nn.Module):
        def forward(self, x):
            return x + compat.is_exporting()

    x = torch.zeros(())
    assert torch.compile(Adds(), backend="eager", fullgraph=True)(x) == 0
    for strict in (False, True):
        assert torch.export.export(Adds(), (x,), strict=strict).module()(x) == 1


def test_where_in_backward_we_are():
    events = []

    def note(name):
        events.append((name, compat.in_backward_formula(), compat.backward_pass_id() != -1))

    def forward(x):
        note("forward")
        return x.exp()

    y = checkpoint(forward, torch.ones(2, requires_grad=True), use_reentrant=False)
    y.register_hook(lambda _: note("node") or compat.after_backward(lambda: events.append("end")))
    y.sum().backward()
    assert events == [
        ("forward", False, False),
        ("node", True, True),
        ("forward", False, True),
        "end",
    ]


def test_dynamo_runs_a_marked_function_while_tracing():
    seen = []
    marked = compat.run_while_tracing(lambda: seen.append(torch.compiler.is_dynamo_compiling()))
    function = torch.compile(lambda x: (marked(), x + 1), backend="eager", fullgraph=True)
    function(torch.ones(1)), function(torch.ones(1))
    assert seen == [False]


def test_dynamo_skips_a_marked_function():
    marked = compat.not_compiled(lambda x: x + torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: marked(x * 2), backend="eager")(torch.ones(1)) == 2


def test_distributed_names():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        name, x = dist.group.WORLD.group_name, torch.arange(6.0).view(2, 3)
        for result in (
            compat.all_max(x, [name]),
            compat.all_gather(x, 1, name, 1),
            compat.reduce_scatter(x, 1, name, 1),
        ):
            assert torch.equal(result, x)
        layer, seen = torch.nn.Linear(3, 3), []
        layer.register_forward_hook(lambda *_: seen.append(compat.active_ddp()))
        ddp = torch.nn.parallel.DistributedDataParallel(layer)
        ddp(x), layer(x)
        assert seen == [ddp, None]
        mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
        assert compat.FSDP_MARK in vars(fully_shard(torch.nn.Linear(3, 3), mesh=mesh))
        assert not compat.reshards_to_a_subgroup()
        assert compat.PARALLEL_MARK in vars(distribute_module(torch.nn.Linear(3, 3), mesh))
        with pytest.raises(ValueError, match="cannot scatter"):  # asks `in_dtensor_scatter`
            distribute_tensor(f8.quantize(x), mesh, [Shard(0)])
    finally:
        dist.destroy_process_group()


def test_dynamo_stays_out_of_a_function_and_its_callees():
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    marked = compat.never_traced(lambda x: inner(x))
    assert (
        torch.compile(
            lambda x: torch.compiler.disable(marked, recursive=False)(x), backend="eager"
        )(torch.ones(1))
        == 1
    )


def test_writes_to_inference_tensors_are_read_from_the_graph(monkeypatch):
    seen = {}

    def backend(module, _):
        with monkeypatch.context() as patch:
            patch.setattr(compat.TRACING_TYPES[0], "is_inference", lambda _: True)
            seen.update(
                {len(x): compat.graph_writes_to(x) for x in compat.dynamo_inputs().values()}
            )
        return module

    def function(a, b, c):
        a[0].mul_(2)
        b[0] = 1
        return c.float() + 1

    torch.compile(function, backend=backend)(*map(torch.ones, (1, 2, 3)))
    assert seen == {1: True, 2: True, 3: False}


def test_nodes_are_numbered_in_order_and_a_bare_apply_records_one():
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x, number = torch.ones((), requires_grad=True), compat.next_node_number()
    y = compat.bare_apply(Twice)(x)
    assert compat.node_number(y.grad_fn) == number < compat.next_node_number()
    assert torch.autograd.grad(y, x) == (2,)


def test_hooks_autocast_and_modes_show():
    x, plain = torch.ones(2), compat.recording_context()
    assert not compat.has_saved_tensor_hooks() and not compat.is_watched_by_a_mode()
    with torch.autograd.graph.save_on_cpu():
        assert compat.has_saved_tensor_hooks() and not compat.in_selective_checkpoint()
        assert compat.recording_context() != plain
        with FlopCounterMode(display=False):
            assert compat.is_watched_by_a_mode() and compat.in_selective_checkpoint()
            with compat.unrecorded():
                assert compat.recording_context() == plain
            assert compat.in_selective_checkpoint()
    with torch.autocast("cpu"):
        assert compat.is_autocasting(x.device)
    assert not compat.is_autocasting(x.device) and not compat.is_transformed()
    assert torch.vmap(lambda x: x * compat.is_transformed())(x).all()


def test_other_ways_to_a_tensor_and_writes_are_counted():
    x = torch.ones(2)
    assert compat.sharing_state(x) == (1, 0) and compat.holders(x) == 1
    others = [x.detach().add_(1)]
    assert compat.sharing_state(x) == (2, 1) and compat.holders(x) == 1
    others.append(torch.from_dlpack(x))
    assert compat.holders(x) == 2


def test_a_lazy_copy_shows_that_an_address_was_taken_and_copies_only_for_a_living_copy():
    x = torch.ones(2)
    address = x.data_ptr()
    compat.lazy_copy(x)
    assert (x + 1).sum() == 4 and compat.is_untouched(x)
    assert x.data_ptr() == address and not compat.is_untouched(x)
    copy = compat.lazy_copy(x)
    torch.from_dlpack(torch.to_dlpack(x)).mul_(2)
    assert (x.tolist(), copy.tolist()) == ([2, 2], [1, 1])
    assert compat.lazy_copy(x.share_memory_()) is None


def test_named_hooks_get_keywords_and_run_after_an_error():
    module, seen = torch.nn.Flatten(), []
    compat.add_hooks(module, "key", *(lambda *given: seen.append(given[2]),) * 2)
    with pytest.raises(AttributeError):
        module(input=None)
    assert seen == [{"input": None}] * 2 and compat.has_hooks(module, "key")
    compat.remove_hooks(module, "key")
    assert not module._forward_hooks and not module._forward_pre_hooks


def test_a_marked_graph_is_rewritten_before_the_back_end_gets_it():
    def rewrite(module):
        for node in module.graph.nodes:
            if node.meta.get(rewrite.__qualname__):
                node.target = torch.cos
        module.recompile()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def function(x):
        compat.mark_for_rewrite(y := torch.sin(x), True, rewrite)
        return y

    assert function(torch.zeros(())) == 1


def test_a_compiled_grouped_mm_shows_to_a_mode():
    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {}) + (func.__name__ == "_grouped_mm")

    @torch.compile(backend="eager", fullgraph=True)
    def product(*arguments):
        with Counting():
            return torch._grouped_mm(*arguments)

    compat.show_grouped_mm_to_modes()
    x, ends = torch.zeros(8, 8).bfloat16(), torch.tensor([8], dtype=torch.int32)
    assert product(x, x[None], ends).all()
