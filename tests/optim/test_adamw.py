import copy
import io
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import float8_scalar as f8
from float8_scalar.kernels.cpu import extension
from float8_scalar.kernels.generic import adamw_reference
from tests.support import assert_close, assert_same, relative_error, value, varied

SHAPES = [(), (5,), (0, 4), (700,), (6, 300), (8, 20, 3, 3)]


def parameters(shapes=SHAPES, dtype=torch.float32):
    return [torch.nn.Parameter(varied(*shape, dtype=dtype)) for shape in shapes]


def run(optimizer, steps, start=0, step=None, scheduler=None):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for i in range(start, start + steps):
        for p in params:
            noise = torch.randn(p.shape, generator=torch.Generator().manual_seed(i))
            p.grad = (varied(*p.shape, seed=-1) + noise).to(p.dtype)
        (step or optimizer.step)()
        if scheduler:
            scheduler.step()
    return torch.cat([p.detach().flatten() for p in params])


@pytest.mark.parametrize(
    "options", [{}, {"foreach": True}, {"maximize": True, "weight_decay": 0.3, "eps": 0.1}]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_first_step_is_torchs(options, dtype):
    ours, theirs = (
        run(kind(parameters(dtype=dtype), lr=0.1, **options), 1)
        for kind in (f8.optim.AdamW, torch.optim.AdamW)
    )
    assert_close(ours, theirs)


def test_many_steps_follow_torch_with_groups_and_a_scheduler():
    def moved(kind):
        params = parameters()
        start = torch.cat([p.detach().flatten() for p in params])
        optimizer = kind(
            [{"params": params[:4], "lr": 3e-3}, {"params": params[4:], "betas": (0.8, 0.95)}]
        )
        return (
            run(optimizer, 100, scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98))
            - start
        )

    assert relative_error(moved(f8.optim.AdamW), moved(torch.optim.AdamW)) < 0.1


@pytest.mark.parametrize(
    "shape", [(64, 576), (4096,), (32, 32, 3, 3), (512, 8), (100, 130), (9, 257)]
)
def test_the_state_is_at_most_27_percent(shape):
    optimizer = f8.optim.AdamW(parameters([shape]))
    run(optimizer, 1)
    ((param, state),) = optimizer.state.items()
    parts = [
        x for name in ("exp_avg", "exp_avg_rms") for x in (state[name].qdata, state[name].scale)
    ]
    assert sum(x.untyped_storage().nbytes() for x in parts) <= 0.27 * 8 * param.numel()


def test_small_second_moments_do_not_blow_up_the_step():
    param = torch.nn.Parameter(torch.zeros(128))
    optimizer = f8.optim.AdamW([param], lr=1.0, eps=1e-30, weight_decay=0)
    sizes = torch.logspace(-12, 3, 128)
    for i in range(60):
        param.grad = sizes * torch.randn(128) * (i < 30 or i > 50)
        before = param.detach().clone()
        optimizer.step()
        assert (optimizer.state[param]["exp_avg_rms"].abs() > 0).all()
        assert (param - before).abs().max() < 4


def test_slow_decay_does_not_stall():
    """One element holds the block's scale still while the others decay by 0.05% a step."""
    param = torch.nn.Parameter(torch.zeros(128))
    optimizer = f8.optim.AdamW([param], betas=(0.99, 0.999))
    param.grad = torch.linspace(1, 10, 128)
    optimizer.step()
    state = optimizer.state[param]
    start = state["exp_avg_rms"].dequantize()
    param.grad = torch.zeros(128)
    param.grad[-1] = start[-1]
    for _ in range(1000):
        optimizer.step()
    ratio = (state["exp_avg_rms"] / start)[:-1] / 0.999**500
    # A stalled moment would be at 1.65; one float8 step is 6 to 12%.
    assert abs(ratio.mean() - 1) < 0.06 and (ratio - 1).abs().max() < 0.25
    assert state["exp_avg"][:-1].abs().max() < 1e-4


def test_a_large_parameter_is_updated_in_pieces_with_the_same_result(monkeypatch):
    shapes = [(40, 300), (300, 8)]
    with f8.use_kernels("reference"):
        whole = run(f8.optim.AdamW(parameters(shapes, torch.bfloat16)), 3)
        monkeypatch.setattr(adamw_reference, "PIECE", 1000)
        assert_same(run(f8.optim.AdamW(parameters(shapes, torch.bfloat16)), 3), whole)


def everything(optimizer):
    states = [(p.detach(), s["exp_avg"], s["exp_avg_rms"]) for p, s in optimizer.state.items()]
    return [x for state in states for x in state]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_cpu_kernel_follows_the_reference_on_every_instruction_set(dtype):
    shapes = [*SHAPES, (70, 200), (300, 8), (130, 1000)]

    def stepped(*kernels):
        params = parameters(shapes, dtype)
        params.append(torch.nn.Parameter(varied(40, 130, dtype=dtype).t()))
        optimizer = f8.optim.AdamW(params, lr=0.01)
        with f8.use_kernels("reference"):
            run(optimizer, 2)
            params[6].grad[::3, 7], params[7].grad[5] = 6e4, 3e4
            params[6].grad[::2] *= 1e-4
            params[8].data *= 1e-5
            optimizer.step()
        params[3].grad[[5, 200]] = torch.tensor([torch.inf, torch.nan], dtype=dtype)
        params[4].grad *= 1e-30
        with f8.use_kernels(*kernels) as ran:
            optimizer.step()
        assert ran["AdamW"] == set(kernels)
        return everything(optimizer)

    try:
        results = []
        for level in range(3):
            extension.native.limit_instructions(level)
            results.append(stepped("cpu_adamw"))
    finally:
        extension.native.limit_instructions(9)
    for *ours, wanted in zip(*results, stepped("reference"), strict=True):
        assert_same(ours[0], ours[1]), assert_same(ours[0], ours[2])
        # torch's square root may be an ulp off, which can flip a rounding.
        close = torch.isclose(value(ours[0]), value(wanted), rtol=1e-6, atol=1e-8, equal_nan=True)
        assert (~close).sum() <= wanted.numel() // 5000


@pytest.mark.parametrize("kernel", ["cpu_adamw", "reference"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_small_steps_add_up_in_16_bit_parameters(kernel, dtype):
    moving, still = (torch.nn.Parameter(torch.ones(64, 128, dtype=dtype)) for _ in range(2))
    optimizer = f8.optim.AdamW([moving, still], lr=1e-4, weight_decay=0)
    moving.grad, still.grad = torch.ones_like(moving), torch.zeros_like(still)
    optimizer.param_groups[0]["eps"] = 1e-6
    with f8.use_kernels(kernel):
        for _ in range(100):
            optimizer.step()
    assert abs(1 - moving.float().mean() - 0.01) < 3e-4 and (still == 1).all()
    assert moving.float().std() < 0.007  # that of independent roundings


@pytest.mark.parametrize("kernel", ["cpu_adamw", "reference"])
@pytest.mark.parametrize("start", [0.0, 1e-6, -6.2e-5, 6.2e-5])
def test_small_steps_add_up_in_subnormal_float16_parameters(kernel, start):
    param = torch.nn.Parameter(torch.full((4096,), start, dtype=torch.float16))
    before, param.grad = param.detach().double(), torch.ones_like(param)
    optimizer = f8.optim.AdamW([param], lr=1e-8, weight_decay=0)
    with f8.use_kernels(kernel):
        for _ in range(200):
            optimizer.step()
    assert (param - before).mean().item() == pytest.approx(-200e-8, rel=0.02)


def test_autograd_notices_a_step():
    (param,) = parameters([(4,)])
    loss = (param * param).sum()
    run(f8.optim.AdamW([param]), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_continues_bit_for_bit(dtype):
    params = parameters(dtype=dtype)
    optimizer = f8.optim.AdamW(params, lr=0.1)
    run(optimizer, 3)
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    resumed = f8.optim.AdamW(copy.deepcopy(params))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same(run(resumed, 4, 3), run(optimizer, 4, 3))


def test_it_takes_over_from_torchs_adamw():
    params = parameters()
    theirs = torch.optim.AdamW(params, lr=0.01)
    start = run(theirs, 10)
    ours = f8.optim.AdamW(copy.deepcopy(params))
    ours.load_state_dict(theirs.state_dict())
    assert relative_error(run(ours, 3, 10) - start, run(theirs, 3, 10) - start) < 0.06


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_under_a_scheduler(backend):
    def trained(compile):
        optimizer = f8.optim.AdamW(parameters([(6, 300), (5,)]), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        return run(optimizer, 6, step=compile(optimizer.step), scheduler=scheduler)

    counter = CompileCounterWithBackend(backend)
    fast = trained(lambda step: f8.compile(step, backend=counter))
    assert_close(fast, trained(lambda step: step), rtol=0, atol=1e-4)
    assert 1 <= counter.frame_count <= 2


def test_refusals_name_the_cause_and_change_nothing():
    with pytest.raises(ValueError, match=r"betas is \(0.9, 1.0\)"):
        f8.optim.AdamW(parameters(), betas=(0.9, 1.0))
    with pytest.raises(ValueError, match="amsgrad"):
        f8.optim.AdamW(parameters(), amsgrad=True)
    params = [*parameters([(4,)]), torch.nn.Parameter(f8.quantize(varied(4), torch.float8_e5m2))]
    for p in params:
        p.grad = torch.ones(4)
    with pytest.raises(TypeError, match="must be e4m3"):
        f8.optim.AdamW(params).step()
    assert_same(params[0].detach(), varied(4))

    optimizer, other = f8.optim.AdamW(parameters([(4,)])), f8.optim.AdamW(parameters([(5,)]))
    run(optimizer, 2), run(other, 1)
    with pytest.raises(ValueError, match="same model"):
        optimizer.load_state_dict(other.state_dict())
    newer = optimizer.state_dict()
    newer["param_groups"][0]["state_version"] = 4
    with pytest.raises(ValueError, match="upgrade"):
        optimizer.load_state_dict(newer)
    assert next(iter(optimizer.state.values()))["step"] == 2


@pytest.mark.parametrize("version", [1, 2])
def test_a_saved_state_of_each_version_loads(version):
    path = Path(__file__).parents[1] / f"fixtures/adamw_v{version}.pt"
    saved = torch.load(path, weights_only=True)
    optimizer = f8.optim.AdamW([torch.nn.Parameter(saved["param"])])
    optimizer.load_state_dict(saved["state"])
    assert_close(run(optimizer, 1, 3), saved["next"])


@pytest.mark.parametrize(
    "change", [lambda x: x[:4], lambda x: x.repeat(2, 1), torch.Tensor.float, torch.Tensor.t]
)
def test_a_parameter_that_no_longer_fits_its_state_is_refused(change):
    (param,) = parameters([(6, 300)], torch.float64)
    optimizer = f8.optim.AdamW([param])
    run(optimizer, 1)
    param.grad, param.data = None, change(param.data)
    before = param.detach().clone()
    with pytest.raises(ValueError, match="make a new optimizer"):
        run(optimizer, 1)
    assert torch.equal(param, before)


def test_a_moment_in_other_blocks_is_rounded_anew_when_loaded():
    ours, twin = (f8.optim.AdamW(parameters([(6, 300)])) for _ in range(2))
    run(ours, 2), run(twin, 2)
    moment = f8.quantize(varied(6, 300, seed=3), block=(None, 1))
    for optimizer, given in ((ours, moment), (twin, moment.dequantize())):
        state = copy.deepcopy(optimizer.state_dict())
        state["state"][0]["exp_avg"] = given
        optimizer.load_state_dict(state)
    assert_same(run(ours, 1, 2), run(twin, 1, 2))


def test_betas_of_zero_step_by_the_sign_of_the_gradient():
    (param,) = parameters([(700,)])
    before, param.grad = param.detach().clone(), torch.randn(700).sign()
    f8.optim.AdamW([param], lr=0.5, betas=(0.0, 0.0), weight_decay=0.0).step()
    assert_close(param.detach(), before - 0.5 * param.grad)
