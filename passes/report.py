"""`explain`: which floats of a function still cause a recompile, and why."""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch.fx import GraphModule

from . import compat
from .backend import SWITCH, Backend
from .nodes import name_of
from .rewrite import Specialisation

_NOWHERE = "a line inside torch"
_SHAPE_OPS = ("getitem", "view", "reshape", "narrow", "topk", "zeros", "ones", "empty", "arange")
_REMEDIES = {
    "interpolate": "Pass size= in place of scale_factor=, and keep to a few sizes.",
    "scaled_dot_product_attention": "Keep dropout_p constant, and pass scale= by keyword.",
    "flex_attention": "Multiply the query by the float, and pass scale=1.0.",
    "addmm": "Write beta * input + (alpha * a) @ b.",
    "baddbmm": "Write beta * input + (alpha * a) @ b.",
    **dict.fromkeys(_SHAPE_OPS, "Keep the shape fixed and apply a mask, or keep to a few sizes."),
}
_AS_TENSOR = "Write this step with tensor arithmetic on torch.tensor(value), or keep it constant."
_BRANCH = (
    "For a branch, compute both sides and select with torch.where(torch.tensor(value) > limit, a, "
    "b). For a Python function, call torch's on torch.tensor(value, dtype=torch.float64)."
)
_UNTRACED = "Dynamo made no graph of this call, so no float was examined."
_OTHER_CAUSES = "For integers, shapes and other causes, run with TORCH_LOGS=recompiles."


@dataclasses.dataclass(frozen=True)
class Finding:
    """One place that needs the value of a float at compile time."""

    name: str
    op: str
    source: str
    reason: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.name} in {self.op}: {self.reason}\n  at {self.source}\n  {self.remedy}"


@dataclasses.dataclass(frozen=True)
class Explanation:
    """`findings` says which floats recompile. `dynamic` names those that never do."""

    findings: tuple[Finding, ...]
    dynamic: tuple[str, ...]
    graphs: int  # how many were examined

    def __str__(self) -> str:
        clear = "No float causes a recompile." if self.graphs else _UNTRACED
        lines = [str(finding) for finding in self.findings] or [clear]
        if self.dynamic:
            lines.append(f"Free to change: {', '.join(self.dynamic)}")
        return "\n".join([*lines, _OTHER_CAUSES])


class _Inspector(Backend):
    every_float_changes = True

    def __init__(self) -> None:
        super().__init__("aot_eager")
        self.findings: list[Finding] = []
        self.names: list[str] = []
        self.codes: list[Any] = []

    def gave_up(self, code: CodeType, error: str) -> None:
        source = f"{code.co_filename}:{code.co_firstlineno}"
        reason = f"it cannot be traced with a changing float: {error}"
        self.findings.append(Finding("every float", code.co_name, source, reason, _AS_TENSOR))

    def rewrite_and_compile(
        self,
        module: GraphModule,
        example_inputs: Sequence[Any],
        inner: Callable[..., Any],
        frozen: list[Specialisation],
    ) -> Callable[..., Any]:
        env = compat.shape_env()
        self.codes.append(compat.current_tx().f_code)
        names = {
            symbol: _plain_name(sources[0].name)
            for symbol, sources in env.var_to_sources.items()
            if compat.is_float_symbol(symbol) and sources
        }
        traced_guards = list(env.guards)
        compiled = super().rewrite_and_compile(module, example_inputs, inner, frozen)
        self.names += names.values()
        self.findings += _merged(_from_calls(frozen, names), _from_guards(traced_guards, names))
        return compiled


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Call `fn` once, and report each float that would cause a recompile if it changed.

    The call is real, so its side effects happen. All graphs compiled earlier are dropped.
    """
    inspector = _Inspector()
    if not inspector.enabled():
        raise RuntimeError(
            f"the scalar pass is off, so there is nothing to explain. Unset {SWITCH}, or use a "
            "torch version that the pass supports."
        )
    # Dynamo no longer looks at a frame that has reached its recompile limit.
    torch.compiler.reset()
    limits = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
    try:
        with compat.patch_dynamo_config(**limits):
            torch.compile(compat.uncompiled(fn), backend=inspector.prepare())(*args, **kwargs)
    finally:
        # These graphs would count against the function's recompile limit.
        for code in inspector.codes:
            compat.reset_code(code)
    findings = tuple(dict.fromkeys(inspector.findings))
    fixed = {finding.name for finding in findings}
    dynamic = tuple(name for name in dict.fromkeys(inspector.names) if name not in fixed)
    return Explanation(findings, dynamic, len(inspector.codes))


def _merged(calls: Iterator[Finding], guards: Iterator[Finding]) -> Iterator[Finding]:
    """Drop the guards that a call left while Dynamo traced it. They may know its line, though."""
    rest = list(guards)
    for call in calls:
        own = [
            guard
            for guard in rest
            if guard.name == call.name and call.source.endswith((guard.source, _NOWHERE))
        ]
        rest = [guard for guard in rest if guard not in own]
        unknown = own and call.source == _NOWHERE
        yield dataclasses.replace(call, source=own[0].source) if unknown else call
    yield from rest


def _from_calls(frozen: list[Specialisation], names: dict[Any, str]) -> Iterator[Finding]:
    for entry in frozen:
        op = name_of(entry.consumer)[1]
        frames = re.findall(
            r'File "(.*)", line (\d+), in .*\n(.*)', entry.consumer.meta.get("stack_trace") or ""
        )
        sources = [_source(*frame) for frame in frames]
        own = [source for source in sources if not source.startswith(torch.__path__[0])]
        source = (own or sources or [_NOWHERE])[-1]
        reason = entry.reason
        if not isinstance(entry.number, torch.SymFloat):
            reason = "it decides a size, an index or a flag"
        for name in _named(compat.symbols_of(entry.number), names):
            yield Finding(name, op, source, reason, _REMEDIES.get(op, _AS_TENSOR))


def _from_guards(guards: list[Any], names: dict[Any, str]) -> Iterator[Finding]:
    for guard in guards:
        place = re.match(r"(.*)  # (.*):(\d+) in ", guard.sloc.maybe_user_loc or "")
        source = _source(place[2], place[3], place[1]) if place else _NOWHERE
        condition = compat.PythonPrinter().doprint(guard.expr)
        for symbol, name in names.items():
            condition = re.sub(rf"\b{symbol}\b", name.replace("\\", r"\\"), condition)
        for name in _named(guard.expr.free_symbols, names):
            reason = f"the graph holds only while {condition}"
            yield Finding(name, "Python code", source, reason, _BRANCH)


def _source(file: str, line: str, code: str) -> str:
    return f"{file}:{line}: {code.strip()}"


def _named(symbols: set[Any], names: dict[Any, str]) -> list[str]:
    return sorted(names[symbol] for symbol in symbols if symbol in names)


def _plain_name(source: str) -> str:
    """Turn Dynamo's `___as_tensor(L['self']._modules['norm'].eps).item()` into `self.norm.eps`."""
    source = re.sub(r"^___as_tensor\((.*)\)\.item\(\)$", r"\1", source)
    source = re.sub(r"^[LG]\['(\w+)'\]", r"\1", source)
    source = re.sub(r"^___stack(\d+)", r"<value \1 held over a graph break>", source)
    source = re.sub(r"^fn(?=\._modules|\.)", "self", source)  # Dynamo's name for a torch.nn module
    return re.sub(r"\._modules\['(\w+)'\]", r".\1", source)
