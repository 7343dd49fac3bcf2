"""The first use of a kernel on a device: comparing it with the reference, and timing it."""

import time
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import torch

from float8_scalar.kernels import compat

T = TypeVar("T")
_SPIN_CYCLES = 4_000_000  # about 2 ms


class Variant(NamedTuple):
    """What one comparison vouches for."""

    device: torch.device
    kernel: str
    size_class: Hashable


faults: dict[Variant, str | None] = {}  # None if the variant matched the reference
seconds: dict[Variant, float] = {}


def record_fault(variant: Variant, why: str) -> None:
    warned = any(known[:2] == variant[:2] and fault for known, fault in list(faults.items()))
    faults[variant] = why
    if not warned:
        warnings.warn(
            f"float8_scalar's {variant.kernel} kernel {why} on {variant.device}; a slower one "
            f"stands in. Please report this, with the variant: {variant.size_class}",
            RuntimeWarning,
            stacklevel=2,
        )


def warn_of_capture(variant: Variant) -> None:
    warnings.warn(
        f"float8_scalar's {variant.kernel} kernel met a new size inside a CUDA graph's capture, "
        "where it cannot be checked, so a slower one is captured; run each size once beforehand",
        RuntimeWarning,
        stacklevel=2,
    )


def record_error(variant: Variant, error: Exception) -> None:
    """Triton and cuBLAS fail with many unrelated types. These two are not the kernel's fault."""
    if isinstance(error, (torch.OutOfMemoryError, Warning)):
        raise error
    record_fault(variant, f"failed to build or run ({type(error).__name__}: {error})")


def in_own_thread(device: torch.device, function: Callable[[], T]) -> T:
    """`function()` on real tensors, unseen by the caller's tracers, dispatch modes and autocast."""
    with ThreadPoolExecutor(1) as thread:
        if device.type == "cuda":
            thread.submit(torch.cuda.set_device, device).result()
        return thread.submit(function).result()


def compare(variant: Variant, matches: Callable[[], bool]) -> None:
    try:
        matched = in_own_thread(variant.device, matches)
    except Exception as error:
        return record_error(variant, error)
    if not matched:
        return record_fault(variant, "does not match the reference")
    faults[variant] = None


def time_of(device: torch.device, function: Callable[[], object]) -> float:
    """The best of a few runs, in seconds of the device's own clock."""
    function()
    return min((_on_gpu if device.type == "cuda" else _on_cpu)(function) for _ in range(3))


def _on_cpu(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _on_gpu(function: Callable[[], object]) -> float:
    """The GPU spins while the host queues the work, so that it never waits for the host."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    compat.spin(_SPIN_CYCLES)
    start.record()
    function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
