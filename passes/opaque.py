"""Run a call as eager does, inside one op that the compiler does not look into.

Its floats come as CPU tensors and are read at run time, so a new value needs neither a graph nor
a device sync. The op is pure: it writes to copies, and it draws from a seed that it is given.
"""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from . import compat, probes
from .nodes import CPU, leaves, name_of, replace, tensors_in, value_of
from .recorder import Recorder

# Graphs name their calls by key. The back end fills this before any compile cache is asked.
_SITES: dict[str, "Site"] = {}
_ARITHMETIC: dict[str, Callable[..., Any]] = {}


@dataclasses.dataclass(frozen=True)
class Site:
    """One call of a graph. Its outputs are the new tensors of its result, then what it wrote."""

    name: str
    call: probes.Call
    kinds: tuple[str, ...]  # of each input: "tensor", "float" or "size"
    effects: probes.Effects
    device: torch.device
    shapes: tuple[tuple[int | None, ...], ...]  # of each output; None for a dynamic size
    orders: tuple[tuple[int, ...], ...]  # of each output's dimensions in memory
    differentiable: tuple[bool, ...]
    requires_grad: tuple[bool, ...]  # of each tensor input
    reached: tuple[bool, ...]  # whether each tensor input gets a gradient
    samples: tuple[float, ...] = dataclasses.field(repr=False)  # floats that the op accepts

    def outputs(self, tensors: Sequence[Tensor], floats: Any, sizes: Any) -> list[Tensor]:
        feeds = {"tensor": iter(tensors), "float": iter(floats), "size": iter(sizes[1:])}
        values = [next(feeds[kind]) for kind in self.kinds]
        for i in self.effects.written:
            values[i] = values[i].clone()
        return _outputs(self.call.run(values), values, self.effects)

    @contextlib.contextmanager
    def seeded(self, numbers: list[Tensor]) -> Iterator[list[float]]:
        """Yield the floats. A random call's last number is its seed."""
        floats = [number.item() for number in numbers]
        if not self.effects.random:
            yield floats
            return
        generator = _generator(self.device)
        state = generator.get_state()
        generator.manual_seed(int(floats.pop()))
        try:
            yield floats
        finally:
            generator.set_state(state)

    @functools.cached_property
    def replays(self) -> bool:
        """Whether the backward pass hands an op its old outputs, where it would run it again."""
        target = self.call.target
        is_custom = compat.custom_op(target) is not None and compat.returns_only_tensors(target)
        return is_custom and not self.effects.written


def _outputs(result: Any, values: Sequence[Any], effects: probes.Effects) -> list[Tensor]:
    new = [each for i, each in enumerate(leaves(result)) if i not in effects.returned]
    return tensors_in(new) + [values[i] for i in effects.written]


def _generator(device: torch.device) -> torch.Generator:
    if device.type in ("cpu", "meta"):
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]


def _order(tensor: Tensor) -> tuple[int, ...]:
    strides = [compat.size_hint(stride) for stride in tensor.stride()]
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))


def _dense(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)


def _fresh(tensors: Sequence[Tensor], orders: Any, others: Sequence[Tensor]) -> list[Tensor]:
    """Return tensors with the layout that the compiler was promised, and memory of their own."""
    seen, results = set(map(compat.storage_id, others)), []
    for tensor, order in zip(tensors, orders, strict=True):
        tensor = tensor.detach()
        dense = tensor.permute(order).is_contiguous() and not tensor.storage_offset()
        if not dense or compat.storage_id(tensor) in seen:
            tensor = _dense(tensor, order).copy_(tensor)
        seen.add(compat.storage_id(tensor))
        results.append(tensor)
    return results


def _leaves(tensors: Sequence[Tensor], flags: Sequence[Any]) -> list[Tensor]:
    return [t.detach().requires_grad_(bool(flag)) for t, flag in zip(tensors, flags, strict=True)]


def _forward(key: str, tensors: list[Tensor], numbers: list[Tensor], sizes: list[int]) -> Any:
    site = _SITES[key]
    with site.seeded(numbers) as floats:
        if site.effects.random and any(site.differentiable):
            # Attention picks its kernel, and so its draws, by whether gradients are needed.
            with compat.autograd_inside_kernel():
                outputs = site.outputs(_leaves(tensors, site.requires_grad), floats, sizes)
        else:
            outputs = site.outputs(tensors, floats, sizes)
    if len(outputs) != len(site.shapes) or not all(map(_fits, outputs, site.shapes)):
        raise RuntimeError(
            f"{site.name} returned the shapes {[tuple(t.shape) for t in outputs]} for the floats "
            f"{floats}, but was compiled for {list(site.shapes)}. Give it a fake kernel that "
            "computes its shapes from these floats, or compile with dynamic=False."
        )
    return _fresh(outputs, site.orders, tensors)


def _fits(tensor: Tensor, shape: tuple[int | None, ...]) -> bool:
    sizes = zip(shape, tensor.shape, strict=False)
    return tensor.ndim == len(shape) and all(wanted in (None, size) for wanted, size in sizes)


def _fake_forward(key: str, tensors: list[Tensor], numbers: list[Tensor], sizes: list[int]) -> Any:
    site = _SITES[key]
    with compat.python_dispatcher():
        outputs = site.outputs(tensors, site.samples, sizes)
    return list(map(_dense, outputs, site.orders))


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.key, tensors, numbers, ctx.sizes = inputs
    site = _SITES[ctx.key]
    ctx.counts = len(tensors), len(numbers)
    ctx.wanted = [int(t.requires_grad and a) for t, a in zip(tensors, site.reached, strict=True)]
    ctx.save_for_backward(*tensors, *numbers, *(output if site.replays else ()))
    flags = zip(output, site.differentiable, strict=True)
    ctx.mark_non_differentiable(*(tensor for tensor, flag in flags if not flag))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> Any:
    saved, (n, m) = list(ctx.saved_tensors), ctx.counts
    used = [i for i, grad in enumerate(grads) if grad is not None]
    given = [grads[i] for i in used]
    operands = saved[:n], saved[n : n + m], ctx.sizes, saved[n + m :]
    found = iter(_ops().call_backward(ctx.key, *operands, given, used, ctx.wanted))
    return None, [next(found) if flag else None for flag in ctx.wanted], [None] * m, None


def _backward(key: str, tensors: list[Tensor], numbers: list[Tensor], *rest: Any) -> list[Tensor]:
    """Build eager's own autograd graph of the call, and run it. Its formulas may test the float."""
    site, (sizes, old, grads, used, wanted) = _SITES[key], rest
    pending = [tensor.detach() for tensor in old]

    def replay(func: Any, args: Any, kwargs: Any) -> Any:
        if not pending or compat.op_name(func) != compat.op_name(site.call.target):
            return func(*args, **kwargs)
        return compat.as_returned_by(func, [pending.pop(0) for _ in old])

    with compat.autograd_inside_kernel():
        tracked = _leaves(
            tensors, [a or b for a, b in zip(wanted, site.requires_grad, strict=True)]
        )
        inputs = [tensor for tensor, flag in zip(tracked, wanted, strict=True) if flag]
        mode = probes.dispatching(replay) if old else contextlib.nullcontext()
        with site.seeded(numbers) as floats, mode:
            outputs = site.outputs(tracked, floats, sizes)
        pairs = [(outputs[i], g) for i, g in zip(used, grads, strict=True)]
        live = [pair for pair in pairs if pair[0].requires_grad]
        found = torch.autograd.grad(
            [output for output, _ in live], inputs, [g for _, g in live], materialize_grads=True
        )
    return _fresh(found, [tuple(range(t.ndim)) for t in found], [*tensors, *old, *grads])


def _fake_backward(key: str, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, flag in zip(tensors, rest[-1], strict=True) if flag]


def _arithmetic(key: str, numbers: list[Tensor], sizes: list[int], dtype: torch.dtype) -> Tensor:
    value = _ARITHMETIC[key]([number.item() for number in numbers], sizes)
    return torch.tensor(float(value) if dtype.is_floating_point else value, dtype=dtype, device=CPU)


def _fake_arithmetic(key: str, numbers: Any, sizes: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty((), dtype=dtype, device=CPU)


@functools.cache
def _ops() -> Any:
    call = "str key, Tensor[] tensors, Tensor[] numbers, SymInt[] sizes"
    more = "Tensor[] outputs, Tensor[] grads, int[] used, int[] wanted"
    numbers = "str key, Tensor[] numbers, SymInt[] sizes, ScalarType dtype"
    for name, schema, kernel, fake in (
        ("call", f"({call}) -> Tensor[]", _forward, _fake_forward),
        ("call_backward", f"({call}, {more}) -> Tensor[]", _backward, _fake_backward),
        ("arithmetic", f"({numbers}) -> Tensor", _arithmetic, _fake_arithmetic),
    ):
        # A CUDA graph would replay the floats that it recorded.
        torch.library.define(f"python_floats::{name}", schema, tags=[compat.cudagraph_unsafe])
        torch.library.impl(f"python_floats::{name}", "CompositeExplicitAutograd", kernel)
        torch.library.register_fake(f"python_floats::{name}", fake)
    torch.library.register_autograd("python_floats::call", _differentiate, setup_context=_save)
    return torch.ops.python_floats


@functools.cache
def _source() -> bytes:
    return Path(__file__).read_bytes()


def _key(name: str, description: str) -> str:
    # AOTAutograd inlines `_differentiate`, so a cached graph must not outlive this file.
    return f"{name} {hashlib.sha256(_source() + description.encode()).hexdigest()[:20]}"


def arithmetic(source: str, function: Callable[..., Any], *operands: Any) -> Tensor:
    """Return `function(floats, sizes)` as a tensor. The operands are those of `_arithmetic`."""
    _ARITHMETIC[key := _key("arithmetic", source)] = function
    return _ops().arithmetic.default(key, *operands)


def call_opaquely(node: Node, floats: Sequence[Node], host: Callable[[Node], Node]) -> None:
    """Replace `node`. `host(float)` gives a CPU tensor. If this raises, `node` stays."""
    inputs, site = node.all_input_nodes, _site(node, floats)
    _SITES[key := _key(site.name, f"{node.name} {_describe(site)}")] = site
    recorder = Recorder(node, compat.tracing_context().fake_mode, aten=False)
    values = [recorder.read(host(arg) if arg in floats else arg) for arg in inputs]
    effects, traced = site.effects, value_of(node)
    with recorder.recording():
        # The backward pass needs the old value of what the call overwrites.
        saved = effects.written if any(site.differentiable) else ()
        operands = [v.clone() if i in saved else v for i, v in enumerate(values)]
        tensors, numbers, sizes = (
            [v for v, kind in zip(operands, site.kinds, strict=True) if kind == wanted]
            for wanted in ("tensor", "float", "size")
        )
        if effects.random:
            numbers.append(torch.randint(2**62, (), device=CPU))
        outputs = list(_ops().call.default(key, tensors, numbers, [0, *sizes]))
        for i in reversed(effects.written):
            values[i].copy_(outputs.pop())
    results = [
        values[effects.returned[i]] if i in effects.returned else each
        for i, each in enumerate(leaves(traced))
    ]
    new = (i for i, x in enumerate(results) if i not in effects.returned and x is not None)
    for i, output in zip(list(new), outputs, strict=True):
        recorder.nodes(output).meta["example_value"], results[i] = results[i], output
    feed = iter(recorder.nodes(results))
    replace(node, _rebuild(traced, feed))


def _rebuild(tree: Any, feed: Iterator[Any]) -> Any:
    return [_rebuild(x, feed) for x in tree] if isinstance(tree, list | tuple) else next(feed)


def _describe(site: Site) -> str:
    """Return all that tells one site from another. For torch's ops, each process gets the same."""
    target, call = site.call.target, site.call
    name = f"{getattr(target, '__module__', '')}.{getattr(target, '__qualname__', target)}"
    if not isinstance(target, str) and not name.startswith(("torch.", "_operator.")):
        name += f" {id(target)}"  # under `allow_in_graph`, two functions may share a name
    if any(map(callable, leaves(call.arguments))):
        raise NotImplementedError("it takes a function")
    return repr(dataclasses.replace(site, call=dataclasses.replace(call, target=name)))


def _site(node: Node, floats: Sequence[Node]) -> Site:
    call = probes.Call.of(node)
    kinds = tuple(
        "float" if arg in floats else _kind(value_of(arg)) for arg in node.all_input_nodes
    )
    effects = probes.effects_of(call)
    outputs = _outputs(value_of(node), call.values, effects)
    if not outputs or any(_kind(each) != "tensor" for each in outputs):
        raise NotImplementedError("its result is no tensor")
    if any(compat.has_unbacked_sizes(each) for each in outputs):
        raise NotImplementedError("tensor data decides the shape of its result")
    if effects.random:
        _generator(outputs[0].device)  # raises for a device that keeps its generator hidden
    positions = [i for i, kind in enumerate(kinds) if kind == "tensor"]
    tracked = [i for i in positions if call.values[i].requires_grad]
    several = len(tracked) > 1 and any(t.requires_grad for t in outputs)
    reached = probes.reached_by_gradients(call) if several else set(tracked)
    return Site(
        name=name_of(node)[1],
        call=dataclasses.replace(call, values=()),
        kinds=kinds,
        effects=effects,
        device=outputs[0].device,
        shapes=tuple(tuple(n if type(n) is int else None for n in t.shape) for t in outputs),
        orders=tuple(map(_order, outputs)),
        differentiable=tuple(t.requires_grad for t in outputs),
        requires_grad=tuple(i in tracked for i in positions),
        reached=tuple(i in reached or i not in tracked for i in positions),
        samples=tuple(probes.stand_in_number(value_of(arg)) for arg in floats),
    )


def _kind(value: Any) -> str:
    if isinstance(value, torch.SymInt | int):
        return "size"
    if not isinstance(value, Tensor):
        raise NotImplementedError(f"it takes a {type(value).__name__}")
    if not compat.is_plain(value):
        raise NotImplementedError("it takes a subclass, a sparse tensor or one under torch.func")
    return "tensor"
