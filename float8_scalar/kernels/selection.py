"""The one place where a kernel is chosen from the table.

A kernel runs if the user allows it, if it does not refuse the call, and if on a GPU it has matched
the reference on a probe. Of those the first wins, or the fastest where all give the same bytes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from float8_scalar.kernels import restriction
from float8_scalar.kernels.checks import self_check
from float8_scalar.kernels.checks.self_check import Variant
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.signatures import UNSUITED

_MAX_SIGNATURES = 16384  # a model whose sizes keep changing would add them forever


class Kernel(NamedTuple):
    """An entry of the table."""

    name: str
    work: str
    refusal: Callable[[Any], str | None]  # why it cannot take a call with this signature
    run: Callable[..., Any]  # run(signature, *arguments)
    traceable: bool = False  # it is torch's own ops, which a graph may hold
    delegates: bool = False  # it only calls works that select in turn, so it needs no comparison
    # For a product: bind(signature, result's shape) gives a quicker `run` of (a, b, bias) alone.
    # That reads a contiguous `a` by its address, so `a` and the result may have any rank.
    # For an operand cast, bind(signature) gives the cast along rows of `x` alone, in the same way.
    bind: Callable[..., Callable[..., Any]] | None = None


class Choice(NamedTuple):
    """The kernel that a call takes, and why no earlier one does."""

    name: str
    reason: str


@dataclass(eq=False)
class Work:
    """A kind of call. Its kernels all take the same arguments."""

    name: str
    signature: Callable[[Any], Any]  # makes the signature from a plain tuple of its fields
    as_op: Callable[..., Any]  # records the call as a custom op, which selects when it runs
    size_class: Callable[[Any], Any]  # the signature of the probe that vouches for a signature
    probe: Callable[[Any], tuple[Any, ...]]  # arguments that have a size class's signature
    agree: Callable[[Any, Any, Any], bool]  # agree(signature, actual, expected)
    same_bytes: Callable[[Any], bool] = lambda signature: False  # then kernels may be timed
    compiles: Callable[[Any], bool] = lambda signature: True  # Inductor can take it as plain ops
    check: Callable[..., None] | None = None  # raises for bad arguments; once for each signature


# The kernel and signature, by work, restriction and signature. `bound.py` adds its bound kernels.
chosen: dict[Any, Any] = {}


def run(work: Work, fields: Any, *arguments: Any) -> Any:
    """`fields` may be a plain tuple: it equals the signature, and takes less time to make."""
    found = chosen.get((work, restriction.current, fields))
    if found is not None:
        kernel, signature = found
    else:
        if work.check is not None:
            work.check(*arguments)
        signature = work.signature(fields)
        kernel = select(work, signature)
        if signature.tracer == "graph" and not (kernel.traceable and work.compiles(signature)):
            return work.as_op(*arguments)
    try:
        result = kernel.run(signature, *arguments)
    except Exception as error:
        if signature.tracer or not _is_checked(kernel, signature):
            raise
        self_check.record_error(_variant(work, kernel, signature), error)
        chosen.clear()
        return run(work, signature, *arguments)
    for ran in restriction.records:
        ran.setdefault(work.name, set()).add(kernel.name)
    return result


def select(work: Work, signature: Any) -> Kernel:
    """The kernel for a call. Under a tracer, one that is not traceable stands for the custom op."""
    able, settled = [], signature.tracer is None
    timed = settled and signature.gpu is not None and work.same_bytes(signature)
    timed &= signature.device.type != "meta"
    for kernel, refusal in _refusals(work, signature):
        if refusal is None and _is_checked(kernel, signature):
            variant = _variant(work, kernel, signature)
            if variant not in self_check.faults and gpus.is_capturing(signature.device):
                settled = False
                continue
            if variant not in self_check.faults:
                self_check.compare(variant, partial(_matches, work, kernel, variant.size_class))
            refusal = self_check.faults[variant]
        if refusal is None:
            able.append(kernel)
            if not timed:
                break
    kernel = _fastest(work, signature, able)
    if settled:
        if len(chosen) >= _MAX_SIGNATURES:
            chosen.clear()
        chosen[work, restriction.current, signature] = kernel, signature
    return kernel


def explain(work: Work, signature: Any) -> Choice:
    """What `select` gives from what is known so far. Nothing runs, so the GPU may be absent."""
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


def _refusals(work: Work, signature: Any) -> Iterator[tuple[Kernel, str | None]]:
    from float8_scalar.kernels.table import KERNELS  # some of its kernels select in turn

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


def _is_checked(kernel: Kernel, signature: Any) -> bool:
    """A graph cannot fall back once it is built, so what it holds is compared while tracing."""
    if signature.gpu is None or signature.device.type == "meta":
        return False
    if kernel.name == restriction.REFERENCE or kernel.delegates:
        return False
    return signature.tracer is None or kernel.traceable


def _variant(work: Work, kernel: Kernel, signature: Any) -> Variant:
    size_class = work.size_class(signature)._replace(tracer=None)
    return Variant(signature.device, kernel.name, size_class)


def _matches(work: Work, kernel: Kernel, signature: Any) -> bool:
    *_, (reference, _) = _refusals(work, signature)
    actual = kernel.run(signature, *work.probe(signature))
    return work.agree(signature, actual, reference.run(signature, *work.probe(signature)))


def _fastest(work: Work, signature: Any, kernels: list[Kernel]) -> Kernel:
    """A kernel that could not be timed, as during a capture, gives way to the reference."""
    if len(kernels) == 1:
        return kernels[0]
    variants = {kernel: _variant(work, kernel, signature) for kernel in kernels}
    device, size_class = signature.device, variants[kernels[0]].size_class

    def measure() -> None:
        arguments = work.probe(size_class)
        for kernel, variant in variants.items():
            call = partial(kernel.run, size_class, *arguments)
            self_check.seconds[variant] = self_check.time_of(device, call)

    if not all(variant in self_check.seconds for variant in variants.values()):
        if gpus.is_capturing(device):
            return kernels[-1]
        self_check.in_own_thread(device, measure)
    return min(kernels, key=lambda kernel: self_check.seconds[variants[kernel]])
