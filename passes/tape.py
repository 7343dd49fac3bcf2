"""The program's arithmetic on floats, kept as Python source for one compilation.

sympy takes floats for real numbers: it reorders and cancels terms, and knows no NaN or signed
zero. So it never sees this arithmetic. Each step is a tape entry, and to torch a bare symbol.
Guards, and the scalars that a graph needs, come from running these entries in Python.
"""

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from torch import Tensor

from .codegen import equality_guard
from .compat import private
from .compat.kinds import Args, Function, Number, ShapeEnv, Stack, Symbol, Symbolic
from .compat.symbolic import python_source, symbols_of

T = TypeVar("T")
CALL_ID = "float8_scalar_call_id"  # a key of `meta`, for `Tape.pending_calls`
PYTHON = "Python code"  # who specialises a scalar, if no op does
_VARIABLE = re.compile(r"\bn\d+\b")


@dataclasses.dataclass(eq=False)
class Entry:
    """One scalar of the program: an input, an integer of torch's, or a step of arithmetic."""

    name: str
    scalar: Symbolic  # the symbolic value that Dynamo holds
    value: Any  # what it is in this call, or None if tensor data decides it
    source: str | None = None  # of a step
    operands: tuple["Entry", ...] = ()
    call: tuple[Function, Args] | None = None  # a step's function and arguments
    bare: bool = True  # torch sees only a symbol, and no expression that could serve as a size
    changed: bool = False  # whether it was seen to change
    int_or_float: bool = False  # as `max(1, s)` is, which torch takes for a float
    tensor: Tensor | None = None  # the traced tensor that an input was read from


@dataclasses.dataclass(frozen=True)
class Guard:
    """Something that must hold of an entry for the graph to be right."""

    entry: Entry
    source: str
    specialises: bool = False
    op: str | None = None  # who asked. None if the pass did, for a check that eager makes too
    reason: str = ""
    stack: Stack = None


class Tape:
    """The entries and guards of one compilation."""

    def __init__(self, env: ShapeEnv) -> None:
        self.env = env
        self.entries: list[Entry] = []
        self.steps: dict[str, Entry] = {}  # by source
        self.guards: list[Guard] = []
        # Calls that were traced with a float's present value, and that no graph has claimed yet.
        self.pending_calls: dict[int, list[Entry]] = {}
        self.call_ids = itertools.count()
        self.routes: list[tuple[Entry, str, str, Stack]] = []  # with a route, an op, its stack
        self.blamed: tuple[str | None, str, Stack] | None = None

    def add(self, scalar: Any, value: Number | None, **fields: Any) -> Entry:
        entry = Entry(f"n{len(self.entries)}", scalar, value, **fields)
        self.entries.append(entry)
        scalar.node.float8_scalar_entry = entry
        return entry

    def add_guard(self, entry: Entry, source: str) -> None:
        self.guards.append(Guard(entry, source))

    def guard_type(self, entry: Entry) -> None:
        """Hold a scalar that is an int for some values, and a float for others, to one type."""
        if entry.int_or_float:
            self.add_guard(entry, f"isinstance({entry.name}, {type(entry.value).__name__})")

    def specialise(self, entry: Entry) -> Number:
        """Return the value of an entry, which the graph now holds for."""
        op, reason, stack = self.blamed or (PYTHON, "", None)
        stack = stack or private.TracingContext.extract_stack()
        source = equality_guard(entry.name, entry.value)
        self.guards.append(Guard(entry, source, True, op, reason, stack))
        self.guard_type(entry)
        return entry.value

    def is_specialised(self, entry: Entry) -> bool:
        return any(each.specialises and each.entry is entry for each in self.guards)

    @contextlib.contextmanager
    def blaming(self, op: str | None, reason: str = "", stack: Stack = None) -> Iterator[None]:
        """Say who is to blame for what the block specialises."""
        previous, self.blamed = self.blamed, (op, reason, stack)
        try:
            yield
        finally:
            self.blamed = previous

    def take_over_guards(self) -> None:
        """Specialise each bare symbol that torch has guarded on, and take it out of that guard."""
        ours = {s: x for x in self.entries if x.bare for s in symbols_of(x.scalar)}
        guards = []
        for guard in self.env.guards:
            found = [s for s in guard.expr.free_symbols if s in ours and ours[s].value is not None]
            for symbol in found:
                self.specialise(ours[symbol])
            rest = guard.expr.xreplace({s: self.env.backed_var_to_val[s] for s in found})
            if rest.free_symbols or not found:
                guards.append(guard._replace(expr=rest))
        self.env.guards[:] = guards

    def guard_source(self) -> str | None:
        """Return one expression over the frame's variables, which is true if the graph holds."""
        with self.blaming(None):
            for entry in itertools.chain.from_iterable(self.pending_calls.values()):
                self.specialise(entry)
        self.take_over_guards()
        checks: dict[Entry, dict[str, None]] = {}
        for guard in self.guards:
            checks.setdefault(guard.entry, {})[guard.source] = None
        # In the program's order, so that nothing is computed past a branch that went the other way.
        # No call on an entry may appear twice: Dynamo would hoist it above the entry's assignment.
        parts = []
        for entry, source in self._sources(checks, {}, self.origin):
            parts += [f"({entry.name} := {source}) is not None", *checks.get(entry, ())]
        return " and ".join(filter(None, parts)) or None

    def origin(self, symbol: Symbol) -> str:
        """Return where Dynamo read a symbol, such as `L['self'].eps`."""
        return self.env.var_to_sources[symbol][0].name

    def statements(
        self, results: Iterable[Entry], given: Mapping[Entry, str], symbols: Mapping[Symbol, str]
    ) -> list[str]:
        """Return assignments that compute `results`, given source for some entries and symbols."""

        def read(symbol: Symbol) -> str:
            if symbol not in symbols:
                raise NotImplementedError(f"{symbol} is not at hand")
            return symbols[symbol]

        return [f"{x.name} = {source}" for x, source in self._sources(results, given, read)]

    def _sources(
        self, results: Iterable[Entry], given: Mapping[Entry, str], read: Callable[[Symbol], str]
    ) -> Iterator[tuple[Entry, str]]:
        needed = ancestors(results, given)
        for entry in filter(needed.__contains__, self.entries):
            if entry in given or entry.source is not None:
                yield entry, given.get(entry) or str(entry.source)
            else:
                yield entry, python_source(entry.scalar, read, original=entry.bare)

    def describe(self, source: str, rename: Callable[[str], str], depth: int = 4) -> str:
        """Return `source` in terms of the program's variables, for people to read."""

        def expand(found: re.Match[str]) -> str:
            entry = self.entries[int(found[0][1:])]
            if entry.source is not None:
                inner = self.describe(entry.source, rename, depth - 1) if depth else "..."
                return inner if found[0] == source or inner.endswith(")") else f"({inner})"
            return python_source(entry.scalar, lambda s: rename(self.origin(s)), entry.bare)

        return _VARIABLE.sub(expand, source)


def ancestors(entries: Iterable[Entry], stop: Container[Entry] = ()) -> set[Entry]:
    """Return `entries` and all that they read, but look no further than an entry in `stop`."""
    return set(reachable(entries, lambda entry: () if entry in stop else entry.operands))


def define(parameters: str, body: list[str], **scope: Any) -> Function:
    """Return the function with these statements."""
    scope["math"] = math
    source = "\n    ".join([f"def arithmetic({parameters}):", *body])
    exec(compile(source, "<arithmetic on floats>", "exec"), scope)
    return scope["arithmetic"]


def tape_of(env: Any) -> Tape:
    if not hasattr(env, "float8_scalar_tape"):
        env.float8_scalar_tape = Tape(env)
    return env.float8_scalar_tape


def entry_of(scalar: Any) -> Entry | None:
    """Return the entry of a symbolic scalar that follows from a float, or that is one."""
    entry = getattr(getattr(scalar, "node", None), "float8_scalar_entry", None)
    return entry if entry is not None and (entry.bare or entry.source is not None) else None


def is_bare_symbol(scalar: Any) -> bool:
    """Whether only the tape knows what a scalar stands for."""
    return (entry := entry_of(scalar)) is not None and entry.bare


def reachable(roots: Iterable[T], inputs: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yield `roots` and all that they depend on, once each and without recursion."""
    pending, seen = list(roots), set()
    while pending:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            yield each
            pending += inputs(each)
