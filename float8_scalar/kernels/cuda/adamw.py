"""AdamW in one pass on Triton, over many parameters in each launch."""

import torch
from torch import Tensor

from float8_scalar.kernels.cuda import launching
from float8_scalar.kernels.generic import residuals
from float8_scalar.kernels.generic.adamw_reference import DROPPED_BITS, FORMAT, Slot, moment_runs
from float8_scalar.kernels.ids import DTYPE_IDS
from float8_scalar.kernels.signatures import AdamWSignature

# The addresses travel as arguments, not in a table: a copy from the host could not be captured.
TENSORS_PER_LAUNCH = 8
_DROPPED = DROPPED_BITS | {FORMAT: residuals.DROPPED}


def refusal(signature: AdamWSignature) -> str | None:
    is_known = signature.dtype in (*DTYPE_IDS, FORMAT) and signature.grad_dtype in DTYPE_IDS
    return launching.triton_refusal(signature) or (None if is_known else "it has no float64")


def _unspecialized(number: int) -> int:
    """Triton builds a kernel for each mix of ones and multiples of 16 among its integers."""
    return 2 * number + 3


def run(signature: AdamWSignature, slots: list[Slot], steps: Tensor, factors: Tensor) -> list[Slot]:
    assert signature.gpu is not None
    native = signature.gpu.has_native_cast(FORMAT)
    width, blocks_per_program = (128, 16) if signature.is_regular else (256, 2)
    for first in range(0, len(slots), TENSORS_PER_LAUNCH):
        entries: list[tuple[object, ...]] = []
        programs = 0
        for slot in slots[first : first + TENSORS_PER_LAUNCH]:
            param, grad, *state = slot[:6]
            length, block = (max(each, 1) for each in moment_runs(param.shape))
            sizes = programs, state[1].numel() * (param.numel() > 0), length, block
            numbers = map(_unspecialized, (*sizes, param.shape[-1] if param.ndim else 1))
            if not native:
                state[::2] = [moment.view(torch.uint8) for moment in state[::2]]
            coded: tuple[object, ...] = ()
            if slot.table is not None:
                old, new, height, _ = slot.table
                param = param if native else param.view(torch.uint8)
                coded = slot.residual, old, new, *map(_unspecialized, (height, old.shape[1]))
            entries.append((param, grad, *state, *numbers, *coded))
            programs += -(-sizes[1] // blocks_per_program)
        unused = (*entries[0][:6], _unspecialized(programs), *entries[0][7:])
        entries += [unused] * (TENSORS_PER_LAUNCH - len(entries))
        launching.launch(
            *(launching.triton_kernel("triton_adamw", "adamw_blocks"), signature.device, programs),
            *(tuple(entries), steps, factors, _unspecialized(first)),
            DROPPED=_DROPPED.get(signature.dtype, 0),
            SCALE_WIDTH=signature.scale_width,
            NATIVE=native,
            REGULAR=signature.is_regular,
            BLOCKS=blocks_per_program,
            WIDTH=width,
            num_warps=4,
        )
    return slots
