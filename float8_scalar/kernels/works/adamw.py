"""The work of one AdamW step on many parameters, whose moments are float8."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from float8_scalar.blocks import WHOLE, Grid
from float8_scalar.cast import cast_on
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import compat, reference
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.entries import Work
from float8_scalar.kernels.generic import residuals
from float8_scalar.kernels.generic.adamw_reference import (
    BLOCK,
    Slot,
    encode_moments,
    moment_grid,
    moment_runs,
)
from float8_scalar.kernels.scaled import Scaled, tensors_of
from float8_scalar.kernels.selection import run
from float8_scalar.kernels.signatures import AdamWSignature
from float8_scalar.kernels.works.custom_ops import OpArgument, define, flatten_grid, unflatten_grid

# In learning rates. A float8 weight's scale leaves room for a step of this size, beyond which it
# saturates. With the default betas, no step can pass 7.3.
_LARGEST_STEP = 32


def adamw_step(slots: Sequence[Slot], steps: Sequence[Tensor], settings: Tensor) -> None:
    """Update the parameters, moments and step counts in place. All are on one device.

    `settings` is float64: the learning rate, both betas, eps, weight decay and the gradient's sign.
    """
    if compat.tracer_of(settings, *steps, *(x for slot in slots for x in slot[:8])) != "graph":
        return _step(slots, steps, settings)
    coded = [slot for slot in slots if slot.residual is not None]
    columns = [[slot[i] for slot in slots] for i in range(6)]
    grids = [number for slot in coded for number in flatten_grid(slot.grid or _whole(slot))]
    _op(*columns, [x.residual for x in coded], [x.scale for x in coded], grids, [*steps], settings)


def _whole(slot: Slot) -> Grid:
    return (WHOLE,) * slot.param.ndim


def _op_kernel(*arguments: OpArgument) -> None:
    """The residuals, scales and grids are those of the parameters that are codes, in order."""
    *columns, kept, scales, grids, steps, settings = arguments
    slots, coded, numbers = [], zip(kept, scales, strict=True), iter(grids)
    for slot in itertools.starmap(Slot, zip(*columns, strict=True)):
        if slot.param.dtype == residuals.FORMAT:
            grid = unflatten_grid([*itertools.islice(numbers, 2 * slot.param.ndim)])
            residual, scale = next(coded)
            slot = slot._replace(residual=residual, scale=scale, grid=grid if scale.ndim else None)
        slots.append(slot)
    _step(slots, steps, settings)


def _step(slots: Sequence[Slot], steps: Sequence[Tensor], settings: Tensor) -> None:
    """A kernel works on its parameters at once, so those that share memory take turns."""
    start = 0
    for end in [*_overlapping([slot.param for slot in slots]), len(slots)]:
        _step_together(slots[start:end], steps[start:end], settings)
        start = end


def _overlapping(params: Sequence[Tensor]) -> list[int]:
    """Positions at which to cut `params`, so that no piece has two whose memory may overlap."""
    spans = sorted(
        (param.data_ptr(), _bytes_spanned(param), position)
        for position, param in enumerate(params)
        if param.numel() and not param.is_meta and compat.is_untraced(param)
    )
    cuts, reach, owner = set(), 0, 0
    for start, length, position in spans:
        if start < reach:
            cuts |= {owner, position}
        if start + length > reach:
            reach, owner = start + length, position
    return sorted(cuts - {0})


def _bytes_spanned(x: Tensor) -> int:
    if x.is_contiguous():
        return x.nbytes
    return x.itemsize * (1 + sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True)))


def _step_together(slots: Sequence[Slot], steps: Sequence[Tensor], settings: Tensor) -> None:
    device, gpu = settings.device, gpus.gpu_at(settings.device)
    batches = defaultdict(list)
    for slot, step in zip(slots, steps, strict=True):
        if slot.scale is not None and slot.param.numel():
            slot = _with_table(slot, settings[0] * _LARGEST_STEP)
        kind = compat.tracer_of(*slot[:6]), slot.param.dtype, slot.grad.dtype
        layout = (False, 0) if gpu is None else (_is_regular(slot), _scale_width(slot))
        if slot.scale is None or slot.table is not None:
            batches[AdamWSignature(device, gpu, *kind, *layout)].append((slot, step))
    compat.add_to_each(list(steps), 1)
    for signature, batch in batches.items():
        counts = torch.stack([step for _, step in batch])
        factors = step_factors(settings, counts).to(scale_dtype(signature.dtype))
        # The kernels walk memory in order. The state is dense already.
        dense = [Slot(slot[0].contiguous(), slot[1].contiguous(), *slot[2:]) for slot, _ in batch]
        run(ADAMW, signature, dense, counts, factors)
        for (slot, _), updated in zip(batch, dense, strict=True):
            if updated.param is not slot.param:
                slot.param.copy_(updated.param)


def _with_table(slot: Slot, room: Tensor) -> Slot:
    """The parameter gets its new scale at once. The table keeps the old one for the kernel."""
    assert slot.scale is not None
    weight = Scaled(slot.param, slot.scale.clone(), slot.grid)
    slot.scale.copy_(scale := residuals.next_scale(weight, room))
    return slot._replace(table=residuals.scale_table(weight, scale))


def _scale_width(slot: Slot) -> int:
    return 0 if slot.table is None or slot.table.new.shape[1] == 1 else slot.table.width


def _is_regular(slot: Slot) -> bool:
    shape = slot.param.shape
    length, block = moment_runs(shape)
    aligned = not any(x.data_ptr() % 16 for x in tensors_of(slot.param, slot.grad, slot.residual))
    return aligned and block == BLOCK and length == shape[-1] and length % 16 == 0


def step_factors(settings: Tensor, steps: Tensor) -> Tensor:
    """For each step count, the seven numbers that `adamw_reference.update` multiplies by."""
    lr, beta1, beta2, eps, decay, sign = settings.unbind()
    correction = (1 - beta2**steps).sqrt()
    factors = [beta1, (1 - beta1) * sign, beta2.sqrt(), (1 - beta2).sqrt()]
    factors += [1 - lr * decay, lr * correction / (1 - beta1**steps), eps * correction]
    return torch.stack(torch.broadcast_tensors(*factors), 1)


def _probe(signature: AdamWSignature) -> tuple[list[Slot], Tensor, Tensor]:
    shapes = [(40, 384), (272,), (9, 576)] if signature.is_regular else [(9, 200), (5, 20, 9), ()]
    is_coded = signature.dtype == residuals.FORMAT
    shapes = [shape or (1,) for shape in shapes] if is_coded else shapes
    slots, device = [], signature.device
    for shape in shapes:
        param, grad, mean, rms = (probes.normal(shape, seed) for seed in range(4))
        grad.view(-1)[300:302] = math.inf
        rms = rms.abs() + 0.1
        rms.view(-1)[200::500] = 1e7  # these blocks are folded
        stored = encode_moments(mean, rms, moment_grid(shape), 0.5, rms.new_zeros(()))
        moments = [x for moment in stored for x in moment[:2]]
        tensors = param.to(signature.dtype), grad.to(signature.grad_dtype), *moments
        slot = Slot(*(tensor.to(device) for tensor in tensors))  # type: ignore[arg-type]
        slots.append(_coded(slot, param, signature) if is_coded else slot)
    steps = torch.tensor([1, 7, 1000], device=device)
    settings = torch.tensor([0.1, 0.9, 0.99, 1e-8, 0.1, 1], dtype=torch.float64, device=device)
    return slots, steps, step_factors(settings, steps).float()


def _coded(slot: Slot, values: Tensor, signature: AdamWSignature) -> Slot:
    grid = (*[(3, 0)] * (values.ndim - 1), (signature.scale_width or None, 0))
    weight = reference.quantize(values, cast_on(residuals.FORMAT, grid, "pow2"))
    parts = weight.qdata, residuals.residual_of(values, weight), weight.scale
    codes, residual, scale = (x.to(signature.device) for x in parts)
    slot = slot._replace(param=codes, residual=residual, scale=scale, grid=grid)
    return _with_table(slot, scale.new_ones(()))


def _values(slot: Slot) -> Tensor:
    if slot.residual is None or slot.scale is None:
        return slot.param
    return residuals.precise(Scaled(slot.param, slot.scale, slot.grid), slot.residual)


def _agree(signature: AdamWSignature, actual: list[Slot], expected: list[Slot]) -> bool:
    """A GPU's square root and division are approximate, which now and then flips a rounding."""
    for got, wanted in zip(actual, expected, strict=True):
        step = max(torch.finfo(signature.dtype).eps, 1e-5)
        step, floor = (
            (step, 1e-5) if got.scale is None else (2.0**-11, got.scale.max().item() / 512)
        )
        if not torch.allclose(_values(got), _values(wanted), step, floor, equal_nan=True):
            return False
        for ours, theirs in zip(got.moments(), wanted.moments(), strict=True):
            flipped = ours.qdata.float().nan_to_num() != theirs.qdata.float().nan_to_num()
            if not probes.within_one_code(ours, theirs) or flipped.sum() > 1 + flipped.numel() / 50:
                return False
    return True


_op = define(
    "adamw_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] means, Tensor(c!)[] mean_scales, "
    "Tensor(d!)[] rms, Tensor(e!)[] rms_scales, Tensor(f!)[] residuals, Tensor(g!)[] scales, "
    "int[] grids, Tensor(h!)[] steps, Tensor settings) -> ()",
    _op_kernel,
    lambda *_: None,
)
ADAMW = Work("AdamW", AdamWSignature._make, _op, lambda signature: signature, _probe, _agree)
