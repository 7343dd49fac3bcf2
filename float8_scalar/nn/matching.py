"""Showing that a module's forward is a gated MLP, or an RMSNorm.

A symbolic trace shows that the forward has no branch on its input and leaves nothing behind. Its
ops must all be smooth and elementwise, so that agreeing on a wide range of values settles it.
"""

import copy
import itertools
import math
import warnings
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import Module

from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.computed import ACTIVATIONS, activate
from float8_scalar.nn.fused_modules import norm_dtype
from float8_scalar.nn.rms_norm import rms_norm

_ARITHMETIC = {"add", "mul", "multiply", "truediv", "div", "pow"}
_MLP_OPS = _ARITHMETIC | {"silu", "gelu", "sigmoid", "tanh", "erf", "chunk", "getitem"}
_NORM_OPS = _ARITHMETIC | {"square", "mean", "rsqrt", "sqrt", "rms_norm"}
_NORM_OPS |= {"to", "float", "type", "type_as", "getattr"}


class Mismatch(Exception):
    """Its text says how the forward differs."""


class _Tracer(fx.Tracer):
    def __init__(self, leaves: list[Module]) -> None:
        super().__init__()
        self.leaves = leaves

    def is_leaf_module(self, module: Module, name: str) -> bool:
        return module in self.leaves


def _stand_in(module: Module, training: bool, leaves: list[Module]) -> Any:
    """A copy with the module's own class and tensors, so that a trace cannot harm the original."""
    if module in leaves:
        return module
    twin = object.__new__(getattr(module, "original_class", type(module)))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, (dict, list, set)) else value
    twin.training = training
    for name, child in module.named_children():
        twin._modules[name] = _stand_in(child, training, leaves)
    return twin


def _contents(module: Module, leaves: list[Module]) -> list[Any]:
    """Enough of the attributes to tell whether a forward has assigned or appended to any."""
    owners = [each for each in module.modules() if each not in leaves]
    values = [value for owner in owners for value in vars(owner).values()]
    held = [
        [*v.values()] if isinstance(v, dict) else v if isinstance(v, list) else [] for v in values
    ]
    return [*values, *itertools.chain(*held)]


def _trace(module: Module, leaves: list[Module], allowed: set[str]) -> tuple[Module, fx.Graph]:
    graphs = []
    for training in (False, True):
        twin = _stand_in(module, training, leaves)
        before = _contents(twin, leaves)
        try:
            graphs.append(_Tracer(leaves).trace(twin))
        except Exception as error:  # any forward can fail in any way on a proxy
            raise Mismatch(f"its forward cannot be traced ({error})") from error
        if list(map(id, before)) != list(map(id, _contents(twin, leaves))):
            raise Mismatch("its forward changes the module, or uses a tensor of its own")
    if str(graphs[0]) != str(graphs[1]):
        raise Mismatch("its forward differs between training and evaluation, as with dropout")
    if len(graphs[0].find_nodes(op="placeholder")) != 1:
        raise Mismatch("its forward takes more than one argument")
    for node in graphs[0].nodes:
        name = getattr(node.target, "__name__", node.target)
        origin = getattr(node.target, "__module__", None) or "torch"
        is_known = name in allowed and origin.split(".")[0] in ("torch", "_operator", "builtins")
        if node.op in ("call_function", "call_method") and not is_known:
            raise Mismatch(f"its forward also calls {name}")
        if name == "getattr" and node.args[1] != "dtype":
            raise Mismatch(f"its forward reads the {node.args[1]} of a tensor")
    return twin, graphs[0]


def _evaluate(module: Module, graph: fx.Graph, known: dict[fx.Node, Tensor], wanted: Any) -> Any:
    """The value of the node `wanted`, from the `known` ones alone."""
    interpreter = fx.Interpreter(module, garbage_collect_values=False, graph=graph)
    interpreter.env = {node: value.clone() for node, value in known.items()}

    def value_of(node: fx.Node) -> Any:
        if node not in interpreter.env:
            if node.op not in ("call_function", "call_method"):
                raise Mismatch(f"its forward also uses {node.target}")
            for each in node.all_input_nodes:
                value_of(each)
            interpreter.env[node] = interpreter.run_node(node)
        return interpreter.env[node]

    try:
        with torch.no_grad():
            return fx.node.map_arg(wanted, value_of)
    except (RuntimeError, TypeError, IndexError) as error:
        raise Mismatch(f"its forward fails on a small input ({error})") from error


def _close(actual: Any, expected: Tensor, rtol: float, atol: float) -> bool:
    fits = isinstance(actual, Tensor) and actual.shape == expected.shape
    return fits and torch.allclose(actual.double(), expected.double(), rtol, atol)


def _spread_out(*shape: int, seed: int, decades: float) -> Tensor:
    sizes = 10 ** torch.linspace(-decades, decades, math.prod(shape[:-1]), device="cpu")
    return probes.normal(shape, seed) * sizes.view(*shape[:-1], 1)


def match_gated_mlp(module: Module, layers: list[Module]) -> dict[str, Any]:
    """The names of gate, up and down (or of their joined layer and down), and the activation."""
    twin, graph = _trace(module, layers, _MLP_OPS)
    (x,), calls = graph.find_nodes(op="placeholder"), graph.find_nodes(op="call_module")
    if len(calls) != len(layers) or len({call.target for call in calls}) != len(layers):
        raise Mismatch("its forward does not call each of its linear layers once")
    *inner, down = calls
    is_chain = graph.output_node().args == (down,) and all(c.args == (x,) for c in inner)
    if not is_chain or len(down.args) != 1 or len(x.users) != len(inner):
        raise Mismatch("its layers are not arranged as gate, up and down")
    if any(not node.users for node in graph.nodes if node.op != "output"):
        raise Mismatch("its forward computes something that it does not return")
    gate, up = (_spread_out(4, 16, 6, seed=seed, decades=3).double() for seed in (0, 1))
    for order in itertools.permutations(inner):
        values = [gate, up] if len(order) == 2 else [torch.cat([gate, up], -1)]
        known = dict(zip(order, values, strict=True))
        for activation in ACTIVATIONS:
            expected = activate(gate, activation) * up
            flat = {node: value.flatten(0, 1) for node, value in known.items()}
            pairs = (known, expected), (flat, expected.flatten(0, 1))
            if all(
                _close(_evaluate(twin, graph, k, down.args[0]), e, 1e-7, 1e-8) for k, e in pairs
            ):
                names = [str(node.target) for node in (*order, down)]
                return {"argument": x.target, "layers": names, "activation": activation}
    raise Mismatch("it does not multiply up by the SiLU or GELU of gate")


def match_rms_norm(module: Any) -> dict[str, Any]:
    """The attribute that holds eps, what is added to the weight, and the rule of the dtype."""
    twin, graph = _trace(module, [], _NORM_OPS)
    (x,), weights = graph.find_nodes(op="placeholder"), graph.find_nodes(op="get_attr")
    weight = probes.normal(module.weight.shape, 1)

    def output(values: Tensor, gain: Tensor) -> Any:
        known = {x: values} | {node: gain for node in weights if node.target == "weight"}
        return _evaluate(twin, graph, known, graph.output_node().args[0])

    inputs = [_spread_out(*shape, len(weight), seed=0, decades=6) for shape in ((13,), (2, 7))]
    names = [
        n for n, v in vars(module).items() if "eps" in n and isinstance(v, (float, type(None)))
    ]
    for name, offset in itertools.product(names, (0.0, 1.0)):
        eps = torch.finfo().eps if getattr(module, name) is None else getattr(module, name)
        expected = [rms_norm(each, weight, eps, offset, each.dtype) for each in inputs]
        if all(
            _close(output(v, weight), e, 1e-5, 0) for v, e in zip(inputs, expected, strict=True)
        ):
            return {
                "argument": x.target,
                "eps": name,
                "offset": offset,
                "dtype": _rule(output, weight),
            }
    raise Mismatch("it does not divide by the root mean square and multiply by its weight")


def _rule(output: Any, weight: Tensor) -> str:
    pairs = (weight[None].bfloat16(), weight), (weight[None], weight.bfloat16())
    with warnings.catch_warnings(action="ignore"):  # torch's own warns of mixed dtypes
        found = [output(*pair).dtype for pair in pairs]
    for rule in ("promoted", "input", "weight"):
        if found == [norm_dtype(rule, *pair) for pair in pairs]:
            return rule
    raise Mismatch("the dtype of its result follows neither its input nor its weight")
