"""Vary each float argument in PyTorch's op_db, and tabulate which ones stay dynamic.

    python benchmarks/scalars_sweep.py --output docs/scalars-ops.md

Values and gradients are compared with eager. The exit status is 1 if any differs where stock
torch.compile gets them right. It needs `expecttest`.
"""

import argparse
import inspect
import logging
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing._internal.common_methods_invocations import op_db

from float8_scalar import passes

FACTORS = (1.0, 0.9, 0.7)
ROUTES = ("opaque", "decomposition", "rule")
Slot = int | str


def slots(sample: Any) -> Iterator[tuple[Slot, float]]:
    for slot, value in (*enumerate((sample.input, *sample.args)), *sample.kwargs.items()):
        if type(value) is float and 0 < abs(value) < float("inf"):
            yield slot, value


def program(op: Any, sample: Any, slot: Slot) -> Callable[[float], Any]:
    # Random ops come wrapped in a function that sets the seed, which Dynamo cannot trace.
    function = public_function(op.name) if is_random(op) else op.op
    args, kwargs = (sample.input, *sample.args), sample.kwargs

    def call(value: float) -> Any:
        if isinstance(slot, str):
            return function(*args, **{**kwargs, slot: value})
        return function(*args[:slot], value, *args[slot + 1 :], **kwargs)

    return call


def is_random(op: Any) -> bool:
    return inspect.isfunction(op.op) and "wrapper_set_seed" in op.op.__code__.co_names


def public_function(name: str) -> Any:
    found: Any = torch
    for part in name.split("."):
        found = getattr(found, part, None)
    return found or getattr(torch.Tensor, f"{name}_")


def with_gradient(result: Any, sample: Any) -> Any:
    inputs = [t for t in (sample.input, *sample.args) if torch.is_tensor(t) and t.requires_grad]
    if not (torch.is_tensor(result) and result.requires_grad and inputs):
        return result
    cotangent = torch.linspace(0.5, 1.5, result.numel()).reshape(result.shape).to(result.dtype)
    return result, torch.autograd.grad(result, inputs, cotangent, allow_unused=True)


def outcome(compiler: Any, op: Any, sample: Any, slot: Slot, value: float) -> str | None:
    """Return "dynamic", "recompiles", "fails" or "wrong"; None if eager refuses the values."""
    call, values = program(op, sample, slot), [value * factor for factor in FACTORS]
    try:
        expected = [with_gradient(call(v), sample) for v in values]
    except Exception:
        return None
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = compiler(call, backend=counter, fullgraph=True)
    try:
        results = [with_gradient(compiled(v), sample) for v in values]
    except Exception:
        return "fails"
    try:
        if not is_random(op):
            torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    except AssertionError:
        return "wrong"
    return "dynamic" if counter.frame_count < len(values) else "recompiles"


def sweep(only: list[str], samples: int) -> Iterator[tuple[str, Slot, str]]:
    for op in op_db:
        if (only and op.name not in only) or not op.supports_dtype(torch.float32, "cpu"):
            continue
        tracked, plain = cases(op, op.supports_autograd), cases(op, False)
        for slot, found in tracked.items():
            # Spread over the list, from its end: the first samples are often empty or 0-dim.
            chosen = found[:: -max(1, len(found) // samples)][:samples]
            # A call that needs no gradient may take another route.
            chosen += plain[slot][-1:] if op.supports_autograd else []
            outcomes = [verdict(op, *case) for case in chosen]
            order = ("wrong", "fails", "recompiles", "dynamic", "stock fails too")
            if (worst := next((each for each in order if each in outcomes), None)) == "dynamic":
                yield op.full_name, slot, route(op, *chosen[outcomes.index(worst)])
            elif worst is not None:
                yield op.full_name, slot, worst


def cases(op: Any, requires_grad: bool) -> dict[Slot, list[tuple[Any, Slot, float]]]:
    found = defaultdict(list)
    for sample in op.sample_inputs("cpu", torch.float32, requires_grad=requires_grad):
        for slot, value in slots(sample):
            found[slot].append((sample, slot, value))
    return found


def route(op: Any, sample: Any, slot: Slot, value: float) -> str:
    """Return the slowest route that a dynamic float takes."""
    report = passes.explain(program(op, sample, slot), value)
    taken = {each.route for each in report.routes if each.name == "value"}
    return next((name for name in ROUTES if name in taken), "rule")


def verdict(op: Any, *case: Any) -> str | None:
    ours = outcome(passes.compile, op, *case)
    if ours in ("fails", "wrong") and outcome(torch.compile, op, *case) == ours:
        return "stock fails too"
    return ours


def table(rows: list[tuple[str, Slot, str]]) -> str:
    by_op: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, slot, result in rows:
        by_op[name][result].append(f"`{slot}`" if isinstance(slot, str) else f"#{slot + 1}")
    dynamic = sum(result in ROUTES for _, _, result in rows)
    lines = [
        "# Which float arguments stay dynamic",
        "",
        "Written by `python benchmarks/scalars_sweep.py --output docs/scalars-ops.md`",
        f"on torch {torch.__version__}. It varies",
        "each float argument of the float32 samples in PyTorch's `op_db`, compiles with",
        "`fullgraph=True` and `aot_eager`, and compares values and gradients with eager. The",
        "values of random ops are not compared. `#2` is the second positional argument.",
        "",
        f"{dynamic} of {len(rows)} arguments, in {len(by_op)} ops, stay dynamic, by one of the",
        "three [routes](scalars.md#routes). Each stands under the route that it takes when a",
        "gradient is needed. An argument that recompiles still gives eager's result. The last",
        "column has those that fail, or differ from eager, under stock `torch.compile` as well.",
        "",
        "| Op | Rule | Decomposition | Opaque | Recompiles | Stock fails too |",
        "|---|---|---|---|---|---|",
    ]
    for name, results in sorted(by_op.items()):
        cells = (
            ", ".join(results[key]) for key in (*ROUTES[::-1], "recompiles", "stock fails too")
        )
        lines.append(f"| `{name}` | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="names in op_db; all by default")
    parser.add_argument("--samples", type=int, default=3, help="samples per argument")
    parser.add_argument("--output", type=Path, help="where to write the Markdown table")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    rows = []
    for row in sweep(options.ops, options.samples):
        print(*row, flush=True)
        rows.append(row)
    if options.output:
        options.output.write_text(table(rows))
    return any(result in ("wrong", "fails") for _, _, result in rows)


if __name__ == "__main__":
    sys.exit(main())
