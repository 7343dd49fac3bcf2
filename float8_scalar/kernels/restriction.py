"""`use_kernels`: the user's say in which kernels run."""

import os
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from float8_scalar import compat
from float8_scalar.kernels.entries import KERNELS, R
from float8_scalar.kernels.fingerprint import FINGERPRINT

VARIABLE = "FLOAT8_SCALAR_KERNELS"
REFERENCE = "reference"

# Names joined by commas. It is not per thread, because backward runs in threads of its own.
current = os.environ.get(VARIABLE, "")
records: list[dict[str, set[str]]] = []


def compile_key() -> str:
    """What a compiled graph depends on beside its inputs. Dynamo guards on what this reads."""
    return FINGERPRINT + current


def _patterns(text: str) -> list[str]:
    return text.replace(",", " ").split()


def check(text: str, known: Iterable[str], where: str) -> None:
    names = list(dict.fromkeys(known))
    for pattern in _patterns(text):
        if pattern == f"-{REFERENCE}":
            raise ValueError(f"{where} has {pattern!r}, but no other kernel takes every call")
        if not any(fnmatchcase(name, pattern.removeprefix("-")) for name in names):
            raise ValueError(
                f"{where} has {pattern!r}, which names no kernel; accepted are {', '.join(names)}"
            )


def allows(name: str) -> bool:
    patterns = _patterns(current)
    wanted = [pattern for pattern in patterns if not pattern.startswith("-")] or ["*"]
    avoided = any(fnmatchcase(f"-{name}", p) for p in patterns if p.startswith("-"))
    return name == REFERENCE or (not avoided and any(fnmatchcase(name, p) for p in wanted))


class use_kernels:
    """A context that restricts the choice of kernels, in eager and compiled code.

    Args:
        *names: The kernels that may run, as `describe` names them. A leading "-" avoids one
            instead, and "*" matches any text. "reference" takes whatever the others cannot. With
            no name, the restriction stays as it is.

    Returns:
        On entry, a dict that gathers the names of the kernels that run, by kind of work. A kernel
        that a compiled graph holds as torch's own ops counts when it is traced.

    Raises:
        ValueError: A name matches no kernel.

    The restriction holds for every thread, and replaces that of an outer context or of the
    environment variable FLOAT8_SCALAR_KERNELS. Compiled code compiles again when it changes.

    Example:
        >>> with f8.use_kernels("reference") as ran:
        ...     t = f8.quantize(torch.ones(4))
        >>> ran
        {'cast': {'reference'}}
    """

    def __init__(self, *names: str) -> None:
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"use_kernels got {names!r}; pass each name as a string of its own")
        self._text = ",".join(names)
        self._outer: list[tuple[str, dict[str, set[str]]]] = []
        check(self._text, (kernel.name for kernel in KERNELS), "use_kernels")

    @compat.not_compiled
    def __enter__(self) -> dict[str, set[str]]:
        global current
        ran: dict[str, set[str]] = {}
        self._outer.append((current, ran))
        records.append(ran)
        current = self._text or current
        return ran

    @compat.not_compiled
    def __exit__(self, *_: object) -> None:
        global current
        current, ran = self._outer.pop()
        records[:] = [each for each in records if each is not ran]


def run_portably(function: Callable[..., R], *args: object) -> R:
    """An exported graph must run without this library, so it gets kernels of torch's own ops."""
    with use_kernels(*{k.name: None for k in KERNELS if k.traceable and allows(k.name)}):
        return function(*args)
