"""Timing and tables for the benchmarks."""

import math
import time
from collections.abc import Callable, Mapping

import torch

Work = Callable[[], object]
SPAN = 0.02  # each sample repeats its work for at least this many seconds
LONG = 10.0  # a work that takes more seconds than this is timed once


def _seconds_per_call(work: Work, calls: int, on_gpu: bool) -> float:
    if on_gpu:
        torch.cuda.synchronize()
    # On one thread, the processor's time leaves out whatever else the machine is running.
    clock = time.thread_time if not on_gpu and torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    for _ in range(calls):
        work()
    if on_gpu:
        torch.cuda.synchronize()
    return (clock() - start) / calls


def race(works: Mapping[str, Work], rounds: int = 7, on_gpu: bool = False) -> dict[str, float]:
    """Each work's best time in milliseconds. They take turns, so that other load hits all alike."""
    calls, best = {}, {}
    for name, work in works.items():
        work()
        if (seconds := _seconds_per_call(work, 1, on_gpu)) > LONG:
            best[name] = 1e3 * seconds
        else:
            calls[name], best[name] = math.ceil(SPAN / _seconds_per_call(work, 1, on_gpu)), math.inf
    for _ in range(rounds):
        for name, count in calls.items():
            best[name] = min(best[name], 1e3 * _seconds_per_call(works[name], count, on_gpu))
    return best


def table(title: str, *columns: str) -> None:
    """Start a Markdown table."""
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    shown = ("-" if c is None else f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells)
    print("| " + " | ".join(shown) + " |", flush=True)


def ratio(times: Mapping[str, float], over: str, under: str) -> str | None:
    return f"{times[over] / times[under]:.2f}x" if over in times and under in times else None
