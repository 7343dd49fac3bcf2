"""Replace a call that has no rule by one of the custom ops in `opaque_ops`."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from .. import fake_calls
from ..compat import fakes, private, symbolic
from ..nodes import CPU, leaves, name_of, replace, value_of
from . import opaque_ops
from .node_tracer import NodeTracer
from .opaque_ops import CallSite


def replace_by_opaque_op(node: Node, floats: Sequence[Node], host: Callable[[Node], Node]) -> None:
    """Replace `node`. `host(float)` gives a CPU tensor. If this raises, `node` stays."""
    inputs, site = node.all_input_nodes, _site(node, floats)
    description = f"{node.name} {_describe(site)}"
    tracer = NodeTracer(node, private.TracingContext.try_get().fake_mode, aten=False)
    values = [tracer.read(host(arg) if arg in floats else arg) for arg in inputs]
    effects, traced = site.effects, value_of(node)
    with tracer.tracing():
        # The backward pass needs the old value of what the call overwrites.
        saved = effects.written if any(site.differentiable) else ()
        operands = [v.clone() if i in saved else v for i, v in enumerate(values)]
        tensors, scalars, sizes = (
            [v for v, kind in zip(operands, site.kinds, strict=True) if kind == wanted]
            for wanted in ("tensor", "float", "size")
        )
        if effects.random:
            scalars.append(torch.randint(2**62, (), device=CPU))
        outputs = list(opaque_ops.call(description, site, tensors, scalars, [0, *sizes]))
        for i in reversed(effects.written):
            values[i].copy_(outputs.pop())
    results = [
        values[effects.returned[i]] if i in effects.returned else each
        for i, each in enumerate(leaves(traced))
    ]
    new = (i for i, x in enumerate(results) if i not in effects.returned and x is not None)
    for i, output in zip(list(new), outputs, strict=True):
        tracer.nodes(output).meta["example_value"], results[i] = results[i], output
    feed = iter(tracer.nodes(results))
    replace(node, map_aggregate(traced, lambda _: next(feed)))


def _describe(site: CallSite) -> str:
    """Return all that tells one site from another. For torch's ops, each process gets the same."""
    target, call = site.call.target, site.call
    name = f"{getattr(target, '__module__', '')}.{getattr(target, '__qualname__', target)}"
    if not isinstance(target, str) and not name.startswith(("torch.", "_operator.")):
        name += f" {id(target)}"  # under `allow_in_graph`, two functions may share a name
    if any(map(callable, leaves(call.arguments))):
        raise NotImplementedError("it takes a function")
    return repr(dataclasses.replace(site, call=dataclasses.replace(call, target=name)))


def _site(node: Node, floats: Sequence[Node]) -> CallSite:
    call = fake_calls.Call.of(node)
    kinds = tuple("float" if x in floats else _kind(value_of(x)) for x in node.all_input_nodes)
    effects = fake_calls.effects_of(call)
    effects.random |= fake_calls.MAY_DRAW in node.meta
    outputs = effects.outputs(value_of(node), call.values)
    if not outputs or any(_kind(each) != "tensor" for each in outputs):
        raise NotImplementedError("its result is no tensor")
    if private.has_free_unbacked_symbols([size for t in outputs for size in t.shape]):
        raise NotImplementedError("tensor data decides the shape of its result")
    if effects.random:
        opaque_ops.generator_of(outputs[0].device)  # raises if the device keeps it hidden
    positions = [i for i, kind in enumerate(kinds) if kind == "tensor"]
    tracked = [i for i in positions if call.values[i].requires_grad]
    several = len(tracked) > 1 and any(t.requires_grad for t in outputs)
    reached = fake_calls.reached_by_gradients(call) if several else set(tracked)
    return CallSite(
        name=name_of(node)[1],
        call=dataclasses.replace(call, values=()),
        kinds=kinds,
        effects=effects,
        device=outputs[0].device,
        shapes=tuple(tuple(n if type(n) is int else None for n in t.shape) for t in outputs),
        dtypes=tuple(t.dtype for t in outputs),
        orders=tuple(map(_order, outputs)),
        differentiable=tuple(t.requires_grad for t in outputs),
        requires_grad=tuple(i in tracked for i in positions),
        reached=tuple(i in reached or i not in tracked for i in positions),
        samples=tuple(fake_calls.example_scalar(value_of(arg)) for arg in floats),
    )


def _kind(value: object) -> str:
    if isinstance(value, torch.SymInt | int):
        return "size"
    if not isinstance(value, Tensor):
        raise NotImplementedError(f"it takes a {type(value).__name__}")
    if not fakes.is_plain(value):
        raise NotImplementedError("it takes a subclass, a sparse tensor or one under torch.func")
    return "tensor"


def _order(tensor: Tensor) -> tuple[int, ...]:
    strides = [symbolic.size_hint(stride) for stride in tensor.stride()]
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))
