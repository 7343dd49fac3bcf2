"""What programs do to an optimizer's state and parameters, against `torch.optim.AdamW`."""

import copy
import math

import pytest
import torch
from torch import nn

import float8_scalar as f8
from tests.support import assert_same, relative_error, value

KERNELS = pytest.mark.parametrize("kernel", ["cpu_adamw", "reference"])


def against_torch(train):
    results = []
    for kind in (f8.optim.AdamW, torch.optim.AdamW):
        torch.manual_seed(0)
        results.append(train(kind))
    return relative_error(*results)


def steps(optimizer, count, gradient, step=None):
    for _ in range(count):
        for p in optimizer.param_groups[0]["params"]:
            p.grad = gradient(p).to(p.dtype)
        (step or optimizer.step)()


def noisy(p):
    return 1 + torch.randn(p.shape)


SHARING = {
    "transposes": lambda w: [w, w.t()],
    "the same": lambda w: [w, w.view(-1), w],
    "overlapping rows": lambda w: [w[100:], w[:1], w[:150], w[120:130]],
    "interleaved": lambda w: [w[:, ::2], w[:, 1::2], w[:, :3]],
}


@KERNELS
@pytest.mark.parametrize("views", SHARING.values(), ids=SHARING)
def test_parameters_that_share_memory_get_every_update(views, kernel):
    def train(kind):
        weight = torch.ones(256, 128)
        with f8.use_kernels(kernel):
            steps(kind(map(nn.Parameter, views(weight)), lr=0.1), 3, torch.ones_like)
        return weight - 1

    assert against_torch(train) < 1e-4


def test_a_compiled_step_on_shared_memory_is_refused():
    weight = torch.ones(16, 16)
    optimizer = f8.optim.AdamW([nn.Parameter(weight), nn.Parameter(weight.t())])
    with pytest.raises(RuntimeError, match="aliased inputs"):
        steps(optimizer, 1, torch.ones_like, f8.compile(optimizer.step, backend="aot_eager"))
    assert (weight == 1).all()


def moved_after(kind, edit, reshape=lambda t: t, spike=1.0, compiled=False):
    """How far five steps move a parameter, after twenty steps and an edit of both moments."""
    p, sizes = nn.Parameter(torch.zeros(8, 256)), torch.logspace(-1, 1, 2048).view(8, 256)
    optimizer = kind([p], lr=0.01, weight_decay=0)
    compiled = compiled and kind is f8.optim.AdamW
    step = f8.compile(optimizer.step, backend="aot_eager") if compiled else None
    first = torch.ones(8, 256).index_fill(1, torch.tensor([0, 200]), spike)
    steps(optimizer, 1, lambda p: sizes * first * noisy(p), step)
    steps(optimizer, 19, lambda p: sizes * noisy(p), step)
    p.data, sizes, p.grad = torch.zeros(reshape(p.data).shape), reshape(sizes), None
    state = optimizer.state[p]
    state.update({key: edit(moment) for key, moment in state.items() if key != "step"})
    steps(optimizer, 5, lambda p: sizes * noisy(p), step)
    return p.detach()


NOISE = 0.07  # with no edit, rounded moments put those five steps 5.5% off
MOVES = {
    "pruned rows": lambda t: t[torch.arange(8) % 4 > 0],
    "pruned columns": lambda t: t[:, torch.arange(256) % 4 > 0],
    "a slice of rows": lambda t: t[2:6],
    "a slice of columns": lambda t: t[:, 50:250],
    "reordered rows": lambda t: t.flip(0),
    "reordered columns": lambda t: t[:, torch.arange(256) * 7 % 256],
    "transposed": lambda t: t.t(),
    "flattened": lambda t: t.flatten(),
    "grown": lambda t: torch.cat([t, t[:2]]),
}
MASK = torch.arange(256) % 3 == 0
EDITS = {
    "masked": lambda t: t * MASK,
    "masked in place": lambda t: t.mul_(MASK),
    "filled in place": lambda t: t.masked_fill_(MASK, 0),
    "zeroed in place": lambda t: t.zero_(),
    "offloaded": lambda t: t.to("cpu", copy=True),
    "zeros": torch.zeros_like,
    "plain": lambda t: torch.tensor(t.tolist()),
    "bfloat16": lambda t: value(t).bfloat16().float(),
    "offloaded through a buffer": lambda t: torch.empty_like(t).copy_(t),
}


@pytest.mark.parametrize("spike", [1.0, 1e9])
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_moments_that_move_with_their_parameter(move, spike):
    assert against_torch(lambda kind: moved_after(kind, move, move, spike)) < NOISE


@pytest.mark.parametrize("spike", [1.0, 1e9])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edited_moments(edit, spike):
    assert against_torch(lambda kind: moved_after(kind, edit, spike=spike)) < NOISE


def test_a_moved_plain_copy_of_folded_moments_is_refused():
    def plain(t):
        return value(t).flip(1)

    with pytest.raises(ValueError, match="a factor that only the pair holds"):
        moved_after(f8.optim.AdamW, plain, plain, spike=1e9)

    def fewer(t):
        return value(t)[:4]

    with pytest.raises(ValueError, match="lost the scale"):
        moved_after(f8.optim.AdamW, fewer, fewer, spike=1e9)


def after_an_edit_of_one(kind, edit, spike):
    """The next step of 127 elements beside a large one, in units of the learning rate. `edit` gets
    the state, the key of the second moment, and the true values of both."""
    p, grad = nn.Parameter(torch.zeros(128)), torch.tensor([spike] + [1e-3] * 127)
    optimizer = kind([p], lr=1.0, weight_decay=0)
    steps(optimizer, 20, lambda _: grad)
    is_ours, square = kind is f8.optim.AdamW, grad**2 * (1 - 0.999**20)
    key, second = ("exp_avg_rms", square.sqrt()) if is_ours else ("exp_avg_sq", square)
    p.data.zero_()
    edit(optimizer.state[p], key, grad * (1 - 0.9**20), second, square)
    steps(optimizer, 1, lambda _: grad)
    return -p.detach()[1:]


APART = {
    "assigned square": lambda s, key, m, r, v: s.update(exp_avg_sq=v),
    "assigned second": lambda s, key, m, r, v: s.update({key: r}),
    "assigned first": lambda s, key, m, r, v: s.update(exp_avg=m),
    "second copied in": lambda s, key, m, r, v: s[key].copy_(r),
    "first copied in": lambda s, key, m, r, v: s["exp_avg"].copy_(m),
    "a part copied in": lambda s, key, m, r, v: s["exp_avg"][3:].copy_(m[3:]),
    "second scaled": lambda s, key, m, r, v: s[key].mul_(0.99),
    "both scaled anew": lambda s, key, m, r, v: s.update(
        {k: s[k] * 0.99 for k in ("exp_avg", key)}
    ),
    "second scaled anew": lambda s, key, m, r, v: s.update({key: s[key] * 0.99}),
}
SOUND = {
    "both assigned": lambda s, key, m, r, v: s.update(exp_avg=m, exp_avg_sq=v),
    "first scaled": lambda s, key, m, r, v: s["exp_avg"].mul_(0.3),
    "first scaled anew": lambda s, key, m, r, v: s.update(exp_avg=s["exp_avg"] * 0.3),
    "first zeroed": lambda s, key, m, r, v: s.update(exp_avg=m * 0, exp_avg_sq=v),
    "zeroed, then filled": lambda s, key, m, r, v: [
        s[key].zero_(),
        s["exp_avg"].copy_(m * (m < 1)),
        s[key].copy_(r * (r < 0.01)),
    ],
}


@pytest.mark.parametrize("name", APART)
def test_an_edit_of_one_moment_is_right_or_in_a_folded_block_refused(name):
    assert against_torch(lambda kind: after_an_edit_of_one(kind, APART[name], 0.1)) < NOISE
    with pytest.raises(ValueError, match="assign new tensors to both"):
        after_an_edit_of_one(f8.optim.AdamW, APART[name], 1e4)


@pytest.mark.parametrize("name", SOUND)
def test_edits_that_a_folded_block_takes(name):
    assert against_torch(lambda kind: after_an_edit_of_one(kind, SOUND[name], 1e4)) < NOISE


@pytest.mark.parametrize(
    "clear",
    [
        lambda s, key, *_: s[key].zero_(),
        lambda s, key, *_: s[key][1:].zero_(),
        lambda s, key, *_: s.update({key: torch.zeros_like(s[key])}),
        lambda s, key, *_: s.update(exp_avg_sq=torch.zeros(128)),
    ],
)
def test_a_folded_mean_goes_with_its_masked_root(clear):
    def both(s, key, *_):
        s[key].zero_(), s["exp_avg"].zero_()

    expected = after_an_edit_of_one(torch.optim.AdamW, both, 1e4)
    assert relative_error(after_an_edit_of_one(f8.optim.AdamW, clear, 1e4), expected) < 1e-3


def test_an_earlier_folded_state_loads_into_a_running_optimizer():
    p, grad = nn.Parameter(torch.zeros(128)), torch.tensor([1e3] + [1e-4] * 127)
    optimizer = f8.optim.AdamW([p])
    steps(optimizer, 1, lambda _: grad)
    saved, start = copy.deepcopy(optimizer.state_dict()), p.detach().clone()
    steps(optimizer, 3, lambda _: grad)
    expected, p.data = p.detach().clone(), start
    optimizer.load_state_dict(saved)
    steps(optimizer, 3, lambda _: grad)
    assert_same(p.detach(), expected)


def test_a_compiled_step_notices_replaced_moments():
    assert against_torch(lambda kind: moved_after(kind, torch.zeros_like, compiled=True)) < 0.06


@pytest.mark.parametrize("step", [0, 3.0, torch.tensor(3.0), torch.tensor([3])], ids=str)
def test_state_that_is_assigned_in_torchs_own_form(step):
    def train(kind):
        p = nn.Parameter(torch.zeros(4, 128))
        optimizer = kind([p], lr=0.01)
        steps(optimizer, 10, noisy)
        p.data.zero_()
        count = step if kind is f8.optim.AdamW else torch.tensor(float(step))
        moments = {"exp_avg": torch.full_like(p, 0.5), "exp_avg_sq": torch.full_like(p, 0.04)}
        optimizer.state[p].update(moments, step=count)
        steps(optimizer, 3, noisy)
        return p.detach()

    assert against_torch(train) < 0.06


def test_a_state_with_a_moment_missing_or_misshapen_is_refused():
    for edit in (lambda s: s.pop("exp_avg"), lambda s: s.update(exp_avg=torch.zeros(3))):
        p = nn.Parameter(torch.zeros(128))
        optimizer = f8.optim.AdamW([p])
        steps(optimizer, 1, noisy)
        edit(optimizer.state[p])
        with pytest.raises(ValueError, match="clear all of that parameter's state"):
            optimizer.step()


@KERNELS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("spike", [1e1, 1e3, 1e15])
@pytest.mark.parametrize("when", [[0], [20], range(60)], ids=["first", "later", "always"])
def test_a_large_gradient_leaves_its_neighbours_training(when, spike, dtype, kernel):
    def train(kind):
        p = nn.Parameter(torch.zeros(4, 128, dtype=dtype))
        optimizer = kind([p], lr=0.01, weight_decay=0)
        for i in range(60):
            p.grad = (1e-4 * noisy(p)).to(dtype)
            if i in when:
                p.grad[:, 5], p.grad[0, 70:80] = spike, -spike / 3
            with f8.use_kernels(kernel, "reference"):
                optimizer.step()
        return p.detach()

    assert against_torch(train) < 0.08


@pytest.mark.parametrize("decades", [6, 12])
def test_gradients_of_every_size_in_one_block_all_train(decades):
    def train(kind):
        p = nn.Parameter(torch.zeros(8, 128))
        sizes = torch.logspace(-6, decades - 6, 128)
        steps(kind([p], lr=0.01, weight_decay=0), 60, lambda p: sizes * noisy(p))
        return p.detach()

    assert against_torch(train) < 0.04 * math.sqrt(decades)


def test_a_run_resumes_bit_for_bit_after_a_spike():
    p = nn.Parameter(torch.zeros(128))
    optimizer = f8.optim.AdamW([p])
    steps(optimizer, 1, lambda p: torch.tensor([1e3] + [1e-4] * 127))
    resumed = f8.optim.AdamW([twin := copy.deepcopy(p)])
    resumed.load_state_dict(optimizer.state_dict())
    for each in (optimizer, resumed):
        steps(each, 3, lambda p: torch.full_like(p, 1e-4))
    assert_same(twin, p)
