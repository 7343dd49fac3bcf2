"""The scalar pass as a plain FX pass, for `make_fx`, `torch.export` and thunder graphs."""

from torch.fx import GraphModule

from .compat import private
from .lowering.rewriter import Rewriter
from .lowering.scalars import ScalarLowering
from .nodes import fake_mode_of, is_float_item, name_of, value_of


def tensorify_python_scalars(graph_module: GraphModule) -> GraphModule:
    """Replace `.item()` of floating tensors, and the arithmetic on it, with tensor ops.

    An `.item()` stays where a call with no rule needs it, or where the graph returns it.

    Args:
        graph_module: A graph of ATen calls with `meta["val"]`, as from `make_fx` or `torch.export`.

    Returns:
        The same module, changed in place with its subgraphs. Inputs and outputs keep their types.

    Raises:
        TypeError: It is not a `torch.fx.GraphModule`.
        ValueError: The tensor of an `.item()` has no traced value.

    Example:
        >>> from torch.fx.experimental.proxy_tensor import make_fx
        >>> x, s = torch.ones(2), torch.tensor(0.5)
        >>> graph = make_fx(lambda x, s: x * s.item(), tracing_mode="fake")(x, s)
        >>> "_local_scalar_dense" in f8.passes.tensorify_python_scalars(graph).code
        False
    """
    if not isinstance(graph_module, GraphModule):
        raise TypeError(
            f"tensorify_python_scalars takes a torch.fx.GraphModule, not a "
            f"{type(graph_module).__name__}. Trace with make_fx, or pass "
            "torch.export.export(...).module()."
        )
    if not private.usable():
        return graph_module
    for module in graph_module.modules():
        if isinstance(module, GraphModule) and _reads_floats(module):
            Rewriter(module, ScalarLowering(fake_mode_of(module), aten=True)).run()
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
