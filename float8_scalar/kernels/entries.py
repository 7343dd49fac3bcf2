"""What the table is made of: works, which are kinds of call, and the kernels that do them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from float8_scalar.kernels.signatures import Signature

S = TypeVar("S", bound=Signature)
R = TypeVar("R")

Fields = tuple[object, ...]  # a signature as a plain tuple, which takes less time to make


@dataclass(frozen=True, eq=False)
class Kernel(Generic[S, R]):
    """An entry of the table."""

    name: str
    work: str
    refusal: Callable[[S], str | None]  # why it cannot take a call with this signature
    run: Callable[..., R]  # run(signature, *arguments)
    traceable: bool = False  # it is torch's own ops, which a graph may hold
    delegates: bool = False  # it only calls works that select in turn, so it needs no comparison
    rival: bool = False  # it may beat an earlier kernel, so the two are timed
    # For one signature, a quicker `run`. It reads a contiguous input by its address, so that may
    # have any rank. An operand cast has bind(signature), which gives a function of the arguments.
    # A product has bind(signature, the result's shape), which gives a function of (a, b, bias).
    bind: Callable[..., Callable[..., R]] | None = None


@dataclass(eq=False)
class Work(Generic[S, R]):
    """A kind of call. Its kernels all take the same arguments, and give an `R`."""

    name: str
    signature: Callable[[Fields], S]
    as_op: Callable[..., R]  # records the call as a custom op, which selects when it runs
    size_class: Callable[[S], S]  # the signature of the probe that vouches for a signature
    probe: Callable[[S], tuple[object, ...]]  # arguments that have a size class's signature
    agree: Callable[[S, R, R], bool]  # agree(signature, actual, expected)
    # Whether its kernels give the same bytes. Then on a GPU, all of them are timed.
    same_bytes: Callable[[S], bool] = lambda signature: False
    timed_size: Callable[[S], S | None] = lambda signature: None  # that of a race among rivals
    compiles: Callable[[S], bool] = lambda signature: True  # Inductor can take it as plain ops
    check: Callable[..., None] | None = None  # raises for bad arguments; once for each signature


# `table.py` fills this. Some kernels select in turn, so selection cannot import the table.
KERNELS: list[Kernel[Any, Any]] = []
