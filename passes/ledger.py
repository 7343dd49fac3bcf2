"""The program's arithmetic on floats, kept as Python source for one compilation.

sympy takes floats for real numbers: it reorders and cancels terms, and knows no NaN or signed
zero. So it never sees this arithmetic. Each step is a line here, and to torch it is a bare symbol.
Guards, and the numbers that a graph needs, come from running these lines in Python.
"""

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from . import compat
from .spelling import is_exactly

PYTHON = "Python code"  # who pins a number, if no op does
_VARIABLE = re.compile(r"\bn\d+\b")


@dataclasses.dataclass(eq=False)
class Line:
    """One number of the program: an input, an integer of torch's, or a step of arithmetic."""

    name: str
    number: Any  # the symbolic value that Dynamo holds
    value: Any  # what it is in this call, or None if tensor data decides it
    source: str | None = None  # of a step
    reads: tuple["Line", ...] = ()
    call: tuple[Any, Any] | None = None  # a step's function and arguments
    own: bool = True  # False if torch has an expression for it, and so can use it as a size
    changed: bool = False  # whether it was seen to change
    int_or_float: bool = False  # as `max(1, s)` is, which torch takes for a float
    tensor: Any = None  # the traced tensor that an input was read from


@dataclasses.dataclass(frozen=True)
class Condition:
    """Something that must hold of a line for the graph to be right."""

    line: Line
    source: str
    pins: bool = False
    op: str | None = None  # who asked. None if the pass did, for a check that eager makes too
    reason: str = ""
    stack: Any = None


class Ledger:
    """The lines and conditions of one compilation."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.lines: list[Line] = []
        self.steps: dict[str, Line] = {}  # by source
        self.conditions: list[Condition] = []
        # Calls that were traced with a float's present value, and that no graph has claimed yet.
        self.unclaimed: dict[int, list[Line]] = {}
        self.tickets = itertools.count()
        self.routes: list[tuple[Line, str, str, Any]] = []  # a line, its route, an op and its stack
        self.asker: tuple[str | None, str, Any] | None = None

    def add(self, number: Any, value: Any, **fields: Any) -> Line:
        line = Line(f"n{len(self.lines)}", number, value, **fields)
        self.lines.append(line)
        number.node.float8_scalar_line = line
        return line

    def require(self, line: Line, source: str) -> None:
        self.conditions.append(Condition(line, source))

    def require_type(self, line: Line) -> None:
        """Hold a number that is an int for some values, and a float for others, to one type."""
        if line.int_or_float:
            self.require(line, f"isinstance({line.name}, {type(line.value).__name__})")

    def pin(self, line: Line) -> Any:
        """Return the value of a line, which the graph now holds for."""
        op, reason, stack = self.asker or (PYTHON, "", None)
        stack = stack or compat.user_stack()
        source = is_exactly(line.name, line.value)
        self.conditions.append(Condition(line, source, True, op, reason, stack))
        self.require_type(line)
        return line.value

    def is_pinned(self, line: Line) -> bool:
        return any(each.pins and each.line is line for each in self.conditions)

    @contextlib.contextmanager
    def asking(self, op: str | None, reason: str = "", stack: Any = None) -> Iterator[None]:
        """Say who is to blame for what the block pins."""
        previous, self.asker = self.asker, (op, reason, stack)
        try:
            yield
        finally:
            self.asker = previous

    def take_over_guards(self) -> None:
        """Pin each number of ours that torch has guarded on, and take it out of that guard."""
        ours = {s: x for x in self.lines if x.own for s in compat.symbols_of(x.number)}
        guards = []
        for guard in self.env.guards:
            found = [s for s in guard.expr.free_symbols if s in ours and ours[s].value is not None]
            for symbol in found:
                self.pin(ours[symbol])
            rest = guard.expr.xreplace({s: self.env.backed_var_to_val[s] for s in found})
            if rest.free_symbols or not found:
                guards.append(guard._replace(expr=rest))
        self.env.guards[:] = guards

    def guard(self) -> str | None:
        """Return one expression over the frame's variables, which is true if the graph holds."""
        with self.asking(None):
            for line in itertools.chain.from_iterable(self.unclaimed.values()):
                self.pin(line)
        self.take_over_guards()
        checks: dict[Line, dict[str, None]] = {}
        for condition in self.conditions:
            checks.setdefault(condition.line, {})[condition.source] = None
        # In the program's order, so that nothing is computed past a branch that went the other way.
        # No call on a line may appear twice: Dynamo would hoist it above the line's assignment.
        parts = []
        for line, source in self._sources(checks, {}, self.origin):
            parts += [f"({line.name} := {source}) is not None", *checks.get(line, ())]
        return " and ".join(filter(None, parts)) or None

    def origin(self, symbol: Any) -> str:
        """Return where Dynamo read a symbol, such as `L['self'].eps`."""
        return self.env.var_to_sources[symbol][0].name

    def statements(
        self, results: Iterable[Line], given: Mapping[Line, str], symbols: Mapping[Any, str]
    ) -> list[str]:
        """Return assignments that compute `results`, from the sources of some lines and symbols."""

        def read(symbol: Any) -> str:
            if symbol not in symbols:
                raise NotImplementedError(f"{symbol} is not at hand")
            return symbols[symbol]

        return [f"{x.name} = {source}" for x, source in self._sources(results, given, read)]

    def _sources(
        self, results: Iterable[Line], given: Mapping[Line, str], read: Callable[[Any], str]
    ) -> Iterator[tuple[Line, str]]:
        needed = ancestors(results, given)
        for line in filter(needed.__contains__, self.lines):
            if line in given or line.source is not None:
                yield line, given.get(line) or str(line.source)
            else:
                yield line, compat.python_source(line.number, read, original=line.own)

    def describe(self, source: str, rename: Callable[[str], str], depth: int = 4) -> str:
        """Return `source` in terms of the program's variables, for people to read."""

        def expand(found: re.Match[str]) -> str:
            line = self.lines[int(found[0][1:])]
            if line.source is not None:
                inner = self.describe(line.source, rename, depth - 1) if depth else "..."
                return inner if found[0] == source or inner.endswith(")") else f"({inner})"
            return compat.python_source(line.number, lambda s: rename(self.origin(s)), line.own)

        return _VARIABLE.sub(expand, source)


def ancestors(lines: Iterable[Line], stop: Any = ()) -> set[Line]:
    """Return `lines` and all that they read, but look no further than a line in `stop`."""
    found = set(pending := list(lines))
    while pending:
        if (line := pending.pop()) not in stop:
            pending += set(line.reads) - found
            found.update(line.reads)
    return found


def define(parameters: str, body: list[str], **scope: Any) -> Callable[..., Any]:
    """Return the function with these statements."""
    scope["math"] = math
    source = "\n    ".join([f"def arithmetic({parameters}):", *body])
    exec(compile(source, "<arithmetic on floats>", "exec"), scope)
    return scope["arithmetic"]


def ledger_of(env: Any) -> Ledger:
    if not hasattr(env, "float8_scalar_ledger"):
        env.float8_scalar_ledger = Ledger(env)
    return env.float8_scalar_ledger


def line_of(number: Any) -> Line | None:
    """Return the line of a symbolic number that follows from a float, or that is one."""
    line = getattr(getattr(number, "node", None), "float8_scalar_line", None)
    return line if line is not None and (line.own or line.source is not None) else None


def is_own(number: Any) -> bool:
    """Whether only the ledger knows what a number stands for."""
    return (line := line_of(number)) is not None and line.own
