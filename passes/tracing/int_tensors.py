"""Branch and index by a 0-dim integer tensor on the CPU, such as a diffusion scheduler's timestep.

Dynamo breaks the graph at such a branch, and compiles a graph for each such index. But the host can
read a CPU input for nothing. So a branch becomes a guard, and an index stays a tensor.
"""

import operator
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from ..codegen import COMPARISONS
from ..compat import dynamo, fakes
from ..nodes import CPU, name_of, substitute, tensors_in, value_of

_INDICES = "float8_scalar_indices"  # a key of `meta`: the value of each tensor in a node's index
_STEPS = ("add", "sub", "mul", "floordiv", "mod", "neg", *COMPARISONS)


def known_value(node: object) -> int | None:
    """Return what a 0-dim tensor holds, as a symbol, if that follows from unwritten CPU inputs."""
    tensor = value_of(node)
    if type(tensor) is int or (isinstance(tensor, torch.SymInt) and tensor.node.hint is not None):
        return cast(int, tensor)
    if not isinstance(node, Node) or not isinstance(tensor, Tensor) or tensor.ndim != 0:
        return None
    if tensor.dtype not in (torch.int64, torch.bool) or tensor.device != CPU:
        return None
    if not fakes.is_plain(tensor) or may_be_written(node):
        return None
    if node.op == "placeholder":
        item = dynamo.input_item(node)
        return cast(int, item) if isinstance(item, torch.SymInt) else None
    namespace, name = name_of(node)
    if namespace != "operator" or name not in _STEPS:
        return None
    operands = list(map(known_value, node.args))
    if not all(map(_is_small, operands)):
        return None  # a tensor's arithmetic would wrap around
    if name in ("floordiv", "mod") and not (type(operands[1]) is int and operands[1] > 0):
        return None
    return getattr(operator, name)(*operands)


def traced_lookup(node: Node, run: Callable[[Tensor, tuple[object, ...]], Tensor]) -> Tensor | None:
    """Return the traced result of `table[t]`, or None if `node` is no such call."""
    if node.target is not operator.getitem or not isinstance(
        table := value_of(node.args[0]), Tensor
    ):
        return None
    index = _index_of(node)
    tensors = {i: each for i, each in enumerate(index) if isinstance(value_of(each), Tensor)}
    others = [each for i, each in enumerate(index) if i not in tensors]
    if len(tensors) != 1 or len(index) > table.ndim or not fakes.is_plain(table):
        return None
    ((dim, tensor),) = tensors.items()
    if not all(each == slice(None) for each in others) or value_of(tensor).dtype != torch.int64:
        return None
    value = known_value(tensor)
    if value is None or not -table.shape[dim] <= value < table.shape[dim]:
        return None
    node.meta[_INDICES] = dim, value
    return run(table, (*index[:dim], 0))


def lower_lookups(module: GraphModule) -> None:
    """Make each lookup a copy, which needs no value, unless the program needs it as a view."""
    graph = module.graph
    lookups = [node for node in graph.nodes if _INDICES in node.meta]
    if not lookups:
        return
    returned = tensors_in([value_of(node) for node in graph.output_node().all_input_nodes])
    escaping = {fakes.storage_id(tensor) for tensor in returned if fakes.is_plain(tensor)}
    for node in lookups:
        (dim, value), table = node.meta.pop(_INDICES), node.args[0]
        index = _index_of(node)
        if may_be_written(table) or fakes.storage_id(value_of(table)) in escaping:
            substitute(node, index[dim], int(value))
            continue
        with graph.inserting_before(node):
            vector = graph.call_method("unsqueeze", (index[dim], 0))
            rows = graph.call_function(operator.getitem, (table, (*index[:dim], vector)))
        vector.meta["example_value"] = value_of(index[dim]).unsqueeze(0)
        rows.meta["example_value"] = value_of(node).unsqueeze(dim)
        node.target, node.args = torch.squeeze, (rows, dim)
    module.recompile()


def _is_small(value: int | None) -> bool:
    return value is not None and not isinstance(value, torch.SymBool) and abs(value) < 2**31


def may_be_written(node: Node) -> bool:
    """Whether the graph may write to a tensor. Under inference mode its version does not say."""
    tensor = value_of(node)
    for other in node.graph.nodes:
        stores = (fakes.storage_id(t) for t in tensors_in(value_of(other)) if fakes.is_plain(t))
        if fakes.storage_id(tensor) in stores and not all(map(_only_reads, other.users)):
            return True
    return False


def _only_reads(node: Node) -> bool:
    namespace, name = name_of(node)
    if namespace == "operator":
        return not name.startswith(("i", "setitem"))
    writes = name.endswith("_") or "out" in node.kwargs or "_norm" in name  # running statistics
    return node.op == "output" or (namespace in ("torch", "Tensor", "math") and not writes)


def _index_of(node: Node) -> tuple[Argument, ...]:
    return node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
