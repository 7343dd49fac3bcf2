"""Time the scalar pass beside stock torch.compile, under Inductor.

    python benchmarks/scalars.py [optimizer] [compile] [call]

Compile caches are off for every timed compilation, after one that pays the start-up costs.
Times are CPU time, or wall time on a GPU.
"""

import argparse
import itertools
import logging
import os
import time
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from float8_scalar import passes

COMPILERS: dict[str, Any] = {"stock": torch.compile, "ours": passes.compile}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def clock() -> float:
    """Return CPU time, with the C++ compiler's, so that other processes matter less."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
        return time.perf_counter()
    children = os.times()
    return time.process_time() + children.children_user + children.children_system


def timed(work: Callable[[], Any]) -> float:
    start = clock()
    work()
    return clock() - start


def report(title: str, times: dict[str, float], unit: str = "s") -> None:
    stock, ours = times["stock"], times["ours"]
    print(f"{title}: stock {stock:.2f} {unit}, ours {ours:.2f} {unit}, ratio {ours / stock:.2f}")


def scheduled_steps(compiler: Any) -> float:
    torch.compiler.reset()
    counters.clear()
    parameters = [torch.nn.Parameter(torch.randn(64, 64, device=DEVICE)) for _ in range(4)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(parameters, foreach=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    step = compiler(optimizer.step)
    with fresh_cache():
        seconds = timed(lambda: [(step(), scheduler.step()) for _ in range(100)])
    print(f"  {compiler.__module__}: {counters['stats']['unique_graphs']} graphs")
    return seconds


def optimizer() -> None:
    times = {name: scheduled_steps(compiler) for name, compiler in COMPILERS.items()}
    report("100 scheduled foreach-AdamW steps, with compilation", times)


def block(x: torch.Tensor, w: torch.Tensor, s: float) -> torch.Tensor:
    for _ in range(4):
        x = x + F.gelu(F.layer_norm(x, (64,)) @ w) * s
    return F.softmax(x / (1 + s), -1)


def one_graph(compiler: Any) -> float:
    torch.compiler.reset()
    x, w = torch.randn(32, 64, device=DEVICE), torch.randn(64, 64, device=DEVICE)
    # With dynamic=True, stock too treats the float as changing in its first graph.
    with fresh_cache():
        return timed(lambda: compiler(block, dynamic=True)(x, w, 0.5))


def compile_time(repeats: int = 3) -> None:
    runs = [{name: one_graph(c) for name, c in COMPILERS.items()} for _ in range(repeats)]
    report("compiling one graph", {name: min(run[name] for run in runs) for name in COMPILERS})


def scale(x: torch.Tensor, floats: list[float]) -> torch.Tensor:
    for value in floats:
        x = x * value + 1
    return x


def decay(x: torch.Tensor, floats: list[float]) -> torch.Tensor:
    for value in floats:
        x = x * (1 - value) + 1
    return x


def call_time(program: Any, count: int, calls: int = 20, repeats: int = 500) -> None:
    x, floats = torch.randn(256, device=DEVICE), [1 / (i + 2) for i in range(count)]
    loops = {}
    for name, compiler in COMPILERS.items():
        # Each compiler gets its own code object, so that neither checks the other's guards.
        function = compiler(types.FunctionType(program.__code__.replace(co_name=name), globals()))
        for factor in (0.5, 0.7, 1.0):
            function(x, [value * factor for value in floats])
        loops[name] = lambda function=function: [function(x, floats) for _ in range(calls)]
    runs = [{name: timed(loop) for name, loop in loops.items()} for _ in range(repeats)]
    times = {name: min(run[name] for run in runs) / calls * 1e6 for name in loops}
    report(f"a steady-state call of {program.__name__} with {count} float(s)", times, "us")


def calls() -> None:
    for program, count in itertools.product((scale, decay), (1, 20)):
        torch.compiler.reset()
        call_time(program, count)


def main() -> None:
    parts = {"optimizer": optimizer, "compile": compile_time, "call": calls}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown part {sorted(unknown)}; choose from {list(parts)}")
    torch._inductor.config.compile_threads = 1  # a pool's time would not be counted
    logging.disable(logging.WARNING)
    print(f"torch {torch.__version__} on {DEVICE}, {torch.get_num_threads()} thread(s)")
    one_graph(torch.compile)
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
