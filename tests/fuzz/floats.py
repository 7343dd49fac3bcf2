"""Random programs over Python floats, compiled and compared with eager.

    python -m tests.fuzz.floats --programs 5000 --backend aot_eager --seed 0

Program `i` of a run has the seed `seed + i`, so `--programs 1 --seed N` repeats a failure.
"""

import argparse
import dataclasses
import gc
import logging
import math
import random
import re
import sys
import traceback
import warnings

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from float8_scalar import passes
from tests.fuzz.modules import function_of

ORDINARY = (0.1, 0.25, 0.3, 0.7, 0.75, 1.0, 2.0, 3.0, -0.3, -1.0, 12345.678)
TIES = (0.5, 1.5, 2.5, -0.5, -2.5, 0.1 + 0.2, 2.675, math.nextafter(1.0, 0), 2.0**53, 2.0**24 + 1)
EXTREME = (1e17, -1e17, 1e30, 1e300, -1e308, 1e-17, 1e-300, 5e-324, 2.0**63)
SPECIAL = (0.0, -0.0, math.inf, -math.inf, math.nan)
LITERALS = ("0.1", "0.5", "0.3", "1.0", "3.0", "0.0", "-0.0", "-2.5", "1e17", "math.inf", "1", "2")

# `a` and `b` are floats, `k` is a float or a literal, `i` and `j` are integers, `c` is a bool.
FLOATS = (
    "{a} + {k}", "{k} - {a}", "{a} - {a}", "{a} * {k}", "{a} * 0", "{a} / {k}", "{k} / {a}",
    "{a} // {k}", "{a} % {k}", "{k} % {a}", "-{a}", "abs({a})", "{a} ** 2", "abs({a}) ** {k}",
    "({a} + 1e17) - 1e17", "{a} * 0.1 * 3", "max({a}, {k})", "min({k}, {a})", "round({a}, 2)",
    "math.sqrt(abs({a}))", "math.exp(-abs({a}))", "math.log({a})", "math.cos({a})",
    "math.tanh({a})", "math.erf({a})", "math.fmod({a}, {k})", "math.copysign(1.0, {a})",
    "math.atan2({a}, {k})", "math.hypot({a}, {b})", "math.log({a}, 3)", "math.fabs({a})",
    "math.pow({a}, 3)", "math.frexp({a})[0]", "divmod({a}, 0.1)[1]", "sum([{a}, {b}, 0.1])",
    "{i} / 7", "{i} * 0.1", "{i} * {a}", "float({i})", "float({c})", "{a} * {c}",
)  # fmt: skip
INTEGERS = (
    "int({a})", "int({a} * 1000)", "round({a})", "math.floor({a})", "math.ceil({a})",
    "math.trunc({a})", "{i} * 2654435761 % 1000", "{i} + {j}", "{i} * {j}", "{i} // 3",
    "{i} % 7 - 3", "{i} ** 2", "{i} & 255", "-{i}", "min({i}, 5)", "int({c})",
)  # fmt: skip
BOOLS = (
    "{a} < {k}", "{a} <= {b}", "{a} > {k}", "{a} >= {a}", "{a} == {k}", "{a} != {a}", "{a} == {a}",
    "{a} < math.inf", "{a} > -math.inf", "{a} % 1 == 0", "{a} + 1 > {a}", "{a} * {a} >= 0",
    "abs({a}) >= 0", "{i} % 2 == 0", "{i} > {a}", "{i} == {a}", "math.isnan({a})",
    "math.isinf({a})", "math.isfinite({a})", "math.isclose({a}, {b})", "float({a}).is_integer()",
)  # fmt: skip
BRANCHES = (
    "{a} if {c} else {k}", "{k} if not {c} else {a}", "{a} or {b}", "{a} if {i} else 0.5",
    "{a} if 0 <= {a} < 1 else {k} + 0.0", "sorted([{a}, 0.3])[0]",
)  # fmt: skip
ITEMS = ("(x[3] * {a}).item()", "(x[1] + {a}).float().item()", "x[4].item()", "held.item()")
# `x` is a floating tensor and `n` an integer one. No op sums terms that could cancel, since a
# fused multiply-add would then show.
OPS = (
    "x * {a}", "x + {a}", "{a} - x", "x / {a}", "x * {i}", "x * {c}", "x > {a}", "x == {a}",
    "x // {a}", "x % {a}", "x.fmod({a})", "x.abs() ** {a}", "x.clamp(max={a})",
    "x.clone().mul_({a})", "torch.where(x > 0, x, {a})", "torch.full_like(x, {a})",
    "x.masked_fill(x > 0, {a})", "torch.tensor([{a}, {b}], dtype=x.dtype)", "F.leaky_relu(x, {a})",
    "F.hardshrink(x, {a})", "torch.copysign(x, {a})", "F.pad(x, (1, 0), value={a})",
    "F.elu(x, {a})", "F.celu(x, {a})", "F.softplus(x, {a})", "F.softshrink(x, {a})",
    "F.hardtanh(x, -1.0, {a})", "F.threshold(x, {a}, {b})", "torch.lerp(x, 2 * x, abs({a}))",
    "torch.add(x, x, alpha=abs({a}))", "torch.addcdiv(x, x, x + 3, value=abs({a}))",
    "x.clamp({a}, {b})",
    "F.rms_norm(x, (5,), eps=abs({a}))", "F.huber_loss(x, x.flip(0) / 2, delta={a})",
    "torch.div({a}, x, rounding_mode='floor')", "torch.linspace({a}, {b}, 2, dtype=x.dtype)",
    "n * {a}", "n + {i}", "n > {a}", "n // {a}", "n.clamp(max={a})", "torch.full_like(n, {a})",
    "torch.addcmul(n, n, n % 3, value={a})", "torch.where(n > 0, n, {a})", "F.threshold(n, {a}, 7)",
    "x[: {i} % 4] + 1", "x.roll({i} % 3)", "torch.linalg.vector_norm(x, 1 + abs({a}) % 3)",
    "x.var(correction={a} % 1)", "torch.quantile(x, {a} % 1)", "torch.isclose(x, x + 1, atol={a})",
    "torch.trapezoid(x, dx={a} % 5)", "torch.searchsorted(x.detach(), {a})", "scaled(x, {a})",
    "checkpoint(lambda y: y * ({a} // 0.1), x, use_reentrant=False)",
    "checkpoint(lambda y: scaled(y, {a}) * (int({b}) % 5), x, use_reentrant=False)",
)  # fmt: skip


@torch.library.custom_op("fuzz_floats::scaled", mutates_args=())
def scaled(x: torch.Tensor, s: float) -> torch.Tensor:
    return x * s


scaled.register_fake(lambda x, s: torch.empty_like(x))
scaled.register_autograd(
    lambda ctx, grad: (grad * ctx.s, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "s", inputs[1]),
)


@dataclasses.dataclass
class Program:
    source: str
    calls: list[tuple]
    dtype: torch.dtype
    requires_grad: bool
    dynamic: bool | None
    from_data: set[int]  # the lines whose numbers come from an `.item()`


def value(rng):
    if rng.random() < 0.2:
        return rng.uniform(-4, 4)
    return rng.choice(rng.choices((ORDINARY, TIES, EXTREME, SPECIAL), (4, 3, 1, 2))[0])


def generate(seed):
    rng, lines, from_data, tainted = random.Random(seed), [], set(), set()
    floats = ["s", "t"] if rng.random() < 0.8 else ["s", "box[0]"]
    integers, bools = ["step"] if rng.random() < 0.15 else [], []

    def pick(names, templates):
        if not names:
            assign([each for each in templates if "{i}" not in each and "{c}" not in each], names)
        return names[-1] if rng.random() < 0.6 else rng.choice(names)

    def assign(templates, names):
        template, picks = rng.choice(templates), {}
        for keys, pool, makers in (("ab", floats, FLOATS), ("ij", integers, INTEGERS)):
            picks |= {key: pick(pool, makers) for key in keys if f"{{{key}}}" in template}
        if "{c}" in template:
            picks["c"] = pick(bools, BOOLS)
        if "{k}" in template:
            picks["k"] = rng.choice(floats) if rng.random() < 0.3 else f"({rng.choice(LITERALS)})"
        names.append(name := f"v{len(lines)}")
        lines.append(f"{name} = {template.format(**picks)}")
        if ".item()" in template or tainted.intersection(picks.values()):
            tainted.add(name)
            from_data.add(len(lines) + 1)

    results = []
    for _ in range(rng.randint(2, 6)):
        kinds = (FLOATS, floats), (INTEGERS, integers), (BOOLS, bools), (BRANCHES, floats)
        assign(*rng.choices((*kinds, (ITEMS, floats)), (10, 3, 1, 2.5, 1.2))[0])
    for _ in range(rng.randint(1, 2)):
        assign(OPS, results)
    numbers = [name for name in (*floats, *integers, *bools) if name.startswith("v")]
    results += rng.sample(numbers, rng.randint(0, min(2, len(numbers))))
    body = "\n    ".join([*lines, f"return {', '.join(results)},"])
    return Program(
        source=f"def program(x, n, held, s, t, box, step):\n    {body}\n",
        calls=[(*(value(rng) for _ in range(4)), rng.randint(2, 40)) for _ in range(4)],
        dtype=rng.choice((torch.float64, torch.float64, torch.float32)),
        requires_grad=rng.random() < 0.1 and "x // " not in body,  # eager has no derivative of it
        dynamic=True if rng.random() < 0.05 else None,
        from_data=from_data,
    )


def run(function, program, call):
    x = torch.tensor([-2.5, -0.3, 0.0, 1.0, 1.7], dtype=program.dtype)
    x.requires_grad_(program.requires_grad)
    held, s, t, boxed, step = call
    n = torch.tensor([-3, 0, 7, 2**24 + 1])
    results = function(x, n, torch.tensor(held, dtype=torch.float64), s, t, [boxed], step)
    tracked = [each for each in results if torch.is_tensor(each) and each.requires_grad]
    if not tracked:
        return results
    return (*results, *torch.autograd.grad(tracked, x, [torch.ones_like(y) for y in tracked]))


def is_in_dead_code(program, error):
    """Whether eager raised on an `.item()`, in a line that no result needs. No compiler runs it."""
    frames = traceback.extract_tb(error.__traceback__)
    failed = {frame.lineno for frame in frames if frame.filename.startswith("<program")}
    lines, needed = program.source.splitlines(), set()
    for number in range(len(lines), 1, -1):
        line = lines[number - 1].strip()
        if line.startswith("return") or line.split()[0] in needed:
            condition = re.search(" if (.*) else ", line)  # a compiler runs only one branch
            needed.update(re.findall(r"v\d+", condition[1] if condition else line))
            failed.discard(number)
    return bool(failed & program.from_data)


def compare(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        if torch.is_tensor(wanted):
            rtol = {torch.float64: 1e-11, torch.float32: 1e-5}.get(wanted.dtype, 0)
            tiny = torch.finfo(wanted.dtype).tiny if rtol else 0
            torch.testing.assert_close(got, wanted, rtol=rtol, atol=tiny, equal_nan=True)
        else:
            assert repr(got) == repr(wanted), f"{got!r} != {wanted!r}"


def check(seed, backend="aot_eager"):
    """Raise if program `seed` differs from eager. Return how many calls had results to compare."""
    program, compared = generate(seed), 0
    scope = {"math": math, "torch": torch, "F": F, "checkpoint": checkpoint, "scaled": scaled}
    function = function_of(program.source, seed, scope)
    if seed % 50 == 0:  # not each time, since torch's caches of fake results save time
        torch.compiler.reset()
    compiled = passes.compile(function, backend=backend, dynamic=program.dynamic)
    outcomes = []
    for call in program.calls:
        try:
            outcomes.append((call, run(function, program, call)))
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # see `raises`
            outcomes.append((call, error))
    # After an error Dynamo may give up on the function, and later calls would test nothing.
    outcomes.sort(key=lambda outcome: isinstance(outcome[1], Exception))
    for call, expected in outcomes:
        try:
            with torch._dynamo.config.patch(capture_scalar_outputs=True):
                if not isinstance(expected, Exception):
                    compare(run(compiled, program, call), expected)
                    compared += 1
                elif not is_in_dead_code(program, expected):
                    assert raises(compiled, program, call), f"eager raises {expected!r}"
                    break
        except Exception as error:
            settings = f"{program.dtype}, grad={program.requires_grad}, dynamic={program.dynamic}"
            where = f"seed {seed}, {settings}, (held, s, t, box, step) = {call}"
            raise AssertionError(f"{where}\n{program.source}{str(error)[:600]}") from error
    return compared


def raises(*args):
    try:
        run(*args)
    except Exception as error:
        # On torch 2.11, a `checkpoint` that raised keeps its hooks on while its frame lives.
        traceback.clear_frames(error.__traceback__)
        return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.compiler.reset()
    torch._dynamo.config.run_gc_after_compile = False
    gc.freeze()  # so that collections skip torch's modules
    failures = calls = 0
    for seed in range(options.seed, options.seed + options.programs):
        try:
            calls += check(seed, options.backend)
        except AssertionError as error:
            failures += 1
            print(error, end="\n\n", flush=True)
        if (seed + 1) % 50 == 0:
            print(f"up to seed {seed}: {failures} failures", flush=True)
    agree = options.programs - failures
    print(f"{agree} of {options.programs} programs agree with eager, in {calls} calls")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
