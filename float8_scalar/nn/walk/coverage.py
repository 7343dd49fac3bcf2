"""Telling the user of the large weights that a call left in high precision."""

import re
import warnings
from collections.abc import Iterable

from torch import Tensor
from torch.nn import Module

from float8_scalar.nn.adapters import adapters
from float8_scalar.nn.walk.stacks import routers, stacked_experts
from float8_scalar.tensor import Float8Tensor

_LARGE = 0.05  # of the model's matrix weights, for one weight summed over the repeated blocks


def warn_of_large_weights(
    model: Module, reached: Iterable[Tensor] = (), excused: Iterable[Module] = ()
) -> None:
    """Name the large matrix weights that are neither float8 nor `reached`.

    The `excused` modules are those that the user left out, or has been told about. The warning
    points at the caller's caller.
    """
    done = set(map(id, reached))
    quiet = {id(p) for module in excused for p in module.parameters()}
    quiet |= {id(p) for m in routers(model) | adapters(model) for p in m.parameters(False)}
    stacks = {id(getattr(m, s.weight)) for _, m, found in stacked_experts(model) for s in found}
    total = covered = 0
    left: dict[str, int] = {}
    reasons: dict[str, str] = {}
    for name, p in model.named_parameters():
        if hasattr(p, "materialize") or sum(size > 1 for size in p.shape) < 2:
            continue
        total += p.numel()
        if id(p) in done or isinstance(p, Float8Tensor):
            covered += p.numel()
        elif id(p) not in quiet and not name.endswith("bias"):
            pattern = re.sub(r"(?<![^.])\d+(?=\.)", "*", name) if name.count(".") > 1 else name
            left[pattern] = left.get(pattern, 0) + p.numel()
            is_stack = id(p) in stacks
            reasons[pattern] = "experts that were not chosen" if is_stack else "no linear layer's"
    large = sorted((name for name in left if left[name] >= _LARGE * total), key=lambda n: -left[n])
    if large:
        names = ", ".join(f"{n} ({left[n] / total:.0%}, {reasons[n]})" for n in large)
        warnings.warn(
            f"float8 reached {covered / total:.0%} of the model's matrix weights; left in high "
            f"precision: {names}",
            stacklevel=3,
        )
