"""`explain`: which floats of a function still cause a recompile, and why."""

import dataclasses
import re
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch.fx import GraphModule

from .backend import SWITCH, Backend
from .compat import dynamo, private, symbolic
from .compat.kinds import Function, Stack
from .tape import PYTHON, Entry, Guard, Tape, ancestors, tape_of

_NOWHERE = "a line inside torch"
_SHAPE_OPS = ("getitem", "view", "reshape", "narrow", "topk", "zeros", "ones", "empty", "arange")
_REMEDIES = {
    "interpolate": "Pass size= in place of scale_factor=, and keep to a few sizes.",
    "flex_attention": "Multiply the query by the float, and pass scale=1.0.",
    **dict.fromkeys(_SHAPE_OPS, "Keep the shape fixed and apply a mask, or keep to a few sizes."),
}
_AS_TENSOR = "Write this step with tensor arithmetic on torch.tensor(value), or keep it constant."
_BRANCH = (
    "For a branch, compute both sides and select with torch.where(torch.tensor(value) > limit, a, "
    "b). For a Python function, call torch's on torch.tensor(value, dtype=torch.float64)."
)
_READ_BY_TORCH = "it is a NumPy float or a 0-dim tensor, and its value is read as a constant"
_AS_FLOAT = "Pass float(value), from outside the compiled function."
_UNTRACED = "Dynamo made no graph of this call, so no float was examined."
_OTHER_CAUSES = "For integers, shapes and other causes, run with TORCH_LOGS=recompiles."


@dataclasses.dataclass(frozen=True)
class Finding:
    """One place that needs the value of a float at compile time, and so recompiles.

    `name` is the program's name for the float, and `op` needs it at `source`, a file and line.
    `reason` says why, and `remedy` what to write in its place.
    """

    name: str
    op: str
    source: str
    reason: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.name} in {self.op}: {self.reason}\n  at {self.source}\n  {self.remedy}"


@dataclasses.dataclass(frozen=True)
class Route:
    """How the float called `name` reaches `op` at `source`, a file and line.

    `route` is "rule" or "decomposition" if it is a tensor in code that can be fused, "opaque" if
    the op runs as in eager and reads it at run time, and "specialised" if it is a constant.
    """

    name: str
    op: str
    source: str
    route: str

    def __str__(self) -> str:
        return f"{self.name} in {self.op}: {self.route}, at {self.source}"


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `explain` found. `print` gives all of it.

    Attributes:
        findings: A `Finding` for each place at which a float recompiles.
        dynamic: The names of the other floats, which are free to change.
        graphs: How many graphs were examined.
        routes: A `Route` for each float and each op that it reaches, once it changes.

    Example:
        >>> report = f8.passes.explain(lambda x, s: x * s, torch.ones(2), 0.5)
        >>> [(each.name, each.op, each.route) for each in report.routes]
        [('s', 'mul', 'rule')]
    """

    findings: tuple[Finding, ...]
    dynamic: tuple[str, ...]
    graphs: int
    routes: tuple[Route, ...] = ()

    def __str__(self) -> str:
        clear = "No float causes a recompile." if self.graphs else _UNTRACED
        lines = [str(finding) for finding in self.findings] or [clear]
        if self.dynamic:
            lines.append(f"Free to change: {', '.join(self.dynamic)}")
        if self.routes:
            lines += ["Routes:", *(f"  {route}" for route in self.routes)]
        return "\n".join([*lines, _OTHER_CAUSES])


class _ExplainBackend(Backend):
    all_floats_dynamic = True

    def __init__(self) -> None:
        super().__init__("aot_eager")
        self.findings: list[Finding] = []
        self.routes: list[Route] = []
        self.names: list[str] = []
        self.codes: list[CodeType] = []

    def specialised_all(self, code: CodeType, error: str) -> None:
        source = f"{code.co_filename}:{code.co_firstlineno}"
        reason = f"it cannot be traced with a changing float: {error}"
        self.findings.append(Finding("every float", code.co_name, source, reason, _AS_TENSOR))

    def rewrite_and_compile(
        self, module: GraphModule, example_inputs: Sequence[object], inner: Function
    ) -> Function:
        tape = tape_of(dynamo.shape_env())
        self.codes.append(private.InstructionTranslator.current_tx().f_code)
        compiled = super().rewrite_and_compile(module, example_inputs, inner)
        self.names += _names(tape, tape.entries)
        for entry, route, op, stack in tape.routes:
            self.routes += [Route(n, op, _source(stack), route) for n in _names(tape, [entry])]
        for guard in tape.guards:
            findings = list(_findings(tape, guard))
            self.findings += findings
            if guard.op != PYTHON:
                self.routes += [Route(f.name, f.op, f.source, "specialised") for f in findings]
        self.findings += _hidden_floats(tape)
        return compiled


def explain(fn: Function, /, *args: Any, **kwargs: object) -> Explanation:
    """Call `fn` once, and report each float that would cause a recompile if it changed.

    The call is real, so its side effects happen. All graphs compiled earlier are dropped.

    Args:
        fn: A function or module, compiled or not.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.

    Returns:
        An `Explanation` to print, or to read by `findings`, `dynamic`, `routes` and `graphs`.

    Raises:
        RuntimeError: The pass is switched off, or cannot run on this torch.

    Example:
        >>> report = f8.passes.explain(lambda x, s, t: x * s if t > 0 else x, torch.ones(2), .5, .1)
        >>> [finding.name for finding in report.findings], report.dynamic
        (['t'], ('s',))
    """
    inspector = _ExplainBackend()
    if not inspector.enabled():
        raise RuntimeError(
            f"the scalar pass is off, so there is nothing to explain. Unset {SWITCH}, or use a "
            "torch version that the pass supports."
        )
    # Dynamo no longer looks at a frame that has reached its recompile limit.
    torch.compiler.reset()
    limits = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
    try:
        with private.config.patch(**limits):
            torch.compile(dynamo.uncompiled(fn), backend=inspector.prepare())(*args, **kwargs)
    finally:
        # These graphs would count against the function's recompile limit.
        for code in inspector.codes:
            private.reset_code(code)
    findings = _merged(inspector.findings)
    fixed = {finding.name for finding in findings}
    dynamic = tuple(name for name in dict.fromkeys(inspector.names) if name not in fixed)
    routes = tuple(dict.fromkeys(inspector.routes))
    return Explanation(findings, dynamic, len(inspector.codes), routes)


def _merged(findings: list[Finding]) -> tuple[Finding, ...]:
    """Dynamo may ask for a value on behalf of an op. That is one finding, which knows its line."""
    sources = {f.name: f.source for f in findings if f.source != _NOWHERE}
    placed = [
        dataclasses.replace(f, source=sources.get(f.name, _NOWHERE)) if f.source == _NOWHERE else f
        for f in findings
    ]
    ops = {(f.name, f.source) for f in placed if f.op != PYTHON}
    kept = (f for f in placed if f.op != PYTHON or (f.name, f.source) not in ops)
    return tuple({(f.name, f.op, f.source): f for f in kept}.values())


def _findings(tape: Tape, guard: Guard) -> Iterator[Finding]:
    if guard.op is None:
        return
    holds = f"the graph holds only while {tape.describe(guard.source, _variable_name)}"
    remedy = _BRANCH if guard.op == PYTHON else _REMEDIES.get(guard.op, _AS_TENSOR)
    for name in _names(tape, [guard.entry]):
        yield Finding(name, guard.op, _source(guard.stack), guard.reason or holds, remedy)


def _hidden_floats(tape: Tape) -> Iterator[Finding]:
    """Dynamo takes a NumPy float for a tensor, whose value torch may read behind the tape."""
    ours = {symbol for entry in tape.entries for symbol in symbolic.symbols_of(entry.scalar)}
    for guard in tape.env.guards:
        for symbol in filter(symbolic.is_float_symbol, guard.expr.free_symbols - ours):
            name, source = _variable_name(tape.origin(symbol)), guard.sloc.maybe_user_loc
            yield Finding(name, PYTHON, source or _NOWHERE, _READ_BY_TORCH, _AS_FLOAT)


def _names(tape: Tape, entries: list[Entry]) -> list[str]:
    """Return the names of the input floats behind some lines."""
    behind = ancestors(entries)
    inputs = [x for x in tape.entries if x in behind and x.bare and x.source is None]
    return [tape.describe(x.name, _variable_name) for x in inputs if x.value is not None]


def _source(stack: Stack) -> str:
    """Return the user's innermost line, from a stack or from the text of one."""
    if isinstance(stack, list):
        frames = [(frame.filename, frame.lineno, frame.line or "") for frame in stack]
    else:
        frames = re.findall(r'File "(.*)", line (\d+), in .*\n(.*)', stack or "")
    sources = [f"{file}:{line}: {code.strip()}" for file, line, code in frames]
    own = [source for source in sources if not source.startswith(torch.__path__[0])]
    return (own or sources or [_NOWHERE])[-1]


def _variable_name(source: str) -> str:
    """Turn Dynamo's `___as_tensor(L['self']._modules['norm'].eps).item()` into `self.norm.eps`."""
    source = re.sub(r"^___as_tensor\((.*)\)\.item\(\)$", r"\1", source)
    source = re.sub(r"^___from_numpy\((.*)\)\.item\(\)$", r"\1", source)
    source = re.sub(r"^[LG]\['(\w+)'\]", r"\1", source)
    source = re.sub(r"^___stack(\d+)", r"<value \1 held over a graph break>", source)
    source = re.sub(r"^fn(?=\._modules|\.)", "self", source)  # Dynamo's name for a torch.nn module
    return re.sub(r"\._modules\['(\w+)'\]", r".\1", source)
