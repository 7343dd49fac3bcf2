"""Small questions about FX nodes, for Dynamo graphs and ATen graphs alike."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from .compat import dispatcher, private, symbolic
from .compat.kinds import FakeTensorMode, Function

SYMBOLIC = (torch.SymFloat, torch.SymInt, torch.SymBool)
CPU = torch.device("cpu")
_TORCH_MODULES = ("torch", "torch.functional", "torch._refs", "torch._C._special", "torch._C._nn")


def value_of(node: object) -> Any:
    """Return the traced value of a node. Anything else is its own value."""
    if not isinstance(node, Node):
        return node
    return node.meta.get("example_value", node.meta.get("val"))


def leaves(tree: object) -> Iterator[Any]:
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, slice):
        tree = tree.start, tree.stop, tree.step
    if isinstance(tree, list | tuple):
        for branch in tree:
            yield from leaves(branch)
    else:
        yield tree


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def hint_of(scalar: object) -> Any:
    """Return the value that a scalar has in this call, or None if tensor data decides it."""
    return scalar.node.hint if isinstance(scalar, SYMBOLIC) else scalar


def from_int_input(scalar: object) -> bool:
    """Whether a scalar follows from an integer argument, such as a step, and from no float."""
    if not isinstance(scalar, torch.SymFloat | torch.SymInt):
        return False
    symbols, env = symbolic.symbols_of(scalar), scalar.node.shape_env
    return not any(map(symbolic.is_float_symbol, symbols)) and any(
        symbolic.is_int_input(symbol, env) for symbol in symbols
    )


def name_of(node: Node) -> tuple[str, str]:
    """Return the namespace and name of what a node calls. The namespace is "" if foreign."""
    if node.op == "call_method":
        return "Tensor", str(node.target)
    return name_of_function(node.target) if node.op == "call_function" else ("", str(node.target))


def name_of_function(target: Any) -> tuple[str, str]:
    if qualified := dispatcher.op_name(target):
        return qualified
    name = getattr(target, "__name__", str(target))
    module = getattr(target, "__module__", None) or ""
    if module in ("_operator", "math", "builtins"):
        return module.lstrip("_"), name
    if getattr(torch.Tensor, name, None) is target or is_method(target):
        return "Tensor", name
    if module in _TORCH_MODULES:
        return "torch", name
    if module == "torch.nn.functional":
        return "F", name
    return "", name


def is_method(function: Function) -> bool:
    return getattr(function, "__qualname__", "").startswith(("Tensor.", "TensorBase."))


def is_float_item(node: Node) -> bool:
    """Whether a node reads a Python float out of a tensor."""
    if name_of(node) not in (("Tensor", "item"), ("aten", "item"), ("aten", "_local_scalar_dense")):
        return False
    tensor = value_of(node.args[0])
    return isinstance(tensor, torch.Tensor) and tensor.dtype.is_floating_point


def subgraphs_of(module: GraphModule, node: Node) -> list[GraphModule]:
    """Return the graphs that a node calls: a checkpoint's body, a cond's branches."""
    names = [str(arg.target) for arg in node.all_input_nodes if arg.op == "get_attr"]
    found = [operator.attrgetter(name)(module) for name in names]
    return [graph for graph in found if isinstance(graph, GraphModule)]


def substitute(user: Node, old: Node, new: Any) -> None:
    """Replace one input of `user` with a node or a constant."""
    user.args = map_arg(user.args, lambda arg: new if arg is old else arg)
    user.kwargs = map_arg(user.kwargs, lambda arg: new if arg is old else arg)


def replace(node: Node, new: object) -> None:
    """Erase a node. Its users get `new`: a node, a constant or a list of nodes."""
    for user in list(node.users):
        if isinstance(new, list | tuple) and user.target is operator.getitem:
            replace(user, operator.getitem(new, user.args[1]))
        else:
            substitute(user, node, new)
    node.graph.erase_node(node)


def fake_mode_of(module: GraphModule) -> FakeTensorMode:
    for node in module.graph.nodes:
        for tensor in tensors_in(value_of(node)):
            if (mode := private.maybe_get_fake_mode(tensor)) is not None:
                return mode
    return private.FakeTensorMode()
