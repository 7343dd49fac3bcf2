"""Fake tensors, and the subclasses and storages that they stand for."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch

from . import private


def forget_constant(fake: Any) -> None:
    """Make a fake tensor, and its views, drop the value that Dynamo would read with no guard."""
    if getattr(fake, "constant", None) is not None:
        fake.fake_mode.fake_tensor_converter.invalidate_constant_aliases(fake.constant)
        fake.constant = None


def forget_stale_item(fake: Any) -> None:
    """torch keeps the symbol of a float64 input's `.item()`, even after a write to the input."""
    memo = getattr(fake, "item_memo", None)
    is_backed = memo is not None and memo.node.hint is not None
    if is_backed and not fake.is_inference() and fake._version:
        fake.item_memo = None


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a traced tensor is strided, and neither a subclass nor wrapped by `torch.func`."""
    wrappers = private.is_traceable_wrapper_subclass, private.is_functorch_wrapped_tensor
    return not any(wraps(tensor) for wraps in wrappers) and tensor.layout == torch.strided


@contextlib.contextmanager
def quiet_fake_errors() -> Iterator[None]:
    """Fake tensors log each error, also those that a trial expects."""
    logger = logging.getLogger(private.FakeTensorMode.__module__)
    previous, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = previous


def inner_tensors(subclass: Any) -> dict[str, torch.Tensor]:
    parts = {name: getattr(subclass, name) for name in subclass.__tensor_flatten__()[0]}
    return {name: part for name, part in parts.items() if isinstance(part, torch.Tensor)}


def was_written(fake: torch.Tensor) -> bool:
    """Inference tensors count no writes, so any of them may have been."""
    return fake.is_inference() or fake._version > 0
