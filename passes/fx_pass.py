"""The scalar pass as a plain FX pass, for `make_fx`, `torch.export` and thunder graphs."""

from torch.fx import GraphModule

from . import compat
from .nodes import is_float_item, name_of, value_of
from .rewrite import Rewriter, fake_mode_of
from .scalars import Scalars


def tensorify_python_scalars(graph_module: GraphModule) -> GraphModule:
    """Replace `.item()` of floating tensors, and the arithmetic on it, with tensor ops.

    The graph holds ATen calls and `meta["val"]`. It is changed in place, with its subgraphs, and
    returned. Its inputs and outputs keep their types. An `.item()` stays where a call with no
    rule needs it, or where the graph returns it.
    """
    if not isinstance(graph_module, GraphModule):
        raise TypeError(
            f"tensorify_python_scalars takes a torch.fx.GraphModule, not a "
            f"{type(graph_module).__name__}. Trace with make_fx, or pass "
            "torch.export.export(...).module()."
        )
    if not compat.usable():
        return graph_module
    for module in graph_module.modules():
        if isinstance(module, GraphModule) and _reads_floats(module):
            Rewriter(module, Scalars(fake_mode_of(module), aten=True)).run()
    return graph_module


def _reads_floats(module: GraphModule) -> bool:
    nodes = list(module.graph.nodes)
    for node in nodes:
        if name_of(node)[1] in ("item", "_local_scalar_dense") and value_of(node.args[0]) is None:
            raise ValueError(
                f"node {node.name!r} has no traced value, so its dtype is unknown. Trace the "
                "graph with make_fx(fn, tracing_mode='fake') or torch.export."
            )
    return any(map(is_float_item, nodes))
