"""Stepping in backward. The oracle is the same optimizer, stepping afterwards."""

import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import float8_scalar as f8
from tests.nn.test_trained_weights import assert_equal, llama
from tests.support import varied


class Tied(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.shared, self.reentrant = nn.Linear(32, 32), nn.Linear(32, 32), reentrant

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            if self.reentrant is None:
                x = self.shared(x).tanh()
            else:
                x = checkpoint(lambda x: self.shared(x).tanh(), x, use_reentrant=self.reentrant)
        return x.square().mean()


def made(in_backward=True, reentrant=None):
    model = f8.convert(Tied(reentrant), "rowwise", weights="float8")
    groups = [
        {"params": model.first.parameters(), "lr": 0.1},
        {"params": model.shared.parameters()},
    ]
    return model, f8.optim.AdamW(groups, lr=0.01, in_backward=in_backward)


@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_an_unchanged_loop_gives_the_same_weights_and_norms(reentrant, backend):
    runs = []
    for in_backward in (True, False):
        (model, optimizer), norms = made(in_backward, reentrant), []
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            optimizer.zero_grad()
            (torch.compile(model, backend=backend) if backend else model)(
                varied(4, 32, seed=step)
            ).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), math.inf))
            optimizer.step(), schedule.step()
            assert all((p.grad is None) == in_backward for p in model.parameters())
        runs.append((f8.revert(model, optimizer=optimizer), norms))
    assert_equal(runs[0][0], runs[1][0])
    assert runs[0][1] == runs[1][1]


def test_each_gradient_is_freed_before_the_next_layers_arrives():
    (model, optimizer), seen = made(), []
    (
        model(varied(4, 32)).backward(),
        optimizer.step(),
    )  # imports leave cycles that hold their callers
    model.shared.weight.register_hook(lambda g: seen.append(weakref.ref(g.untyped_storage())))
    model.first.weight.register_hook(lambda _: seen.append(seen[0]()))
    model(varied(4, 32)).backward()
    assert seen[1] is None


MISUSES = {
    "clip": lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1e9),
    "clip one": lambda model, _: nn.utils.clip_grad_value_(model.shared.bias, 1.0),
    "accumulate": lambda model, _: model(varied(4, 32)).backward(),
    "discard": lambda _, optimizer: optimizer.zero_grad(),
    "discard by the model": lambda model, _: (model.zero_grad(), model(varied(4, 32)).backward()),
    "skip": lambda model, optimizer: (model.zero_grad(), optimizer.step()),
    "late rate": lambda _, optimizer: (optimizer.param_groups[0].update(lr=0.0), optimizer.step()),
    "scale": lambda _, optimizer: (
        s := torch.amp.GradScaler("cpu"),
        s.scale(torch.ones(())),
        s.step(optimizer),
    ),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_what_cannot_work_raises(misuse):
    model, optimizer = made()
    model(varied(4, 32)).backward()
    with pytest.raises(RuntimeError, match="in_backward"):
        MISUSES[misuse](model, optimizer)


def test_reentrant_checkpoints_of_a_shared_weight_raise():
    model, _optimizer = made(reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        model(varied(4, 32)).backward()


def test_the_hooks_end_with_the_optimizer_or_pass_to_a_newer_one():
    model, older = made()
    newer = f8.optim.AdamW(model.parameters(), in_backward=True)
    model(varied(4, 32)).backward()
    newer.step()
    assert len(newer.state) == 4 and not older.state
    del newer
    gc.collect()
    model(varied(4, 32)).backward()
    assert type(model.first.weight.grad) is torch.Tensor


def test_hooks_outlast_the_conversion():
    model, seen = Tied(), []
    _optimizer = f8.optim.AdamW(model.parameters(), in_backward=True)
    model.first.weight.register_hook(seen.append)
    f8.convert(model, weights="float8")(varied(4, 32)).backward()
    assert len(seen) == 1 and len(_optimizer.state) == 4


def test_a_parameter_that_is_unfrozen_later_is_stepped():
    param = nn.Parameter(torch.ones(4), requires_grad=False)
    optimizer = f8.optim.AdamW([param], lr=0.25, weight_decay=0, in_backward=True)
    for _ in range(2):
        param.requires_grad_().sum().backward()
        optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(param, torch.full((4,), 0.5), rtol=0.02, atol=0)


@pytest.mark.filterwarnings("ignore:save_pretrained writes", "ignore:.*pin_memory")
@pytest.mark.parametrize("kind", ["Llama", "Mixtral"])
def test_trainer_resumes_bit_for_bit_and_is_refused_if_it_clips(kind, tmp_path):
    from transformers import Trainer, TrainingArguments

    def run(resume=None, **options):
        model = f8.fuse(f8.convert(llama(kind), "rowwise", weights="float8"), loss=True)
        optimizer = f8.optim.AdamW(model.parameters(), in_backward=True)
        rows = torch.randint(64, (16, 12), generator=torch.Generator().manual_seed(0))
        steps = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2}
        arguments = TrainingArguments(tmp_path, use_cpu=True, report_to=[], **steps | options)
        data = [{"input_ids": row, "labels": row} for row in rows]
        Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train(resume)
        return f8.revert(model, optimizer=optimizer)

    assert_equal(run(max_grad_norm=0), run(str(tmp_path / "checkpoint-2"), max_grad_norm=0))
    for options in ({}, {"max_grad_norm": 0, "gradient_accumulation_steps": 2}):
        with pytest.raises(RuntimeError, match="max_grad_norm=0"):
            run(**options)
