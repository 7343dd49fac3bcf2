"""AdamW in one pass on the C extension, over all parameters in one call."""

from array import array

import torch
from torch import Tensor

from float8_scalar.kernels.cpu import extension
from float8_scalar.kernels.generic.adamw_reference import FORMAT, Slot, moment_runs
from float8_scalar.kernels.ids import DTYPE_IDS
from float8_scalar.kernels.signatures import UNSUITED, AdamWSignature


def refusal(signature: AdamWSignature) -> str | None:
    if signature.gpu is not None or signature.device.type != "cpu":
        return UNSUITED
    if extension.native is None:
        return extension.NOT_BUILT
    is_known = signature.dtype in (*DTYPE_IDS, FORMAT) and signature.grad_dtype in DTYPE_IDS
    return None if is_known else "it has no float64"


def run(signature: AdamWSignature, slots: list[Slot], steps: Tensor, factors: Tensor) -> list[Slot]:
    table = array("q")  # rows of AdamWTensor in csrc/kernels.h
    for slot in slots:
        shape = slot.param.shape
        table.extend(map(Tensor.data_ptr, slot[:6]))
        table.extend((shape.numel(), *moment_runs(shape), shape[-1] if shape else 1))
        if slot.residual is None or slot.table is None:
            table.extend([0] * 6)
        else:
            old, new, height, width = slot.table
            table.extend(
                (*map(Tensor.data_ptr, (slot.residual, old, new)), height, width, old.shape[1])
            )
    dtype = torch.float32 if signature.dtype == FORMAT else signature.dtype  # codes have a residual
    extension.native.adamw(
        *(table.buffer_info()[0], len(slots), steps.data_ptr(), factors.data_ptr()),
        *(DTYPE_IDS[dtype], DTYPE_IDS[signature.grad_dtype], torch.get_num_threads()),
    )
    return slots
