"""Whole models on the device under test: every recipe, fused, compiled, sharded and served."""

import copy

import pytest
import torch
from torch import nn

import float8_scalar as f8
from benchmarks import llama
from float8_scalar.recipe import NAMED
from tests.gpu.support import no_sync, tiny_llama
from tests.support import assert_close, assert_same, relative_error, value, varied

pytestmark = pytest.mark.gpu


def mlp(device):
    layers = nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)
    return nn.Sequential(*layers).to(device, torch.bfloat16)


def tokens(count, device):
    return torch.randn(count, 256).to(device, torch.bfloat16)


@pytest.mark.parametrize("recipe", NAMED)
def test_a_fused_block_matches_the_cpu_and_never_syncs(device, recipe):
    host = llama.variant(llama.Block(128, 256, 32), f"{recipe} compact")
    model, inputs = copy.deepcopy(host).to(device), (varied(2, 50, 128), llama.angles_for(50, 32))
    moved = [x.to(device) for x in inputs]
    host(*inputs).square().mean().backward(), model(*moved).square().mean().backward()
    for ours, theirs in zip(model.parameters(), host.parameters(), strict=True):
        assert relative_error(ours.grad.cpu(), theirs.grad) < 0.05  # other roundings give 0.1
    optimizer = f8.optim.AdamW(model.parameters())
    optimizer.step()
    with no_sync(device):
        model(*moved).square().mean().backward(), optimizer.step()


@pytest.mark.parametrize("recipe", ["speculative", "blockwise", "delayed"])
def test_a_compiled_fused_model_takes_any_token_count(device, backend, recipe):
    model = f8.nn.GatedMLP(256, 256, device=device, recipe=recipe)
    twin = copy.deepcopy(model)
    compiled = f8.compile(model, backend=backend, fullgraph=True)
    for count in (200, 257, 7, 130):
        x = tokens(count, device).float()
        model.zero_grad(), twin.zero_grad()
        compiled(x).square().sum().backward(), twin(x).square().sum().backward()
        assert relative_error(model.gate_proj.weight.grad, twin.gate_proj.weight.grad) < 0.03


def test_a_guess_changes_no_result(device):
    layer = f8.nn.Linear(256, 256, False, device, torch.bfloat16, "speculative")
    for size in (1, 1, 1000, 1e-3, 1e-3):
        x = tokens(300, device) * size
        assert_same(layer(x), f8.linear(x, layer.weight, recipe="speculative"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_adamw_matches_the_cpu(device, dtype):
    shapes = [(64, 256 + 16 * i) for i in range(10)] + [(300,), (8, 20, 3, 3), ()]

    def moved(where):
        params = [nn.Parameter(torch.zeros(shape, dtype=dtype, device=where)) for shape in shapes]
        optimizer = f8.optim.AdamW(params, lr=1e-3)
        for step in range(5):
            for param in params:
                param.grad = varied(*param.shape, dtype=dtype, seed=step).to(where)
            optimizer.step()
        return torch.cat([param.detach().flatten().cpu() for param in params])

    assert relative_error(moved(device), moved("cpu")) < 0.005


@pytest.mark.parametrize("recipe", ["speculative", "rowwise"])
def test_float16_autocast_with_a_loss_scaler_and_checkpointing(device, recipe):
    model, ids = f8.fuse(f8.convert(tiny_llama(device), recipe)), torch.randint(256, (2, 50))
    model.gradient_checkpointing_enable()
    optimizer, losses = f8.optim.AdamW(model.parameters(), 3e-3), []
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10)
    for _ in range(6):
        with torch.autocast(device.type, torch.float16):
            loss = model(ids.to(device), labels=ids.to(device)).loss
        scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
        optimizer.zero_grad(), losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activations": True},
        {"block": None, "activations": True},
        {"block": (128, 128), "activations": True},
        {"block": (1, 32)},
    ],
    ids=str,
)
@torch.no_grad()
def test_a_quantised_model_generates_saves_and_moves(device, options, tmp_path):
    base, ids = tiny_llama(device).bfloat16().eval(), torch.randint(256, (2, 40)).to(device)
    model = f8.quantize_(copy.deepcopy(base), **options)
    logits = model(ids).logits
    assert relative_error(logits, base(ids).logits) < 0.15
    cache = "static" if len(options) < 2 else None
    out = model.generate(
        ids, min_new_tokens=4, max_new_tokens=4, cache_implementation=cache, pad_token_id=0
    )
    assert out.shape == (2, 44)
    f8.save(model, tmp_path / "model.safetensors")
    f8.load(tmp_path / "model.safetensors", into=base)
    assert_same(base(ids).logits, logits)
    assert_same(model.cpu().to(device)(ids).logits, logits)


@pytest.fixture
def one_rank(device, tmp_path):
    name = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(name, (tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield torch.distributed.init_device_mesh(device.type, (1,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("recipe", "how"),
    [*((name, "plain") for name in NAMED), ("rowwise", "compiled"), ("tensorwise", "offloaded")],
)
def test_fsdp(device, backend, one_rank, recipe, how, tmp_path):
    from torch.distributed import checkpoint, fsdp

    from float8_scalar.integrations.distributed import enable_float8_all_gather

    twin, x = f8.convert(mlp(device), recipe), tokens(128, device)
    model = enable_float8_all_gather(copy.deepcopy(twin).float())
    options = {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    if how == "offloaded":
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=device.type == "cuda")
    if how == "compiled":
        model.compile(backend=backend)
    fsdp.fully_shard(model, mesh=one_rank, **options)
    optimizer = f8.optim.AdamW(model.parameters())
    model(x).square().sum().backward(), twin(x).square().sum().backward()
    assert relative_error(model[0].weight.grad.to_local().to(device), twin[0].weight.grad) < 0.03
    optimizer.step(), optimizer.zero_grad(), model(x).square().sum().backward()
    if how != "offloaded":
        checkpoint.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "saved")


def test_ddp(device, backend, one_rank):
    twin = f8.convert(mlp(device), "delayed")
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(twin))
    compiled, x = f8.compile(model, backend=backend), tokens(128, device)
    for _ in range(3):
        compiled(x).square().sum().backward(), twin(x).square().sum().backward()
    assert relative_error(model.module[0].weight.grad, twin[0].weight.grad) < 0.05


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
def test_thunder(device, recipe):
    from float8_scalar.integrations import thunder

    try:
        thunder.import_thunder()
    except ImportError:
        pytest.skip("needs lightning-thunder")
    model, x = mlp(device).float(), tokens(128, device).float()
    twin = f8.convert(copy.deepcopy(model), recipe)
    thunder.jit(model, recipe)(x).square().sum().backward(), twin(x).square().sum().backward()
    assert relative_error(model[0].weight.grad, twin[0].weight.grad) < 0.03
    a, b = (f8.quantize(each, block=(1, 32)) for each in x.chunk(2))
    assert (
        relative_error(thunder.jit(lambda a, b: (a * 0.5) @ b.t())(a, b), (a * 0.5) @ b.t()) < 1e-3
    )


def test_floats_from_tensors_on_either_side(device, backend):
    def function(x, y, t):
        return x + y.sum(), x * y[0].item(), value((t * y.sum()).t())

    x, t = torch.rand(20, device=device), f8.quantize(varied(32, 64).to(device), block=(1, None))
    for dtype in (torch.float16, torch.float64):
        y = torch.rand(4, dtype=dtype)
        actual = f8.compile(function, backend=backend, fullgraph=True)(x, y, t)
        for pair in zip(actual, function(x, y, t), strict=True):
            assert_close(*pair, rtol=1e-2, atol=1e-2)
