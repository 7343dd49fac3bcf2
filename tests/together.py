"""A small training run with a switch for each feature, and combinations in which all pairs meet."""

import importlib
import itertools

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import float8_scalar as f8
from float8_scalar.integrations import thunder
from float8_scalar.integrations.distributed import enable_float8_all_gather
from float8_scalar.recipe import NAMED
from tests.support import relative_error, varied

WIDTH = 40  # ragged for blocks of 32 and of 128
FACTORS = {
    "recipe": list(NAMED),
    "backend": [None, "aot_eager", "inductor", "thunder", "thunderfx"],
    "autocast": [False, True],
    "recompute": [None, "inside", "around"],  # the compiled function
    "dynamic": [False, True],
    "optimizer": ["torch", "float8"],
}


def pairwise(factors, involving=None):
    """A greedy set of cases in which every two choices meet, or all that `involving` is one of."""

    def pairs(case):
        found = itertools.combinations(zip(factors, case, strict=True), 2)
        return {(a, b) for a, b in found if involving in (None, a[0], b[0])}

    everything = {case: pairs(case) for case in itertools.product(*factors.values())}
    missing = set().union(*everything.values())
    while missing:
        best = max(everything, key=lambda case: len(everything[case] & missing))
        missing -= everything[best]
        yield dict(zip(factors, best, strict=True))


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


class Block(nn.Module):
    def __init__(self, seed, recompute):
        super().__init__()
        self.linear, self.recompute = nn.Linear(WIDTH, WIDTH), recompute
        weight, bias = varied(WIDTH, WIDTH, seed=seed) / 20, varied(WIDTH, seed=seed) / 20
        self.linear.load_state_dict({"weight": weight, "bias": bias})

    def forward(self, x, gain):
        y = checkpoint(self.linear, x, use_reentrant=False) if self.recompute else self.linear(x)
        return y.float().tanh() * gain


class Model(nn.Sequential):
    around = False

    def forward(self, x, gain):
        for block in self:
            x = checkpoint(block, x, gain, use_reentrant=False) if self.around else block(x, gain)
        return x


class Trainer:
    """Blocks are compiled one by one and then sharded. Every rank gets the same batches."""

    def __init__(
        self,
        recipe,
        backend=None,
        autocast=False,
        recompute=None,
        dynamic=False,
        optimizer="float8",
        sharding=None,
        seed=0,
        blocks=1,
    ):
        self.autocast, self.dynamic, self.sharding = autocast, dynamic, sharding
        model = Model(*(Block(seed + i, recompute == "inside") for i in range(blocks)))
        self.model, self.backend, model.around = model, backend, recompute == "around"
        # Thunder's executor takes plain layers, where they need no state of their own.
        if backend not in ("thunder", "thunderfx") or recipe == "delayed" or sharding == "float8":
            f8.convert(model, recipe)
            recipe = None
        if sharding == "float8":
            enable_float8_all_gather(model)
        self.counter = CompileCounterWithBackend(backend or "eager")
        for index, block in enumerate(list(model)):
            model[index] = self.compiled(block, backend, recipe)
        if sharding:
            for module in (*model, model):
                fully_shard(module)
        kind = f8.optim.AdamW if optimizer == "float8" else torch.optim.AdamW
        self.optimizer = kind(model.parameters())

    def compiled(self, block, backend, recipe):
        if backend == "thunder":
            return thunder.jit(block, recipe)
        if backend == "thunderfx":
            thunder.import_thunder()
            thunderfx = importlib.import_module("thunder.dynamo").thunderfx
            executors = [thunder.executor(recipe)] if recipe else None
            block.forward = thunderfx(block.forward, executors=executors)
        elif backend is not None:
            return f8.compile(block, backend=self.counter, fullgraph=True)
        return block

    def run(self, steps):
        """The last step's gradients."""
        for step in steps:
            self.optimizer.zero_grad()
            self.optimizer.param_groups[0]["lr"] = 1e-3 / (1 + step)
            x = varied(9 + 2 * (step % 3) * self.dynamic, WIDTH, seed=step).requires_grad_()
            gain = 1 + step / 100
            if self.backend == "thunderfx":  # which compiles again for each float
                gain = torch.tensor(gain)
            with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
                y = self.model(x, gain)
            (y - x).square().mean().backward()
            self.optimizer.step()
        return [x.grad, *(whole(p.grad) for p in self.model.parameters())]

    def state(self):
        """Every tensor that a later step depends on."""
        moments = [x for state in self.optimizer.state.values() for x in state.values()]
        return [whole(x) + 0 for x in (*self.model.state_dict().values(), *moments)]

    def save(self, folder):
        if self.sharding:
            dcp.save(self.sharded_state(), checkpoint_id=folder)
        else:
            torch.save([self.model.state_dict(), self.optimizer.state_dict()], folder / "run.pt")

    def load(self, folder):
        if self.sharding:
            dcp.load(state := self.sharded_state(), checkpoint_id=folder)
            set_state_dict(self.model, self.optimizer, **state)
        else:
            model, optimizer = torch.load(folder / "run.pt", weights_only=True)
            self.model.load_state_dict(model), self.optimizer.load_state_dict(optimizer)

    def sharded_state(self):
        names = "model_state_dict", "optim_state_dict"
        return dict(zip(names, get_state_dict(self.model, self.optimizer), strict=True))


def check_combination(case, folder):
    """It trains as one eager process does, and new objects resume it bit for bit."""
    torch.compiler.reset()
    trainer = Trainer(**case)
    plain = Trainer(**case | {"backend": None, "recompute": None, "sharding": None})
    error = max(map(relative_error, trainer.run(range(3)), plain.run(range(3))))
    assert error < 5e-3, (case, error)  # high precision would be 3e-2 or more away

    trainer.save(folder)
    trainer.run(range(3, 6))
    assert trainer.counter.frame_count <= 2, case
    torch.compiler.reset()
    resumed = Trainer(**case, seed=7)
    resumed.load(folder)
    resumed.run(range(3, 6))
    torch.testing.assert_close(resumed.state(), trainer.state(), rtol=0, atol=0)
