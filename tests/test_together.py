"""Features in combination, long runs, and threads."""

import gc
import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import float8_scalar as f8
from tests.support import assert_same, relative_error, varied

FACTORS = {
    "recipe": ["tensorwise", "rowwise", "blockwise", "mxfp8", "delayed"],
    "backend": [None, "aot_eager", "inductor"],
    "autocast": [False, True],
    "recompute": [False, True],
    "dynamic": [False, True],
    "optimizer": ["torch", "float8"],
}


def pairwise_cases():
    """A greedy set of combinations in which every two choices meet."""

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    everything = list(itertools.product(*FACTORS.values()))
    missing = set().union(*map(pairs, everything))
    while missing:
        best = max(everything, key=lambda case: len(pairs(case) & missing))
        missing -= pairs(best)
        yield best


class Trainer:
    def __init__(
        self,
        recipe,
        backend=None,
        autocast=False,
        recompute=False,
        dynamic=False,
        optimizer="float8",
    ):
        self.model = f8.convert(nn.Sequential(nn.Linear(40, 40), nn.Tanh()), recipe)
        self.model.load_state_dict({"0.weight": varied(40, 40) / 20, "0.bias": varied(40) / 20})
        self.optimizer = (f8.optim if optimizer == "float8" else torch.optim).AdamW(
            self.model.parameters()
        )
        self.autocast, self.recompute, self.dynamic = autocast, recompute, dynamic
        self.counter = CompileCounterWithBackend(backend or "eager")
        self.function = (
            f8.compile(self.loss, backend=self.counter, fullgraph=True) if backend else self.loss
        )

    def loss(self, x, gain):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            y = checkpoint(self.model, x, use_reentrant=False) if self.recompute else self.model(x)
        return (y.float() * gain - x).square().mean()

    def run(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            self.optimizer.param_groups[0]["lr"] = 1e-3 / (1 + step)
            self.function(
                varied(9 + 2 * step * self.dynamic, 40, seed=step), 1 + step / 100
            ).backward()
            self.optimizer.step()
        return self.model[0].weight.grad


@pytest.mark.parametrize("case", list(pairwise_cases()), ids=str)
def test_a_combination_matches_eager_and_resumes_bit_for_bit(case):
    options = dict(zip(FACTORS, case, strict=True))
    trainer, plain = Trainer(**options), Trainer(**options | {"backend": None, "recompute": False})
    # Inductor skips the bfloat16 roundings between fused ops, which moves some float8 roundings.
    loose = options["autocast"] and options["backend"] == "inductor"
    assert relative_error(trainer.run(range(3)), plain.run(range(3))) < (0.06 if loose else 5e-3)

    file = io.BytesIO()
    torch.save([trainer.model.state_dict(), trainer.optimizer.state_dict()], file)
    trainer.run(range(3, 6))
    expected = trainer.model[0].weight.detach().clone()
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    trainer.model.load_state_dict(states[0]), trainer.optimizer.load_state_dict(states[1])
    trainer.run(range(3, 6))
    assert_same(trainer.model[0].weight.detach(), expected)
    assert trainer.counter.frame_count <= 2


def test_2000_steps_add_no_objects_and_no_graphs():
    def alive():
        gc.collect()
        return len(gc.get_objects())

    trainer = Trainer("delayed", "aot_eager")
    trainer.run(range(20))
    before = alive()
    trainer.run(range(20, 2020))
    assert alive() - before < 200 and trainer.counter.frame_count == 1


def test_two_threads():
    def work(recipe):
        with f8.strict(recipe == "delayed"):
            grad = Trainer(recipe).run(range(30))
            for _ in range(200 * (recipe != "delayed")):
                grad = grad + f8.quantize(grad)[0].sum() * 0  # decodes, which strict forbids
        return grad

    recipes = ["delayed", "rowwise", "delayed", "mxfp8"]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(work, recipes))
    for pair in zip(together, map(work, recipes), strict=True):
        assert_same(*pair)
