"""Canaries: each private torch name still does what the tensor relies on."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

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
    assert compat.view_base(x[1:]) is x and compat.view_base(compat.unsafe_view(x, (2, 2))) is None


def test_schemas():
    assert compat.is_composite(aten.linear.default) and not compat.is_composite(aten.mm.default)
    assert compat.arguments(aten.add_.Tensor)[0].alias_info.is_write


def test_fake_tensors():
    with compat.new_fake_mode():
        assert compat.is_traced(torch.ones(1))
        with compat.outside_fake_mode():
            assert not compat.is_traced(torch.ones(1))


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
        assert not compat.reshards_to_a_subgroup(fully_shard(torch.nn.Linear(3, 3), mesh=mesh))
    finally:
        dist.destroy_process_group()
