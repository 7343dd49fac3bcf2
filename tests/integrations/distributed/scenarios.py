"""What each rank runs. Every scenario compares with one process running the same recipe."""

import copy
import io
import itertools
import math

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import float8_scalar as f8
from float8_scalar.integrations import thunder
from float8_scalar.integrations.distributed import (
    Float8ColwiseParallel,
    enable_float8_all_gather,
    enable_float8_reduce_scatter,
)
from float8_scalar.recipe import NAMED
from tests.support import assert_close, assert_same, relative_error, varied
from tests.together import FACTORS, check_combination, pairwise, whole

RECIPES = NAMED | {"fixed": f8.Recipe.fixed(input=0.1, weight=0.001, grad=0.01)}


def make(recipe, sizes=(48, 200, 64, 2)):
    torch.manual_seed(0)
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(sizes)]
    for layer in layers:  # rows of unlike size, so that no rank can guess another's scale
        layer.weight.data *= torch.linspace(0.3, 2, len(layer.weight))[:, None]
    return f8.convert(nn.Sequential(*layers), RECIPES[recipe])


def shard(model, float8=True, **options):
    if float8:
        enable_float8_all_gather(model)
    for module in (*model[:-1], model):
        fully_shard(module, **options)
    return model


def batch(step, rank, width=48, tokens=5):
    return torch.randn(
        tokens, width, generator=torch.Generator().manual_seed(100 * step + rank)
    ) * (1 + rank)


def check(actual, expected):
    """Sums in another order, and a recast weight's subnormals, can move a few roundings."""
    assert actual.shape == expected.shape
    assert not expected.numel() or relative_error(whole(actual).detach(), expected.detach()) < 2e-3


def reference_step(twin, batches):
    """One backward pass over all ranks' batches, each cast on its own as its rank casts it."""
    twin.zero_grad()
    outputs = [twin(x) for x in batches]
    (sum(y.float().square().sum() for y in outputs)).backward()
    return outputs


def data_parallel(model, twin, rank, ranks, steps=2, function=None, tokens=lambda rank: 5):
    dtype = next(twin.parameters()).dtype
    for step in range(steps):
        batches = [batch(step, r, tokens=tokens(r)).to(dtype) for r in range(ranks)]
        expected = reference_step(twin, batches)[rank]
        model.zero_grad()
        y = (model if function is None else function)(batches[rank])
        y.float().square().sum().backward()
        check(y, expected)
        for p, q in zip(model.parameters(), twin.parameters(), strict=True):
            if dtype == torch.float32:
                check(p.grad * ranks, q.grad)
            p.data.mul_(2), q.data.mul_(2)  # a change that no version counter sees
        for ours, theirs in zip(model.buffers(), twin.buffers(), strict=True):
            ours = whole(ours)
            histories = [torch.empty_like(ours) for _ in range(dist.get_world_size())]
            dist.all_gather(histories, ours)
            assert_same(histories[0], histories[-1])
            # The twin uses each layer once per rank, which it over-estimates by a known factor.
            assert_close(theirs, ours, rtol=ranks ** (1 / 8) - 0.99, atol=0)
            theirs.copy_(ours)


def fsdp_with_every_recipe(rank, ranks, folder):
    for recipe in RECIPES:
        for float8 in (True, False):
            model, seen = shard(make(recipe), float8), []
            model[0].register_forward_pre_hook(lambda m, _, seen=seen: seen.append(type(m.weight)))
            data_parallel(model, make(recipe), rank, ranks)
            assert seen == [f8.Float8Tensor if float8 else nn.Parameter] * 2


def fsdp_options(rank, ranks, folder):
    for recipe in ("tensorwise", "rowwise", "delayed"):
        data_parallel(shard(make(recipe)), make(recipe), rank, ranks, tokens=lambda r: 3 * r)
        data_parallel(shard(make(recipe), reshard_after_forward=False), make(recipe), rank, ranks)
        model = shard(make(recipe))
        model.forward = lambda x, m=model: m[2](checkpoint(m[1], m[0](x), use_reentrant=False))
        data_parallel(model, make(recipe), rank, ranks)
    for recipe in ("tensorwise", "blockwise"):
        model = shard(make(recipe), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        data_parallel(model, make(recipe).bfloat16(), rank, ranks)


def fsdp_from_meta_and_state_dicts(rank, ranks, folder):
    twin, source = make("rowwise"), shard(make("rowwise"))
    state = source.state_dict()
    assert all(type(value.to_local()) is torch.Tensor for value in state.values())
    saved = safetensors.torch.save({name: whole(value) for name, value in state.items()})
    torch.testing.assert_close(safetensors.torch.load(saved), twin.state_dict(), rtol=0, atol=0)
    for assign in (False, True):
        with torch.device("meta"):
            model = make("rowwise")
        shard(model)
        if not assign:
            model.to_empty(device="cpu")
        model.load_state_dict(copy.deepcopy(state), assign=assign)
        seen = []
        model[1].register_forward_pre_hook(lambda m, _, seen=seen: seen.append(type(m.weight)))
        with torch.no_grad():
            check(model(batch(0, 0)), twin(batch(0, 0)))
        assert seen == [f8.Float8Tensor]


def evaluation_in_inference_mode(rank, ranks, folder):
    for recipe in ("tensorwise", "rowwise"):
        model, twin = shard(make(recipe)), make(recipe)
        for _ in range(2):
            data_parallel(model, twin, rank, ranks, steps=1)
            with torch.inference_mode():
                check(model(batch(0, rank)), twin(batch(0, rank)))
            model.reshard()  # FSDP leaves the root gathered until a backward pass


def quantized_tensor_parallel(rank, ranks, folder):
    mesh, x = init_device_mesh("cpu", (ranks,)), batch(0, 0) * torch.logspace(-3, 0, 5)[:, None]
    for activations in (False, True):
        model, twin = (f8.quantize_(make("rowwise"), activations=activations) for _ in range(2))
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        check(parallelize_module(model, mesh, plan, src_data_rank=None)(x), twin(x))
    for recipe in ("tensorwise", "delayed"):  # the last layer gets a pending collective too
        with torch.no_grad():
            check(parallelize_module(make(recipe), mesh, plan)(x), make(recipe)(x))


def collectives_of_lists(rank, ranks, folder):
    """Only the lists are float8, where the dispatcher does not look."""
    parts = [f8.quantize(batch(0, each)) for each in range(ranks)]
    out = torch.zeros(parts[0].shape, dtype=parts[0].dtype)
    dist.scatter(out, parts if rank == 0 else None)
    check(out, parts[rank].dequantize())
    dist.reduce_scatter(out, parts)
    check(out, ranks * parts[rank].dequantize())
    dist.all_gather(parts, torch.full_like(out, rank + 1))
    for each, part in enumerate(parts):
        check(part.dequantize(), torch.full_like(out, each + 1))


def tied_weights(rank, ranks, folder):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Embedding(10, 16), nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 10)
        )
        model[3].weight, model[2].weight = model[0].weight, model[1].weight
        return f8.convert(model)

    model, twin = build(), build()
    with pytest.warns(UserWarning, match="high precision.*: 3"):
        enable_float8_all_gather(model)
    check(model(torch.arange(10)), twin(torch.arange(10)))
    fully_shard(model)
    assert model[3].weight is model[0].weight and model[2].weight is model[1].weight
    for m in (model, twin):
        m(torch.arange(10)).square().sum().backward()
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        check(p.grad, q.grad)


def ddp(rank, ranks, folder):
    for recipe in ("rowwise", "delayed"):
        data_parallel(
            nn.parallel.DistributedDataParallel(make(recipe)), make(recipe), rank, ranks, 3
        )
    frozen = nn.Linear(8, 8)
    frozen.weight = nn.Parameter(f8.quantize(varied(8, 8), scale=0.37), requires_grad=False)
    nn.parallel.DistributedDataParallel(frozen)
    assert_same(frozen.weight, f8.quantize(varied(8, 8), scale=0.37))


def parallelize(model, mesh, sequence):
    if not sequence:
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    plan = {
        "0": Float8ColwiseParallel(input_layouts=Shard(1)),
        "1": RowwiseParallel(output_layouts=Shard(1)),
    }
    return parallelize_module(model, mesh, plan)


def tensor_parallel(rank, ranks, folder, compile=lambda model: model, recipes=RECIPES):
    mesh, sizes = init_device_mesh("cpu", (ranks,)), (32, 128 * ranks, 16)
    for recipe in recipes:
        for sequence in (False, True):
            twin, model = make(recipe, sizes), parallelize(make(recipe, sizes), mesh, sequence)
            function = compile(model)

            def own(x, sequence=sequence):
                return x.chunk(ranks, 1)[rank] if sequence else x

            for step in range(2):
                x = varied(2, 3 * ranks, 32, seed=step).requires_grad_()
                local, grad = own(x).detach().requires_grad_(), varied(2, 3 * ranks, 16, seed=9)
                y, expected = function(local), twin(x)
                y.backward(own(grad)), expected.backward(grad)
                check(y, own(expected)), check(local.grad, own(x.grad))
                for p, q in zip(model.parameters(), twin.parameters(), strict=True):
                    check(p.grad, q.grad)


def fsdp_with_tensor_parallel(rank, ranks, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    for recipe in RECIPES:
        model = parallelize(make(recipe, (48, 256, 7)), mesh["tensor"], False)
        shard(model, mesh=mesh["data"])
        data_parallel(model, make(recipe, (48, 256, 7)), mesh["data"].get_local_rank(), 2)
        f8.optim.AdamW(model.parameters()).step()
    hybrid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    data_parallel(shard(make("blockwise"), mesh=hybrid), make("blockwise"), rank, ranks)


def dtensors_of_float8(rank, ranks, folder):
    mesh, x = init_device_mesh("cpu", (ranks,)), varied(4 * ranks, 6 * ranks)
    parts = [f8.quantize(part * 100.0**r) for r, part in enumerate(x.chunk(ranks))]
    held = DTensor.from_local(parts[rank], mesh, [Shard(0)])
    assert isinstance((held.t() * 2).to_local(), f8.Float8Tensor)
    assert_same(held.full_tensor(), torch.cat(parts))
    assert_same(held.redistribute(mesh, [Shard(1)]).full_tensor(), torch.cat(parts))
    for block in (None, (1, None), (None, 1), (2, 3)):
        for placement in (Shard(0), Shard(1), Replicate()):
            t = f8.quantize(distribute_tensor(x, mesh, [placement]), block=block)
            assert_same(t.full_tensor(), f8.quantize(x, block=block))
    uneven = f8.quantize(distribute_tensor(x[:1], mesh, [Shard(0)]))
    assert_same(uneven.full_tensor(), f8.quantize(x[:1]))
    pending = distribute_tensor(x, mesh, [Shard(0)]).redistribute(
        mesh, [Replicate()], async_op=True
    )
    assert_same(f8.quantize(pending.to_local()), f8.quantize(x))
    sent = parts[rank].clone()
    dist.broadcast(sent, 1)
    assert_close(sent, parts[1], rtol=1 / 16, atol=0)


def refusals(rank, ranks, folder):
    mesh, x = init_device_mesh("cpu", (ranks,)), torch.ones(2, 48)
    with pytest.raises(ValueError, match="before calling fully_shard"):
        enable_float8_all_gather(shard(make("rowwise"), float8=False))
    with pytest.raises(ValueError, match=r"call f8\.convert first"):
        enable_float8_all_gather(nn.Linear(4, 4))
    with pytest.raises(ValueError, match="unrounded weight in backward"):
        enable_float8_all_gather(f8.convert(nn.Linear(4, 4), f8.Recipe(grad_input=None)))
    cut, sizes = "splits this recipe's blocks of 128", (48, 48 * ranks, 4)
    with pytest.raises(ValueError, match=cut):
        parallelize(make("blockwise", sizes), mesh, False)
    model = parallelize(make("rowwise", sizes), mesh, False)
    with pytest.raises(ValueError, match=cut):
        model[1].recipe = "blockwise"
    with pytest.raises(ValueError, match=cut):
        f8.convert(model, "blockwise")
    check(model(x), make("rowwise", sizes)(x))
    with pytest.raises(ValueError, match="src_data_rank=None"):
        parallelize(f8.quantize_(make("rowwise", sizes)), mesh, False)
    with pytest.raises(ValueError, match="needs dimension 0"):
        shard(make("rowwise", (48, 48, 4)), shard_placement_fn=lambda p: Shard(p.ndim - 1))
    with pytest.raises(ValueError, match="splits blocks of 5"):
        f8.quantize(distribute_tensor(x, mesh, [Shard(1)]), block=(1, 5))
    if ranks == 4:
        with pytest.raises(ValueError, match="integer reshard_after_forward"):
            shard(make("rowwise"), reshard_after_forward=2)


def train(model, optimizer, steps, function=None, update=None):
    """Every rank gets the same batch, so the run does not depend on their number."""
    for step in steps:
        optimizer.param_groups[0]["lr"] = 1e-3 * math.cos(step / 10)
        (model if function is None else function)(batch(step, 0)).square().mean().backward()
        (update or optimizer.step)()
        optimizer.zero_grad()


def trainee(sharded):
    model = shard(make("delayed")) if sharded else make("delayed")
    return model, f8.optim.AdamW(model.parameters())


def snapshot(model, optimizer):
    moments = [whole(x) + 0 for state in optimizer.state.values() for x in state.values()]
    return [whole(x).clone() for x in model.state_dict().values()], moments


def save(rank, ranks, folder):
    model, optimizer = trainee(True)
    twin, twin_optimizer = trainee(False)
    train(model, optimizer, range(3)), train(twin, twin_optimizer, range(3))
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        check(p, q)
    assert all(
        isinstance(s["exp_avg"].to_local(), f8.Float8Tensor) for s in optimizer.state.values()
    )
    dcp.save(
        dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder / "dcp"
    )
    saved = snapshot(model, optimizer)
    train(model, optimizer, range(3, 5))
    later, file = snapshot(model, optimizer), io.BytesIO()
    torch.save((saved, later), file)
    if rank == 0:
        (folder / "expected.pt").write_bytes(file.getvalue())
    dist.barrier()


def resume(rank, ranks, folder):
    model, optimizer = trainee(ranks > 1)
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder / "dcp")
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    saved, later = torch.load(folder / "expected.pt")
    weights, moments = snapshot(model, optimizer)
    torch.testing.assert_close(weights, saved[0], rtol=0, atol=0)
    for actual, expected in zip(moments, saved[1], strict=True):
        # New shards cut a vector's blocks elsewhere, which rounds its moments once more.
        assert relative_error(actual, expected) < (1 / 16 if ranks != 2 else 1e-30)
    train(model, optimizer, range(3, 5))
    if ranks == 2:
        torch.testing.assert_close(snapshot(model, optimizer), later, rtol=0, atol=0)
    for p, name in zip(model.state_dict().items(), later[0], strict=True):
        if "weight" in p[0]:
            check(p[1], name)


def compiled(rank, ranks, folder):
    def compile(function, counter):
        return f8.compile(function, backend=counter)

    for kind in (f8.optim.AdamW, torch.optim.AdamW):
        torch.compiler.reset()
        model, twin = make("delayed"), shard(make("delayed"))
        counter = CompileCounterWithBackend("aot_eager")
        enable_float8_all_gather(model)
        for layer in model:
            layer.forward = compile(layer.forward, counter)
        shard(model, float8=False)
        optimizer = kind(model.parameters())
        update = compile(optimizer.step, counter)
        train(model, optimizer, range(2), update=update)
        graphs = counter.frame_count
        train(model, optimizer, range(2, 5), update=update)
        train(twin, kind(twin.parameters()), range(5))
        assert counter.frame_count == graphs > 1
        for p, q in zip(model.parameters(), twin.parameters(), strict=True):
            check(p, whole(q))
    torch.compiler.reset()
    model = shard(make("mxfp8"))
    data_parallel(model, make("mxfp8"), rank, ranks, function=compile(model, "aot_eager"))
    model = nn.parallel.DistributedDataParallel(make("delayed"))
    data_parallel(model, make("delayed"), rank, ranks, function=compile(model, "aot_eager"))
    torch.compiler.reset()
    tensor_parallel(
        rank, ranks, folder, lambda m: compile(m, "aot_eager"), ["tensorwise", "rowwise"]
    )


def fsdp_with_each_feature(rank, ranks, folder):
    cases = pairwise(FACTORS | {"sharding": ["plain", "float8"]}, involving="sharding")
    for index, case in enumerate(cases):
        check_combination(case | {"blocks": 2}, folder / f"case-{index}")


def thunder_inside_wrappers(rank, ranks, folder):
    """Each rank has its own batch here, so histories and gradients must be merged."""
    jitted = thunder.jit(make("delayed"))
    data_parallel(nn.parallel.DistributedDataParallel(jitted), make("delayed"), rank, ranks)
    jitted = fully_shard(thunder.jit(enable_float8_all_gather(make("delayed"))))
    data_parallel(jitted, make("delayed"), rank, ranks)
    assert jitted.report().claimed == dict.fromkeys("012", "delayed")

    model = enable_float8_all_gather(make("blockwise"))
    model[1], model[2].forward = thunder.jit(model[1]), thunder.jit(model[2].forward)
    fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    data_parallel(model, make("blockwise").bfloat16(), rank, ranks)

    jitted = fully_shard(thunder.jit(make("rowwise", (48, 8))), reshard_after_forward=True)
    twin = make("rowwise", (48, 8))
    for model in (jitted, twin):  # a write to a view would drop the gather before backward
        model(batch(0, 0)[None].requires_grad_()).add_(1).square().sum().backward()
    check(next(jitted.parameters()).grad, twin[0].weight.grad)

    model = make("rowwise")
    early = thunder.jit(model)
    for refused in (
        lambda: thunder.jit(nn.parallel.DistributedDataParallel(make("rowwise"))),
        lambda: thunder.jit(shard(model)),
        lambda: early(batch(0, 0)),
    ):
        with pytest.raises(ValueError, match="compile first and wrap the result"):
            refused()


def fsdp_with_fused_modules(rank, ranks, folder):
    def made(recipe, compact=True):
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.RMSNorm(48), f8.nn.GatedMLP(48, 128)) for _ in range(2)]
        blocks[0][1].up_proj.weight.data *= 3  # so that its own scale would not be gate's
        return f8.fuse(f8.convert(nn.Sequential(*blocks), RECIPES[recipe]), compact=compact)

    for recipe, float8 in [("tensorwise", False), *((recipe, True) for recipe in RECIPES)]:
        model = shard(made(recipe), float8)
        data_parallel(model, made(recipe), rank, ranks, steps=1)
        assert "gated MLP  yes" in f8.describe(model)
    model = enable_float8_all_gather(made("rowwise", False))
    for layer in model[0][1].children():  # FSDP's hooks on their outputs leave this MLP unfused
        fully_shard(layer)
    data_parallel(shard(model, False), made("rowwise", False), rank, ranks, steps=1)


def fsdp_with_offloading(rank, ranks, folder):
    for recipe in ("tensorwise", "rowwise", "blockwise"):
        model = shard(make(recipe), offload_policy=CPUOffloadPolicy(pin_memory=False))
        data_parallel(model, make(recipe), rank, ranks, steps=1)


def fsdp_with_experts(rank, ranks, folder):
    from tests.nn.test_experts import mixture

    for recipe in ("rowwise", "blockwise"):
        model, twin = (f8.convert(mixture("GptOss"), recipe) for _ in range(2))
        enable_float8_all_gather(model, lambda _, name: name != "lm_head")
        for module in (*model.model.layers, model):
            fully_shard(module)
        batches = [torch.arange(3, 19)[None] * (1 + r) % 64 for r in range(ranks)]
        model(batches[rank], labels=batches[rank]).loss.backward()
        sum(twin(ids, labels=ids).loss for ids in batches).backward()
        ours, theirs = (each.model.layers[0].mlp.experts for each in (model, twin))
        for p, q in zip(ours.parameters(), theirs.parameters(), strict=True):
            check(p.grad * ranks, q.grad)
        model.model.layers[0].unshard()
        assert type(ours.down_proj) is f8.Float8Tensor


def stored(recipe, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(48, 256), nn.Linear(256, 65), nn.Linear(65, 2))
    return f8.convert(model, recipe, weights="float8")


def fsdp_with_float8_weights(rank, ranks, folder):
    """Each rank has the same batch, and so the gradient that one process has."""
    for recipe, early in itertools.product(("tensorwise", "rowwise", "blockwise", "mxfp8"), (0, 1)):
        model, twin, seen = shard(stored(recipe), float8=early), stored(recipe), []
        model[0].register_forward_pre_hook(lambda m, _, seen=seen: seen.append(m.weight.block))
        optimizers = [
            f8.optim.AdamW(m.parameters(), 3e-4, in_backward=early) for m in (model, twin)
        ]
        for step, (each, optimizer) in itertools.product(
            range(3), zip((model, twin), optimizers, strict=True)
        ):
            each(batch(step, 0)).square().sum().backward()
            assert nn.utils.clip_grad_norm_(each.parameters(), math.inf) > 0
            optimizer.step(), optimizer.zero_grad()
        assert seen == [twin[0].weight.block] * 3
        for ours, theirs, start in zip(model, twin, stored(recipe), strict=True):
            assert type(ours.weight.to_local()) is f8.Float8Tensor
            # The noise of rounding follows the place in a shard, which moves a few codes.
            apart, moved = ((x != theirs.weight).sum() for x in (whole(ours.weight), start.weight))
            assert apart <= 2 + moved / 8 and (moved > 1000 or theirs is twin[2])
    model(batch(0, 0)).sum().backward()
    with pytest.raises(RuntimeError, match="in_backward"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def float8_weights_resume_and_stay_alike(rank, ranks, folder):
    def run(model, optimizer, steps):
        for step in steps:
            model(batch(step, rank)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
        return [whole(p.detach()) + 0 for p in model.parameters()]

    for recipe in ("rowwise", "blockwise"):
        with torch.device("meta"):
            other = stored(recipe)
        model, other = shard(stored(recipe), False), shard(other, False).to_empty(device="cpu")
        for layer in other:
            layer.reset_parameters()
        first, second = (f8.optim.AdamW(m.parameters(), in_backward=True) for m in (model, other))
        run(model, first, range(2))
        dcp.save(
            dict(zip("mo", get_state_dict(model, first), strict=True)),
            checkpoint_id=folder / f"{recipe}{ranks}",
        )
        state = dict(zip("mo", get_state_dict(other, second), strict=True))
        dcp.load(state, checkpoint_id=folder / f"{recipe}{ranks}")
        set_state_dict(other, second, model_state_dict=state["m"], optim_state_dict=state["o"])
        torch.testing.assert_close(
            run(other, second, (2, 3)), run(model, first, (2, 3)), rtol=0, atol=0
        )
        assert type(other[1].weight.to_local()) is f8.Float8Tensor
    precise = f8.revert(stored("rowwise", seed=5)).state_dict()
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(
        model := shard(stored("rowwise"), False),
        dict(precise) if rank == 0 else {},
        options=options,
    )
    (twin := stored("rowwise")).load_state_dict(precise)
    residuals = []
    for each in (model, twin):
        run(each, optimizer := f8.optim.AdamW(each.parameters(), lr=0), range(1))
        residuals.append(whole(optimizer.state[each[1].weight]["residual"]))
    assert (residuals[0] != residuals[1]).float().mean() < 0.02
    ddp = nn.parallel.DistributedDataParallel(stored("rowwise", seed=rank))
    for mine in run(ddp, f8.optim.AdamW(ddp.parameters()), range(2)):
        dist.broadcast(first := mine.clone(), 0)
        assert torch.equal(first, mine)
    optimizer = f8.optim.AdamW(ddp.parameters(), in_backward=True)
    with pytest.raises(RuntimeError, match="FSDP2 for DDP"):
        run(ddp, optimizer, range(1))


def fsdp_with_float8_experts(rank, ranks, folder):
    from tests.nn.test_experts import mixture

    model, twin = (f8.convert(mixture("GptOss"), "blockwise", weights="float8") for _ in range(2))
    for module in (*model.model.layers, f8.fuse(model, loss=True)):
        fully_shard(module)
    ids = torch.arange(3, 19)[None]
    for each in (model, twin):
        each(ids, labels=ids).loss.backward()
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        assert type(p.to_local().data) is type(q.data)
        check(p.grad, q.grad)


def float8_reduce_scatter(rank, ranks, folder):
    with pytest.raises(ValueError, match="after calling fully_shard"):
        enable_float8_reduce_scatter(make("rowwise"))
    for policy in (MixedPrecisionPolicy(), MixedPrecisionPolicy(torch.bfloat16)):
        model, twin = (shard(make("rowwise"), mp_policy=policy) for _ in range(2))
        for each in (enable_float8_reduce_scatter(model), twin):
            each(batch(0, rank)).float().square().sum().backward()
        ours, theirs = (
            torch.cat([whole(p.grad).flatten() for p in each.parameters()])
            for each in (model, twin)
        )
        assert (0.005 if ranks > 1 else -1) < relative_error(ours, theirs) < 0.03
    model.zero_grad()
    (model(batch(0, rank)).sum() * (math.inf if rank == 0 else 1)).backward()
    assert not model[0].weight.grad.to_local().isfinite().any()  # each rank's loss scaler sees it
