"""Keep a subclass input and its inner tensors in step when a graph writes to either.

Dynamo passes `t.scale` as an input of its own, and AOTAutograd does not see that it is part of
`t`. After a write to one, a read of the other would give the old values.
"""

from torch.fx import GraphModule

from ..compat import fakes, private
from ..nodes import value_of


def join_inner_tensors(module: GraphModule) -> None:
    """Read each inner tensor of a written subclass input from that input."""
    graph = module.graph
    inputs = list(graph.find_nodes(op="placeholder"))
    used = {id(value_of(node)): node for node in inputs if node.users}
    for outer in inputs:
        tensor = value_of(outer)
        if not private.is_traceable_wrapper_subclass(tensor):
            continue
        inner_tensors = fakes.inner_tensors(tensor)
        if not any(map(fakes.was_written, (tensor, *inner_tensors.values()))):
            continue
        for name, value in inner_tensors.items():
            if (inner := used.pop(id(value), None)) is not None:
                with graph.inserting_after(inputs[-1]):
                    attribute = graph.call_function(getattr, (outer, name))
                attribute.meta["example_value"] = value
                inner.replace_all_uses_with(attribute)
                module.recompile()
