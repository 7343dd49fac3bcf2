"""Conversions between a `Float8Tensor` and torchao's two float8 tensors.

torchao's training tensor divides its bytes by its scale; its inference tensor multiplies. A result
owns a copy of the bytes, since a write to shared bytes would leave the other's scale behind.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from float8_scalar.integrations.optional import require
from float8_scalar.tensor import Float8Tensor

_REMEDY = "call dequantize() and quantise that"


def from_torchao(t: Tensor) -> Float8Tensor:
    """Turn one of torchao's float8 tensors into a `Float8Tensor` with the same bytes.

    Args:
        t: torchao's `Float8TrainingTensor`, or its inference `Float8Tensor`.

    Returns:
        A copy with no gradient history. A training tensor's scale divides, so its reciprocal is
        taken, in float32.

    Raises:
        TypeError: `t` is neither.
        ValueError: Its scale does not divide its data into equal blocks.

    Example:
        >>> from float8_scalar.integrations import torchao
        >>> theirs = torchao.to_torchao(f8.quantize(torch.randn(4, 8), block=(1, None)))
        >>> torchao.from_torchao(theirs).block
        (1, None)
    """
    source: Any = t
    if _is_a(t, "torchao.float8", "Float8TrainingTensor"):
        scale = source._scale.detach().float().reciprocal()
        return _assembled(source._data, scale, t.dtype)
    if _is_a(t, "torchao.quantization", "Float8Tensor"):
        return _assembled(source.qdata, source.scale.detach(), t.dtype)
    raise TypeError(
        f"t is a {type(t).__module__}.{type(t).__name__}; accepted are torchao's "
        "Float8TrainingTensor and torchao.quantization.Float8Tensor"
    )


def _is_a(t: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(t, getattr(sys.modules[module], name))


def _assembled(qdata: Tensor, scale: Tensor, dtype: torch.dtype) -> Float8Tensor:
    """torchao dequantizes by the scale's shape alone, so `block_size` is not consulted."""
    if scale.numel() == 1:
        return Float8Tensor(qdata.detach().clone(), scale, dtype)
    counts = (1,) * (qdata.ndim - scale.ndim) + tuple(scale.shape)
    pairs = list(zip(qdata.shape, counts, strict=False))
    if len(counts) != qdata.ndim or any(count and size % count for size, count in pairs):
        raise ValueError(
            f"a scale of shape {tuple(scale.shape)} does not divide data of shape "
            f"{tuple(qdata.shape)} into equal blocks, so torchao cannot read this tensor either; "
            "quantise it again"
        )
    block = tuple(None if count == 1 else size // count if count else 1 for size, count in pairs)
    return Float8Tensor(qdata.detach().clone(), scale.reshape(counts), dtype, block)


def to_torchao(t: Float8Tensor, kind: str = "inference") -> Tensor:
    """Turn a `Float8Tensor` into one of torchao's tensors, with the same bytes.

    Args:
        t: The tensor.
        kind: "inference" for torchao's `Float8Tensor`, or "training" for `Float8TrainingTensor`.

    Returns:
        A copy with no gradient history.

    Raises:
        ImportError: The `torchao` extra is not installed.
        ValueError: torchao cannot represent it: float64, unequal blocks, or blocks in training.

    Example:
        >>> from float8_scalar.integrations import torchao
        >>> t = f8.quantize(torch.randn(4, 8), block=(1, None))
        >>> torch.equal(torchao.to_torchao(t).dequantize(), t.dequantize())
        True
    """
    if not isinstance(t, Float8Tensor):
        raise TypeError(f"t is a {type(t).__name__}; accepted is a float8_scalar.Float8Tensor")
    if kind not in ("inference", "training"):
        raise ValueError(f"kind is {kind!r}; accepted are 'inference' and 'training'")
    if t.dtype == torch.float64:
        raise ValueError("torchao cannot represent float64 scales; call float() first")
    return _for_inference(t) if kind == "inference" else _for_training(t)


def _for_inference(t: Float8Tensor) -> Tensor:
    cls = require("torchao.quantization", "torchao").Float8Tensor
    scale = t.scale.detach().clone() if t.block else t.scale.detach().clone().view([1] * t.ndim)
    extents = []
    for dim, (size, count) in enumerate(zip(t.shape, scale.shape, strict=True)):
        extent = size if count == 1 else (t.block or ())[dim] or size
        if count != 1 and (size % extent or t.block_offset[dim]):
            raise ValueError(
                f"torchao cannot represent unequal blocks: dimension {dim} has size {size}, block "
                f"{extent} and offset {t.block_offset[dim]}; {_REMEDY} with a block that divides it"
            )
        extents.append(extent)
    return cls(t.qdata.clone(), scale, block_size=extents, dtype=t.dtype)


def _for_training(t: Float8Tensor) -> Tensor:
    cls = require("torchao.float8", "torchao").Float8TrainingTensor
    scale, axis = t.scale.detach(), None
    if scale.numel() == 1:
        scale = scale.reshape(())
    elif scale.shape == (*t.shape[:-1], 1):
        axis = -1
    elif scale.shape == (1, *t.shape[1:]):
        axis = 0
    else:
        raise ValueError(
            f"torchao's training tensor cannot represent block {t.block}: it has one scale, or "
            f"scales along the first or last dimension; pass kind='inference', or {_REMEDY}"
        )
    return cls(t.qdata.clone(), scale.reciprocal(), t.dtype, None, axiswise_dim=axis)
