"""Fusion under `torch.compile`, as a rewrite of Dynamo's graph that any back end gets."""

import operator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from float8_scalar import compat
from float8_scalar.nn.fuse.sealing import READERS, activation_of
from float8_scalar.nn.fuse.watched import MULTIPLY
from float8_scalar.products.product import PRODUCT_OP

# Where the op has its operand, its layers' lists, and the rest of its arguments.
_OPERAND, _LAYERS, _REST = slice(0, 4), slice(4, 10), slice(10, None)


def fuse_products(root: GraphModule) -> None:
    """Fuse what can be, around the products of layers that `fuse` has marked."""
    for module in (each for each in root.modules() if isinstance(each, GraphModule)):
        for result in list(module.graph.nodes):
            compact = result.meta.pop(fuse_products.__qualname__, None)
            if compact is not None and (call := _product_of(result)) is not None:
                _fuse_activation(call, compact)
                _join_siblings(call, result)
        module.recompile()


def _product_of(result: object) -> Node | None:
    """The product that `result` is an output of."""
    if isinstance(result, Node) and result.target is operator.getitem:
        call = result.args[0]
        return call if isinstance(call, Node) and call.target is PRODUCT_OP else None
    return None


def _function(node: Node) -> object:
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    return Tensor.mul if node.target is operator.mul else node.target


def _value(node: Node) -> Tensor:
    return node.meta["example_value"]


def _users(node: Node) -> list[Node]:
    return [user for user in node.users if _function(user) is not Tensor.size]


def _is_fresh(node: object) -> bool:
    """Whether it is a product's result, or a part of one, that one node alone has been given."""
    if not isinstance(node, Node) or len(_users(node)) != 1 or not compat.is_traced(_value(node)):
        return False
    whole = node.args[0] if node.target is operator.getitem else None
    if isinstance(whole, Node) and _function(whole) in (Tensor.chunk, torch.chunk):
        source = whole.args[0] if whole.args else whole.kwargs["input"]
        return _is_fresh(source) and len(whole.users) == len(_value(whole)) == 2
    return _product_of(node) is not None


def _fuse_activation(call: Node, compact: bool) -> None:
    """Have the product compute `activation(gate) * up`, if nothing else uses any of those."""
    hidden = call.args[0]
    if not isinstance(hidden, Node) or _function(hidden) not in MULTIPLY or hidden.kwargs:
        return
    if _users(hidden) != [call]:
        return
    for value, up in (hidden.args, hidden.args[::-1]):
        if not isinstance(value, Node) or not _is_fresh(up) or _users(value) != [hidden]:
            continue
        activation = activation_of(value.target, value.args, value.kwargs)
        if activation and _is_fresh(gate := value.args[0]):
            g, u, a, h = map(_value, (gate, up, value, hidden))  # type: ignore[arg-type]
            fits = g.dtype == u.dtype and compat.surely_equal(tuple(g.shape), tuple(u.shape))
            flows = a.requires_grad, h.requires_grad  # not so across a `no_grad` region
            if fits and flows == (g.requires_grad, g.requires_grad or u.requires_grad):
                call.args = gate, up, activation, compact, *call.args[_OPERAND.stop :]
                for unused in (node for node in (hidden, value) if not node.users):
                    call.graph.erase_node(unused)
            return


def _join_siblings(call: Node, result: Node) -> None:
    """Move the product into an earlier one of the same input, so that they share its cast."""
    x = call.args[0]
    if any(node.op != "placeholder" for node in call.all_input_nodes if node is not x):
        return
    memory, earlier = _memory(call), call.prev
    while earlier is not x and earlier.op in ("call_function", "call_method"):
        if earlier.target is PRODUCT_OP and all(
            earlier.args[part] == call.args[part] for part in (_OPERAND, _REST)
        ):
            pairs = zip(earlier.args[_LAYERS], call.args[_LAYERS], strict=True)
            layers = [[*first, *second] for first, second in pairs]  # type: ignore[misc]
            earlier.args = *earlier.args[_OPERAND], *layers, *earlier.args[_REST]
            earlier.meta["example_value"] = [*_value(earlier), *_value(call)]
            result.args = earlier, len(layers[0]) - 1
            return call.graph.erase_node(call)
        if not _is_harmless(earlier, memory):
            return
        earlier = earlier.prev


def _memory(node: Node) -> set[int]:
    """The storages of what the node is given."""
    values = compat.tree_leaves([each.meta.get("example_value") for each in node.all_input_nodes])
    return {storage for x in values if isinstance(x, Tensor) for storage in compat.storages_of(x)}


def _is_harmless(node: Node, memory: set[int]) -> bool:
    """Whether it neither can write to `memory`, nor switches a mode such as autocast."""
    results = compat.tree_leaves(node.meta.get("example_value"))
    if not all(isinstance(each, Tensor | int | torch.SymInt) for each in results):
        return False
    function = _function(node)
    if function in (PRODUCT_OP, operator.getitem, Tensor.size):
        return True
    is_inplace = node.kwargs.get("inplace") or (len(node.args) > 3 and node.args[3] is True)
    return (function in READERS and not is_inplace) or not memory & _memory(node)
