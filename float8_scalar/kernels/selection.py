"""The one place where a kernel is chosen from the table.

A kernel runs if the user allows it, if it does not refuse the call, and if on a GPU it has matched
the reference on a probe. Of those the first wins, unless timing shows a rival to be faster. Where
all give the same bytes, all are rivals.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8_scalar.kernels import compat, restriction
from float8_scalar.kernels.checks import self_check
from float8_scalar.kernels.checks.self_check import Variant
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.entries import KERNELS, Fields, Kernel, R, S, Work
from float8_scalar.kernels.signatures import UNSUITED

_MAX_SIGNATURES = 16384  # a model whose sizes keep changing would add them forever
_MAX_BOUND = 8  # for one key
_MARGIN = 0.9  # of the first kernel's time: a rival must beat it, so that noise seldom decides


class Choice(NamedTuple):
    """The kernel that a call takes, and why no earlier one does."""

    name: str
    reason: str


# The kernel and signature, by work, restriction and fields. `keep` adds bound kernels.
chosen: dict[Hashable, Any] = {}


def run(work: Work[S, R], fields: Fields, *arguments: object) -> R:
    """Run the call on the best kernel for it."""
    key = work, restriction.current, fields
    found = chosen.get(key)
    if found is not None:
        kernel, signature = found
    else:
        if work.check is not None:
            work.check(*arguments)
        signature = work.signature(fields)
        kernel, is_settled = _select(work, signature)
        if signature.tracer == "graph" and not (kernel.traceable and work.compiles(signature)):
            return work.as_op(*arguments)
        if is_settled:
            if len(chosen) >= _MAX_SIGNATURES:
                chosen.clear()
            chosen[key] = kernel, signature
    try:
        result = kernel.run(signature, *arguments)
    except Exception as error:
        if signature.tracer or not _is_checked(kernel, signature):
            raise
        self_check.record_error(_variant(work, kernel, signature), error)
        chosen.clear()
        return run(work, fields, *arguments)
    for ran in restriction.records:
        ran.setdefault(work.name, set()).add(kernel.name)
    return result


def settled(work: Work[S, R], fields: Fields) -> tuple[Kernel[S, R], S] | None:
    """The kernel that `run` has taken for these fields and will take again, and their signature."""
    return None if restriction.records else chosen.get((work, restriction.current, fields))


def keep(key: Hashable, tensors: Sequence[Tensor], bound: Callable[..., object]) -> None:
    """Keep a kernel that is bound to one signature, as working that out takes longer than a launch.
    It must follow from `key` and the layouts of `tensors`, and their number from `key` alone."""
    if (is_alike := compat.guard_of(tensors))(*tensors):
        key = restriction.current, key
        chosen[key] = [(is_alike, bound), *chosen.get(key, ())][:_MAX_BOUND]


def recall(key: Hashable, tensors: Sequence[Tensor]) -> Callable[..., Any] | None:
    """What `keep` has for a call like this one."""
    if restriction.records or compat.count_dispatch_modes():
        return None
    try:
        kept = chosen.get((restriction.current, key), ())
    except TypeError:  # a symbolic size has no hash
        return None
    for is_alike, bound in kept:
        if is_alike(*tensors):
            return bound
    return None


def _select(work: Work[S, R], signature: S) -> tuple[Kernel[S, R], bool]:
    """The kernel for a call, and whether later calls would get the same. Under a tracer, one that
    is not traceable stands for the custom op."""
    able: list[Kernel[S, R]] = []
    is_settled = signature.tracer is None
    all_race = signature.gpu is not None and work.same_bytes(signature)
    rivals_race = not torch.are_deterministic_algorithms_enabled() and work.timed_size(signature)
    is_timed = is_settled and signature.device.type != "meta" and (all_race or rivals_race)
    for kernel, refusal in _refusals(work, signature):
        if able and not (kernel.rival or all_race):
            continue
        if refusal is None and _is_checked(kernel, signature):
            variant = _variant(work, kernel, signature)
            if variant not in self_check.faults and gpus.is_capturing(signature.device):
                if not able:
                    self_check.warn_of_capture(variant)
                is_settled = False
                continue
            if variant not in self_check.faults:
                self_check.compare(
                    variant, partial(_matches, work, kernel, work.size_class(signature))
                )
            refusal = self_check.faults[variant]
        if refusal is None:
            able.append(kernel)
            if not is_timed:
                break
    return _fastest(work, signature, able), is_settled


def explain(work: Work[S, R], signature: S) -> Choice:
    """What `run` takes, from what is known so far. Nothing runs, so the GPU may be absent."""
    reasons = []
    for kernel, refusal in _refusals(work, signature):
        if refusal is None and _is_checked(kernel, signature):
            fault = self_check.faults.get(_variant(work, kernel, signature))
            refusal = fault and f"it {fault}"
        if refusal is None:
            break
        if refusal != UNSUITED:
            reasons.append(f"not {kernel.name}: {refusal}")
    return Choice(kernel.name, "; ".join(reasons) or "the first choice")


def _refusals(work: Work[S, R], signature: S) -> Iterator[tuple[Kernel, str | None]]:
    if restriction.current:
        restriction.check(restriction.current, (k.name for k in KERNELS), restriction.VARIABLE)
    for kernel in KERNELS:
        if kernel.work == work.name:
            refusal = kernel.refusal(signature)
            if refusal is None and not restriction.allows(kernel.name):
                refusal = f"use_kernels or {restriction.VARIABLE} leaves it out"
            if refusal is None and signature.tracer == "transform" and not kernel.traceable:
                refusal = "vmap and other libraries' subclasses know only torch's own ops"
            yield kernel, refusal


def _is_checked(kernel: Kernel[S, R], signature: S) -> bool:
    """A graph cannot fall back once it is built, so what it holds is compared while tracing. On a
    CPU, only rivals have instructions that the tests may never have met."""
    if (signature.gpu is None and not kernel.rival) or signature.device.type == "meta":
        return False
    if kernel.name == restriction.REFERENCE or kernel.delegates:
        return False
    return signature.tracer is None or kernel.traceable


def _variant(work: Work[S, R], kernel: Kernel[S, R], signature: S) -> Variant:
    size_class = work.size_class(signature)._replace(tracer=None)
    return Variant(signature.device, kernel.name, size_class)


def _matches(work: Work[S, R], kernel: Kernel[S, R], signature: S) -> bool:
    *_, (reference, _) = _refusals(work, signature)
    # Both come first: a probe's values follow the count of checks, which a kernel's parts raise.
    given, same = work.probe(signature), work.probe(signature)
    return work.agree(signature, kernel.run(signature, *given), reference.run(signature, *same))


def _fastest(work: Work[S, R], signature: S, kernels: list[Kernel]) -> Kernel:
    """During a capture nothing can be timed, and then the first wins."""
    if len(kernels) == 1:
        return kernels[0]
    size = work.timed_size(signature) or work.size_class(signature)
    variants = [Variant(signature.device, kernel.name, size) for kernel in kernels]

    def measure() -> None:
        arguments = work.probe(size)
        for kernel, variant in zip(kernels, variants, strict=True):
            if kernel.refusal(size) is not None:
                self_check.seconds[variant] = math.inf
            elif variant not in self_check.seconds:
                call = partial(kernel.run, size, *arguments)
                self_check.seconds[variant] = self_check.time_of(signature.device, call)

    if not all(variant in self_check.seconds for variant in variants):
        if gpus.is_capturing(signature.device):
            return kernels[0]
        self_check.in_own_thread(signature.device, measure)
    first, *others = (self_check.seconds[variant] for variant in variants)
    times = [first * (1 if work.same_bytes(signature) else _MARGIN), *others]
    return kernels[times.index(min(times))]
