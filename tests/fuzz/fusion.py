"""Seeded modules and later edits to them, fused against unfused, eager or compiled.

python -m tests.fuzz.fusion --programs 2000 --backend none
"""

import argparse
import collections
import copy
import itertools
import logging
import random
import sys

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import float8_scalar as f8
from float8_scalar.recipe import NAMED
from tests.fuzz.modules import function_of


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Part(nn.Module):
    """Its forward is a generated function, which a copy shares."""

    gain = None

    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.kept, self._shift = function, [], 0.0
        self.register_buffer("mask", None)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


# What a forward may do to a value that it has just made. `{0}` is its name.
DETOURS = [
    "{0} = {0} * 1.5",
    "{0} = {0}.contiguous()",
    "{0} = Doubled.apply({0})",
    "{0} = {0} if self.gain is None else {0} * self.gain",
    "{0} = {0} if self.mask is None else {0} * self.mask[: {0}.shape[-1]].to({0}.dtype)",
    "{0} = {0} + self._shift if self._shift else {0}",
    "{0} = F.dropout({0}, 0.0 if self.training else 0.5, False)",
    "self.kept.append({0})",
    "self.kept.append({0}.detach().clone())",
    "size = {0}.shape[-1] + {0}.numel()",
    "{0}.mul_(1.5)",
    "{0}.data.mul_(1.5)",
    "{0}.data[..., 0] = 0.5",
]
EAGER_DETOURS = [
    "self.kept.append(torch.from_dlpack(torch.to_dlpack({0})) "
    "if getattr({0}, 'has_memory', True) else {0}.detach())",
    "{0}.detach().view(torch.int16).numpy()[..., :2] = 0",
    "{0}.requires_grad and {0}.register_hook(lambda grad: None if grad is None else grad * 2)",
    "{0} = checkpoint(torch.mul, {0}, 1.5, use_reentrant=False)",
]
ACTIVATIONS = ["self.act(g)"] * 3 + ["F.gelu(g)", "F.gelu(g, approximate='tanh')", "F.relu(g)"]
NORMS = [
    "w = x.to(torch.float32); v = w.pow(2).mean(-1, keepdim=True); r = torch.rsqrt(v + 1e-5); "
    "n = (w * r).to(x.dtype); y = self.weight * n",
    "v = x.float().square().mean(-1, True); r = (v + 1e-5).sqrt(); n = x / r; "
    "y = (n * (1 + self.weight)).type_as(x)",
    "y = F.rms_norm(x, (16,), self.weight)",
]
EDITS = [
    lambda part, rng: setattr(part, "gain", rng.choice([None, 2.0, torch.tensor(0.5)])),
    lambda part, rng: setattr(part, "mask", rng.choice([None, torch.arange(64.0) % 2])),
    lambda part, rng: setattr(part, "_shift", rng.choice([0.0, 0.25])),
    lambda part, rng: setattr(part, "act", rng.choice([nn.SiLU(), nn.GELU(), nn.SiLU(True)])),
    lambda part, rng: part.train(rng.random() < 0.5),
    lambda part, rng: rng.choice([*part.parameters()]).data.mul_(1.5),
    lambda part, rng: rng.choice([*part.parameters()]).requires_grad_(False),
    lambda part, rng: rng.choice([*part.modules()]).register_forward_hook(lambda _, x, y: y * 2),
    lambda part, rng: setattr(rng.choice([*part.modules()]), "recipe", rng.choice([*NAMED])),
]


def source_of(steps, rng, is_eager):
    """Each step assigns one name. A detour or a `no_grad` region may come with any."""
    lines, detours = ["def program(self, x):"], DETOURS + EAGER_DETOURS * is_eager
    for step in steps:
        lines.append(f"    with torch.no_grad(): {step}" if rng.random() < 0.02 else f"    {step}")
        if rng.random() < 0.15 and not step.startswith("p ="):
            lines.append("    " + rng.choice(detours).format(step.partition(" =")[0]))
    return "\n".join([*lines, "    return y\n"])


def generate(seed, is_eager):
    """The model, and its source."""
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def linear(k, n):
        return nn.Linear(k, n, bias=rng.random() < 0.2)

    gated = [
        f"a = {rng.choice(ACTIVATIONS)}",
        rng.choice(["h = a * u", "h = u * a"]),
        "y = self.down(h)",
    ]
    if rng.random() < 0.25:
        mlp = ["p = self.both(x).chunk(2, -1)", "g = p[0]", "u = p[1]", *gated]
        layers = {"both": linear(16, 64)}
    else:
        mlp = ["g = self.gate(x)", "x = x", *gated]
        mlp.insert(rng.randrange(4), "u = self.up(x)")
        layers = {"gate": linear(16, 32), "up": linear(16, 32)}
    siblings = ["q = self.q(x)", "x = x", "k = self.k(x)", "x = x", "y = q * k + self.v(x)"]
    parts = [
        (rng.choice(NORMS).split("; "), {"weight": nn.Parameter(1 + torch.randn(16) / 4)}),
        (mlp, layers | {"down": linear(32, 16), "act": nn.SiLU()}),
    ]
    if rng.random() < 0.4:
        parts[1] = siblings, {name: linear(16, 16) for name in "qkv"}
    sources = [source_of(steps, rng, is_eager) for steps, _ in parts]
    names = {"torch": torch, "F": F, "Doubled": Doubled, "checkpoint": checkpoint}
    functions = (function_of(source, seed, names) for source in sources)
    model = nn.Sequential(*(Part(f, **part[1]) for f, part in zip(functions, parts, strict=True)))
    model[0]._buffers.clear(), setattr(model[0], "mask", None)  # a norm has no buffer
    model.to(rng.choice([torch.float32, torch.bfloat16]))
    if rng.random() < 0.2:
        return f8.quantize_(model, activations=True), "".join(sources)
    return f8.convert(model, rng.choice([*NAMED])), "".join(sources)


# By default, Dynamo misses a module's first hook if it comes after compiling.
@torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)
def history(model, seed, backend):
    """All that can be seen of three calls, with an edit before each but the first."""
    rng, seen = random.Random(seed), []
    torch.compiler.reset()
    call = model if backend == "none" else torch.compile(model, backend=backend)
    shape = rng.choice([(5, 16), (2, 3, 16)])
    for step in range(3 if backend == "none" else 2):
        if step:
            part, edit = rng.choice([*model, model[1]]), rng.choice(EDITS)
            edit(part, rng)
        generator = torch.Generator().manual_seed(step)
        x = torch.randn(shape, generator=generator).to(model[0].weight.dtype).requires_grad_()
        mode = rng.choice([torch.enable_grad] * 4 + [torch.no_grad, torch.inference_mode])
        is_recomputed = backend == "none" and rng.random() < 0.2
        with mode():
            y = checkpoint(call, x + 0, use_reentrant=False) if is_recomputed else call(x + 0)
            kept = [each for part in model for each in part.kept]
            loss = y.float().square().sum() + sum(each.float().sum() for each in kept)
        if loss.requires_grad:
            loss.backward()
        seen += [y, *kept, x.grad, *(p.grad for p in model.parameters())]
        model.zero_grad()
        for part in model:
            part.kept.clear()
    return seen


def check(seed, backend):
    """Raises if fusing changes a result by more than the order of a sum can."""
    unfused, _ = generate(seed, backend == "none")
    fused = f8.fuse(copy.deepcopy(unfused))
    try:
        expected = history(unfused, seed, backend)
    except (RuntimeError, AttributeError):  # such as a write to a value that backward needs
        return "fails unfused"
    tolerance = 4 * torch.finfo(unfused[0].weight.dtype).eps
    for actual, wanted in zip(history(fused, seed, backend), expected, strict=True):
        assert (actual is None) == (wanted is None), "only one has a gradient"
        if wanted is not None:
            assert (actual.dtype, actual.requires_grad) == (wanted.dtype, wanted.requires_grad)
            finite = wanted.isfinite()
            assert torch.equal(finite, actual.isfinite())
            actual, wanted = actual.detach()[finite].double(), wanted.detach()[finite].double()
            error = (actual - wanted).norm()
            assert error <= tolerance * wanted.norm(), error / wanted.norm()
    return "agree"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", type=int, default=2000, help="how many must agree")
    parser.add_argument("--backend", default="none", help='"none" checks eager')
    parser.add_argument("--seed", type=int, default=0, help="the number of the first program")
    args, outcomes = parser.parse_args(), collections.Counter()
    torch.set_num_threads(1)
    torch._dynamo.config.run_gc_after_compile = False
    logging.disable(logging.ERROR)
    for seed in itertools.count(args.seed):
        try:
            outcomes[check(seed, args.backend)] += 1
        except Exception as error:
            outcomes["FAIL"] += 1
            source = generate(seed, args.backend == "none")[1]
            print(f"{source}# {seed}: {type(error).__name__}: {str(error)[:400]}\n", flush=True)
        done = outcomes["agree"] + outcomes["FAIL"] >= args.programs
        if done or outcomes.total() % 100 == 0:
            print(f"programs {args.seed} to {seed}: {dict(outcomes)}", flush=True)
        if done:
            return bool(outcomes["FAIL"])


if __name__ == "__main__":
    sys.exit(main())
