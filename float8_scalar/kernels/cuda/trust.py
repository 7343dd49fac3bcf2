"""Lets a kernel run on a card only after it has matched the reference there."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# (device, kernel, variant) -> None if the kernel may run, else why not.
verdicts: dict[tuple[torch.device, str, Hashable], str | None] = {}


def _refuse(key: tuple[torch.device, str, Hashable], why: str) -> None:
    verdicts[key] = why
    warnings.warn(
        f"float8_scalar's {key[1]} kernel {why} on {key[0]}; a slower one stands in. "
        f"Please report this, with the variant: {key[2]}",
        RuntimeWarning,
        stacklevel=2,
    )


def run_if_trusted(
    kernel: str, variant: Hashable, x: Tensor, matches: Callable[[], bool], run: Callable[[], T]
) -> T | None:
    """`run()`, or None when the caller must fall back. `matches` is asked once per variant."""
    key = (x.device, kernel, variant)
    try:
        if key not in verdicts:
            # A comparison syncs with the host, which a capture forbids.
            if x.is_cuda and torch.cuda.is_current_stream_capturing():
                return None
            if matches():
                verdicts[key] = None
            else:
                _refuse(key, "does not match the reference")
        return run() if verdicts[key] is None else None
    except (torch.OutOfMemoryError, Warning):
        raise
    except Exception as error:  # Triton and cuBLAS fail with many unrelated types
        _refuse(key, f"failed to build or run ({type(error).__name__}: {error})")
        return None


def launch(kernel: Any, programs: int, x: Tensor, *arguments: Any, **constants: Any) -> None:
    """Run a Triton kernel on the device of `x`, its first argument."""
    with torch.cuda.device_of(x):
        kernel[(programs,)](x, *arguments, **constants)
