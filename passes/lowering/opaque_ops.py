"""The custom ops that run a call as eager does, where the compiler does not look.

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

from .. import fake_calls
from ..compat import dispatcher, fakes, private
from ..compat.kinds import Args, Function, Kwargs, OpOverload
from ..nodes import CPU

_SOURCE = Path(__file__).read_bytes()
# Graphs name their calls by key. The back end fills this before any compile cache is asked.
_SITES: dict[str, "CallSite"] = {}
_ARITHMETIC: dict[str, Callable[..., Any]] = {}


@dataclasses.dataclass(frozen=True)
class CallSite:
    """One call of a graph. Its outputs are the new tensors of its result, then what it wrote."""

    name: str
    call: fake_calls.Call
    kinds: tuple[str, ...]  # of each input: "tensor", "float" or "size"
    effects: fake_calls.Effects
    device: torch.device
    shapes: tuple[tuple[int | None, ...], ...]  # of each output; None for a dynamic size
    dtypes: tuple[torch.dtype, ...]
    orders: tuple[tuple[int, ...], ...]  # of each output's dimensions in memory
    differentiable: tuple[bool, ...]
    requires_grad: tuple[bool, ...]  # of each tensor input
    reached: tuple[bool, ...]  # whether each tensor input gets a gradient
    samples: tuple[float, ...] = dataclasses.field(repr=False)  # floats that the op accepts

    def outputs(self, tensors: Sequence[Tensor], floats: Any, sizes: list[int]) -> list[Tensor]:
        feeds = {"tensor": iter(tensors), "float": iter(floats), "size": iter(sizes[1:])}
        values = [next(feeds[kind]) for kind in self.kinds]
        for i in self.effects.written:
            values[i] = values[i].clone()
        return self.effects.outputs(self.call.run(values), values)

    @contextlib.contextmanager
    def seeded(self, scalars: list[Tensor]) -> Iterator[list[float]]:
        """Yield the floats. A random call's last scalar is its seed."""
        floats = [scalar.item() for scalar in scalars]
        if not self.effects.random:
            yield floats
            return
        generator = generator_of(self.device)
        state = generator.get_state()
        generator.manual_seed(int(floats.pop()))
        try:
            yield floats
        finally:
            generator.set_state(state)

    @functools.cached_property
    def replays(self) -> bool:
        """Whether the backward pass hands an op its old outputs, where it would run it again."""
        return dispatcher.returns_only_tensors(self.call.target) and not self.effects.written


def generator_of(device: torch.device) -> torch.Generator:
    if device.type in ("cpu", "meta"):
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]


def _dense(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)


def _fresh(
    tensors: Sequence[Tensor], orders: Sequence[tuple[int, ...]], others: Sequence[Tensor]
) -> list[Tensor]:
    """Return tensors with the layout that the compiler was promised, and memory of their own."""
    seen, results = set(map(fakes.storage_id, others)), []
    for tensor, order in zip(tensors, orders, strict=True):
        tensor = tensor.detach()
        dense = tensor.permute(order).is_contiguous() and not tensor.storage_offset()
        if not dense or fakes.storage_id(tensor) in seen:
            tensor = _dense(tensor, order).copy_(tensor)
        seen.add(fakes.storage_id(tensor))
        results.append(tensor)
    return results


def _leaves(tensors: Sequence[Tensor], flags: Sequence[object]) -> list[Tensor]:
    return [t.detach().requires_grad_(bool(flag)) for t, flag in zip(tensors, flags, strict=True)]


def _forward(
    key: str, tensors: list[Tensor], scalars: list[Tensor], sizes: list[int]
) -> list[Tensor]:
    site = _SITES[key]
    with site.seeded(scalars) as floats:
        if site.effects.random and any(site.differentiable):
            # Attention picks its kernel, and so its draws, by whether gradients are needed.
            with dispatcher.autograd_inside_kernel():
                outputs = site.outputs(_leaves(tensors, site.requires_grad), floats, sizes)
        else:
            outputs = site.outputs(tensors, floats, sizes)
    if len(outputs) != len(site.shapes) or not all(map(_fits, outputs, site.shapes)):
        raise RuntimeError(
            f"{site.name} returned the shapes {[tuple(t.shape) for t in outputs]} for the floats "
            f"{floats}, but was compiled for {list(site.shapes)}. Give it a fake kernel that "
            "computes its shapes from these floats, or compile with dynamic=False."
        )
    # Under autocast, a custom op may return another dtype than its fake kernel does.
    return _fresh(list(map(Tensor.to, outputs, site.dtypes)), site.orders, tensors)


def _fits(tensor: Tensor, shape: tuple[int | None, ...]) -> bool:
    sizes = zip(shape, tensor.shape, strict=False)
    return tensor.ndim == len(shape) and all(wanted in (None, size) for wanted, size in sizes)


def _fake_forward(
    key: str, tensors: list[Tensor], scalars: list[Tensor], sizes: list[int]
) -> list[Tensor]:
    site = _SITES[key]
    with private.enable_python_dispatcher():
        outputs = site.outputs(tensors, site.samples, sizes)
    return list(map(_dense, outputs, site.orders))


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.key, tensors, scalars, ctx.sizes = inputs
    site = _SITES[ctx.key]
    ctx.counts = len(tensors), len(scalars)
    ctx.wanted = [int(t.requires_grad and a) for t, a in zip(tensors, site.reached, strict=True)]
    ctx.save_for_backward(*tensors, *scalars, *(output if site.replays else ()))
    flags = zip(output, site.differentiable, strict=True)
    ctx.mark_non_differentiable(*(tensor for tensor, flag in flags if not flag))
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, grads: list[Tensor | None]
) -> tuple[None, list[Tensor | None], list[None], None]:
    saved, (n, m) = list(ctx.saved_tensors), ctx.counts
    used = [i for i, grad in enumerate(grads) if grad is not None]
    given = [grads[i] for i in used]
    operands = saved[:n], saved[n : n + m], ctx.sizes, saved[n + m :]
    found = iter(_ops().call_backward(ctx.key, *operands, given, used, ctx.wanted))
    return None, [next(found) if flag else None for flag in ctx.wanted], [None] * m, None


def _backward(key: str, tensors: list[Tensor], scalars: list[Tensor], *rest: Any) -> list[Tensor]:
    """Build eager's own autograd graph of the call, and run it. Its formulas may test the float."""
    site, (sizes, old, grads, used, wanted) = _SITES[key], rest
    pending = [tensor.detach() for tensor in old]

    def replay(func: OpOverload, args: Args, kwargs: Kwargs) -> object:
        if not pending or dispatcher.op_name(func) != dispatcher.op_name(site.call.target):
            return func(*args, **kwargs)
        return dispatcher.as_returned_by(func, [pending.pop(0) for _ in old])

    with dispatcher.autograd_inside_kernel():
        tracked = _leaves(tensors, list(map(max, wanted, site.requires_grad)))
        inputs = [tensor for tensor, flag in zip(tracked, wanted, strict=True) if flag]
        mode = dispatcher.dispatch_mode(replay) if old else contextlib.nullcontext()
        with site.seeded(scalars) as floats, mode:
            outputs = site.outputs(tracked, floats, sizes)
        pairs = [(outputs[i], g) for i, g in zip(used, grads, strict=True)]
        live = [pair for pair in pairs if pair[0].requires_grad]
        found = torch.autograd.grad(
            [output for output, _ in live], inputs, [g for _, g in live], materialize_grads=True
        )
    return _fresh(found, [tuple(range(t.ndim)) for t in found], [*tensors, *old, *grads])


def _fake_backward(key: str, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, flag in zip(tensors, rest[-1], strict=True) if flag]


def _arithmetic(key: str, scalars: list[Tensor], sizes: list[int], dtype: torch.dtype) -> Tensor:
    value = _ARITHMETIC[key]([scalar.item() for scalar in scalars], sizes)
    return torch.tensor(float(value) if dtype.is_floating_point else value, dtype=dtype, device=CPU)


def _fake_arithmetic(
    key: str, scalars: list[Tensor], sizes: list[int], dtype: torch.dtype
) -> Tensor:
    return torch.empty((), dtype=dtype, device=CPU)


@functools.cache
def _ops() -> Any:
    call = "str key, Tensor[] tensors, Tensor[] scalars, SymInt[] sizes"
    more = "Tensor[] outputs, Tensor[] grads, int[] used, int[] wanted"
    scalars = "str key, Tensor[] scalars, SymInt[] sizes, ScalarType dtype"
    for name, schema, kernel, fake in (
        ("call", f"({call}) -> Tensor[]", _forward, _fake_forward),
        ("call_backward", f"({call}, {more}) -> Tensor[]", _backward, _fake_backward),
        ("arithmetic", f"({scalars}) -> Tensor", _arithmetic, _fake_arithmetic),
    ):
        # A CUDA graph would replay the floats that it recorded.
        torch.library.define(f"python_floats::{name}", schema, tags=[torch.Tag.cudagraph_unsafe])
        torch.library.impl(f"python_floats::{name}", "CompositeExplicitAutograd", kernel)
        torch.library.register_fake(f"python_floats::{name}", fake)
    torch.library.register_autograd("python_floats::call", _differentiate, setup_context=_save)
    return torch.ops.python_floats


def _key(name: str, description: str) -> str:
    # AOTAutograd inlines `_differentiate`, so a cached graph must not outlive this file.
    return f"{name} {hashlib.sha256(_SOURCE + description.encode()).hexdigest()[:20]}"


def arithmetic(source: str, function: Function, *operands: object) -> Tensor:
    """Return `function(floats, sizes)` as a tensor. The operands are those of `_arithmetic`."""
    _ARITHMETIC[key := _key("arithmetic", source)] = function
    return _ops().arithmetic.default(key, *operands)


def call(description: str, site: CallSite, *operands: object) -> list[Tensor]:
    """Return the outputs of `site`. The operands are those of `_forward`."""
    _SITES[key := _key(site.name, description)] = site
    return _ops().call.default(key, *operands)
