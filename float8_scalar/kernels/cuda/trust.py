"""Lets a kernel run on a card only after it has matched the reference there."""

import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Variant(NamedTuple):
    """What one comparison vouches for."""

    device: torch.device
    kernel: str
    details: Hashable


# None if the variant may run, else why not.
verdicts: dict[Variant, str | None] = {}


def _refuse(variant: Variant, why: str) -> None:
    warned = any(known[:2] == variant[:2] and fault for known, fault in list(verdicts.items()))
    verdicts[variant] = why
    if not warned:
        warnings.warn(
            f"float8_scalar's {variant.kernel} kernel {why} on {variant.device}; a slower one "
            f"stands in. Please report this, with the variant: {variant.details}",
            RuntimeWarning,
            stacklevel=2,
        )


def _attempt(variant: Variant, run: Callable[[], T]) -> T | None:
    try:
        return run()
    except (torch.OutOfMemoryError, Warning):
        raise
    except Exception as error:  # Triton and cuBLAS fail with many unrelated types
        _refuse(variant, f"failed to build or run ({type(error).__name__}: {error})")
        return None


def compare(device: torch.device, matches: Callable[[], bool]) -> bool:
    """`matches()` on real tensors, unseen by the caller's tracers, dispatch modes and autocast.

    Those all belong to a thread, so it gets one of its own.
    """
    with ThreadPoolExecutor(1) as thread:
        if device.type == "cuda":
            thread.submit(torch.cuda.set_device, device).result()
        return thread.submit(matches).result()


def is_trusted(variant: Variant, matches: Callable[[], bool]) -> bool:
    """Whether the variant may run. `matches` is asked once."""
    device = variant.device
    if variant not in verdicts:
        if device.type == "meta":
            return True
        # A comparison syncs with the host, which a capture forbids.
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        matched = _attempt(variant, lambda: compare(device, matches))
        if matched:
            verdicts[variant] = None
        elif matched is not None:
            _refuse(variant, "does not match the reference")
    return verdicts[variant] is None


def run_if_trusted(variant: Variant, matches: Callable[[], bool], run: Callable[[], T]) -> T | None:
    """`run()`, or None when the caller must fall back."""
    return _attempt(variant, run) if is_trusted(variant, matches) else None


def launch(kernel: Any, programs: int, x: Tensor, *arguments: Any, **constants: Any) -> None:
    """Run a Triton kernel on the device of `x`, its first argument."""
    with torch.cuda.device_of(x):
        kernel[(programs,)](x, *arguments, **constants)
