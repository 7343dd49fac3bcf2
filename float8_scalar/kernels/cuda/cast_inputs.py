"""What the Triton casts share on the host: which inputs they take, and how those are passed."""

from typing import Any

import torch
from torch import Tensor

from float8_scalar.kernels.computed import ACTIVATIONS, Matrix
from float8_scalar.kernels.cuda.launching import triton_refusal
from float8_scalar.kernels.ids import DTYPE_IDS, FORMAT_IDS, OP_IDS, RULE_IDS
from float8_scalar.kernels.scaled import Scaled
from float8_scalar.kernels.signatures import OperandSignature

FUSES_IN_INDUCTOR = "Inductor fuses this cast with its neighbours, which moves no more bytes"


def input_refusal(signature: OperandSignature) -> str | None:
    if refusal := triton_refusal(signature):
        return refusal
    if signature.dtype not in DTYPE_IDS or "fixed float64" in (e.scaling for e in signature.casts):
        return "it has no float64"
    if 0 in signature.shape:
        return "the matrix is empty"
    if signature.op is not None and any(strides[1] != 1 for strides in signature.strides or ()):
        return "the inputs of a fused cast must have adjacent columns"
    return None


def input_constants(signature: OperandSignature) -> dict[str, int]:
    activation, format = signature.activation, signature.input_format
    return {
        "OP": OP_IDS[signature.op],
        "ACTIVATION": 0 if activation is None else ACTIVATIONS.index(activation),
        "INPUT_FORMAT": -1 if format is None else FORMAT_IDS[format],
    }


def rule_id(signature: OperandSignature, rule: str) -> int:
    """An exact quotient of an inexact activation would only cost registers."""
    return RULE_IDS["loose amax" if rule == "amax" and signature.activation else rule]


def input_argument(signature: OperandSignature, x: Matrix) -> tuple[object, ...]:
    """The `source` of triton_inputs.py: each tensor, followed by its strides."""
    if isinstance(x, Tensor):
        return x, *signature.strides[0]
    tensors: list[Any] = [x.gate, x.up]
    if isinstance(x.gate, Scaled) and isinstance(x.up, Scaled):
        assert signature.gpu is not None
        native = signature.gpu.has_native_upcast(x.gate.qdata.dtype)
        tensors = [t for q, s, _ in tensors for t in (q if native else q.view(torch.uint8), s)]
    pairs = zip([*tensors, x.grad], signature.strides, strict=False)
    return tuple(item for tensor, strides in pairs for item in (tensor, strides[0]))
