"""Which linears of a compiled function run in float8."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.compile_data import compile_data_and_stats

from float8_scalar.integrations.thunder import symbols
from float8_scalar.nn.walk import converting
from float8_scalar.nn.walk.layers import layers_of
from float8_scalar.recipe import Recipe, name_of

_KEEP_IDENTITY = (prims.transpose.id, prims.convert_element_type.id, prims.shallow_copy.id)
_NO_RECIPE = "no recipe was given, and it is not a float8 layer"
_NOT_CALLED = "it made no call to linear that thunder could see; try f8.convert first"


@dataclass
class Report:
    """About the latest call. A linear is named by its layer, or else by its weight."""

    claimed: dict[str, str] = field(default_factory=dict)  # name -> recipe
    unclaimed: dict[str, str] = field(default_factory=dict)  # name -> reason
    constant_floats: dict[str, str] = field(default_factory=dict)  # argument -> reason
    compiles: int = 0

    def __str__(self) -> str:
        total = len(self.claimed) + len(self.unclaimed)
        lines = [f"{len(self.claimed)} of {total} linears in float8, {self.compiles} compile(s)"]
        lines += [f"  {name}: {recipe}" for name, recipe in self.claimed.items()]
        lines += [f"  {name}: not claimed: {why}" for name, why in self.unclaimed.items()]
        lines += [f"  {name} recompiles: {why}" for name, why in self.constant_floats.items()]
        return "\n".join(lines)


class Input(NamedTuple):
    """An argument of a trace, which this does not keep alive."""

    owner: str | None  # the layer whose weight it is
    is_float8: bool


def owners_of(inputs: Iterable[Any], model: Any) -> list[str | None]:
    owners = _layers(model)[1]
    return [owners.get(id(x)) for x in inputs]


def _layers(model: Any) -> tuple[list[tuple[Any, str | None]], dict[int, str]]:
    """The linear layers with their obstacles, and one name for each weight."""
    layers = layers_of(model) if isinstance(model, torch.nn.Module) else []
    found = [
        (*each[:2], converting.obstacle(each))
        for each in layers
        if each.kind in ("linear", "attention")
    ]
    owners = {id(_weight(layer)): name or "the model" for name, layer, _ in found}
    return [(layer, why) for _, layer, why in found], owners


def linears_of(jitted: Any, inputs: list[Input], model: Any, recipe: Recipe | None) -> Report:
    """Read the first trace of the latest call."""
    trace, report = jitted._lc_cs.last_traces[0], Report()
    known = {
        proxy.name: (given.owner or proxy.name, given.is_float8)
        for proxy, given in zip(trace.args, inputs, strict=True)
    }
    for call in _calls(trace.bound_symbols):
        if call.sym.id not in (symbols.LINEAR.id, ltorch.linear.id, prims.linear.id):
            sources = [p.name for p in call.flat_proxy_args]
            if call.sym.id in _KEEP_IDENTITY and sources and sources[0] in known:
                known.update({p.name: known[sources[0]] for p in call.flat_proxy_outs})
            continue
        name, is_float8 = known.get(call.args[1].name, (call.args[1].name, False))
        if call.sym.id == symbols.LINEAR.id:
            report.claimed[name] = call.args[-1]
            continue
        with compile_data_and_stats(jitted._lc_cd, jitted._lc_cs):
            reason = symbols.obstacle(*call.args, **call.kwargs)
        if reason or (recipe is None and not is_float8):
            report.unclaimed[name] = reason or _NO_RECIPE
        else:
            report.claimed[name] = "float8 weight" if recipe is None else name_of(recipe)
    seen = {*report.claimed, *report.unclaimed}
    layers, owners = _layers(model)
    for layer, obstacle in layers:
        if (name := owners[id(_weight(layer))]) not in seen:
            report.unclaimed[name] = obstacle or _NOT_CALLED
    return report


def _weight(layer: Any) -> Any:
    return layer._parameters.get("weight", layer)


def _calls(bound_symbols: Iterable[Any]) -> Iterator[Any]:
    for call in bound_symbols:
        is_linear = call.sym.id in (symbols.LINEAR.id, ltorch.linear.id)
        if call.subsymbols and not is_linear:
            yield from _calls(call.subsymbols)
        else:
            yield call
