"""Learn what a call with no rule does, by running it on fake tensors."""

import contextlib
import dataclasses
import logging
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from .compat import dispatcher, dynamo, fakes, private
from .compat.kinds import Args, Function, Kwargs, OpOverload
from .nodes import SYMBOLIC, hint_of, leaves, name_of, subgraphs_of, tensors_in, value_of
from .tape import is_bare_symbol

log = logging.getLogger(__name__)
AUTOCAST = "float8_scalar_autocast"  # a key of `meta`
MAY_DRAW = "float8_scalar_may_draw"  # another, set by `mark_hidden_draws`
# torch's ops that take a shape from a float. Trial values would find most of them anyway.
_SHAPE_OPS = (
    *("arange", "range", "interpolate", "upsample", "upsample_nearest", "upsample_bilinear"),
    *(f"fractional_max_pool{n}d{suffix}" for n in (2, 3) for suffix in ("", "_with_indices")),
)
_TRIALS = (0.0, 1e-3, 0.3, 1.0, 2.5, 1e3, -1.0)
Autocast = tuple[tuple[str, torch.dtype], ...]


@dataclasses.dataclass(frozen=True)
class _Slot:
    index: int


@dataclasses.dataclass(frozen=True)
class Call:
    """A node's call, apart from its graph. `values` are those of the node's inputs."""

    target: Function | str
    arguments: Any
    autocast: Autocast
    values: Sequence[Any] = dataclasses.field(repr=False, default=())

    @classmethod
    def of(cls, node: Node) -> Self:
        inputs = node.all_input_nodes
        slots: dict[Node, Any] = {arg: _Slot(i) for i, arg in enumerate(inputs)}
        arguments = map_arg((node.args, node.kwargs), slots.__getitem__)
        return cls(node.target, arguments, node.meta.get(AUTOCAST, ()), [*map(value_of, inputs)])

    def bind(self, values: Sequence[object]) -> Any:
        """Return `args` and `kwargs`, with `values` for the inputs."""
        return map_aggregate(
            self.arguments, lambda each: values[each.index] if isinstance(each, _Slot) else each
        )

    def run(self, values: Sequence[object]) -> Any:
        args, kwargs = self.bind(values)
        with autocast(self.autocast):
            if isinstance(self.target, str):
                return getattr(args[0], self.target)(*args[1:], **kwargs)
            return self.target(*args, **kwargs)

    def example_inputs(self) -> list[Any]:
        """Return values that a trial may write to. Call it under `fake_mode`."""
        return [
            example_scalar(value) if isinstance(value, torch.SymFloat) else fake_like(value)
            for value in self.values
        ]

    @contextlib.contextmanager
    def fake_mode(self) -> Iterator[None]:
        env = dynamo.shape_env()
        with (
            private.TracingContext.try_get().fake_mode,
            private.enable_python_dispatcher(),
            env.ignore_fresh_unbacked_symbols(),
            torch.no_grad(),
        ):
            yield


def autocast_state() -> Autocast:
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps"))
    return tuple((device, torch.get_autocast_dtype(device)) for device in devices)


@contextlib.contextmanager
def autocast(state: Autocast) -> Iterator[None]:
    """Run a block under exactly this autocast state."""
    with contextlib.ExitStack() as stack:
        if (present := autocast_state()) != state:
            for device, _ in present:
                stack.enter_context(torch.autocast(device, enabled=False))
            for device, dtype in state:
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        yield


def example_scalar(scalar: object) -> Any:
    if hint_of(scalar) is not None:
        return hint_of(scalar)
    return 0.5 if isinstance(scalar, torch.SymFloat) else scalar


def fake_like(value: object) -> Any:
    """Return a fake tensor like `value`, with no history. Anything else stands for itself."""
    if not isinstance(value, Tensor):
        return value
    if private.is_traceable_wrapper_subclass(value):
        return value.detach()
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def layouts(result: object) -> list[object]:
    """Return what Dynamo has learnt from a result, in a form that compares without a guard."""
    return [(str(t.shape), t.dtype) if isinstance(t, Tensor) else None for t in leaves(result)]


def mark_hidden_draws(root: GraphModule) -> None:
    """Mark the custom ops that take a float inside a checkpoint, unless they say that they draw.

    Eager's checkpoint replays every draw. A graph's replays only those of ops with that tag, and
    a float may well be a probability.
    """
    if not _needs_gradients(*root.graph.output_node().all_input_nodes):
        return
    graphs = [module for module in root.modules() if isinstance(module, GraphModule)]
    for outer, call in ((module, node) for module in graphs for node in module.graph.nodes):
        if getattr(call.target, "__name__", "") == "tag_activation_checkpoint" and _needs_gradients(
            call, *call.users
        ):
            inner = (m for body in subgraphs_of(outer, call) for m in body.modules())
            for node in (n for m in inner if isinstance(m, GraphModule) for n in m.graph.nodes):
                if _may_hide_draws(node):
                    node.meta[MAY_DRAW] = True


def _needs_gradients(*nodes: Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in([*map(value_of, nodes)]))


def _may_hide_draws(node: Node) -> bool:
    if dispatcher.fake_kernel(node.target) is None:
        return False
    operands = map(value_of, leaves((node.args, node.kwargs)))
    says_so = torch.Tag.nondeterministic_seeded in dispatcher.custom_op(node.target).tags
    return not says_so and any(isinstance(each, float | torch.SymFloat) for each in operands)


def is_shape_op(node: Node) -> bool:
    return name_of(node)[1] in _SHAPE_OPS


def decides_shape(node: Node) -> bool:
    """Whether a float may affect the shape or dtype of the result."""
    call = Call.of(node)
    floats = [i for i, value in enumerate(call.values) if isinstance(value, torch.SymFloat)]
    try:
        with call.fake_mode():
            values = call.example_inputs()
            expected = layouts(call.run(values))
            fake = dispatcher.fake_kernel(call.target)
            if fake and all(is_bare_symbol(call.values[i]) for i in floats):
                # It is Python, so each use that it makes of a float becomes a guard, or shows.
                args, kwargs = call.bind([*map(fake_like, call.values)])
                return layouts(fake(*args, **kwargs)) != expected
            trials = ([*values[:i], v, *values[i + 1 :]] for i in floats for v in _TRIALS)
            with fakes.quiet_fake_errors():
                return any(_attempt(call, trial) not in (None, expected) for trial in trials)
    except Exception:
        log.debug("cannot tell what decides the shapes of %s", call.target, exc_info=True)
        return True


def _attempt(call: Call, values: list[object]) -> list[object] | None:
    try:
        return layouts(call.run(values))
    except Exception:
        return None  # the op refuses this value


@dataclasses.dataclass
class Effects:
    """What a call does besides returning new tensors. Inputs go by their positions."""

    random: bool
    written: list[int]
    returned: dict[int, int]  # the results that are written inputs

    def outputs(self, result: object, inputs: Sequence[Any]) -> list[Tensor]:
        """Return the new tensors of `result`, then the inputs that were written."""
        new = [each for i, each in enumerate(leaves(result)) if i not in self.returned]
        return tensors_in(new) + [inputs[i] for i in self.written]


def effects_of(call: Call) -> Effects:
    """Raises `NotImplementedError` if the call cannot be made pure."""
    random = []
    stores: set[int] = set()

    def note(func: OpOverload, args: Args, kwargs: Kwargs) -> object:
        random.append(torch.Tag.nondeterministic_seeded in func.tags)
        stores.update(map(fakes.storage_id, tensors_in(dispatcher.written_by(func, args, kwargs))))
        return func(*args, **kwargs)

    with call.fake_mode():
        values = call.example_inputs()
        with dispatcher.dispatch_mode(note):
            results = list(leaves(call.run(values)))
    inputs = {fakes.storage_id(t): i for i, t in enumerate(values) if isinstance(t, Tensor)}
    written = [i for store, i in inputs.items() if store in stores]
    returned = {}
    for position, result in enumerate(results):
        i = inputs.get(fakes.storage_id(result)) if isinstance(result, Tensor) else None
        if i in written and result is values[i]:
            returned[position] = i
        elif i is not None and (i in written or fakes.was_written(call.values[i])):
            raise NotImplementedError("its result is a view of an input that is written")
        if isinstance(result, (*SYMBOLIC, int, float)):
            raise NotImplementedError("its result is no tensor")
    traced = [fakes.storage_id(t) if isinstance(t, Tensor) else None for t in call.values]
    if any(operator.countOf(traced, traced[i]) > 1 for i in written):
        raise NotImplementedError("it writes to memory that two arguments share")
    return Effects(any(random), written, returned)


def reached_by_gradients(call: Call) -> set[int]:
    """Return the inputs that get a gradient. Another's stays None, which is not the same as 0."""
    wanted = [i for i, t in enumerate(call.values) if isinstance(t, Tensor) and t.requires_grad]
    reached: set[int] = set()
    for trial in (None, 0.3, 2.5):  # a special value may cut a term off
        with call.fake_mode(), torch.enable_grad(), fakes.quiet_fake_errors():
            values = call.example_inputs()
            inputs = [values[i].requires_grad_() for i in wanted]
            values = [each.clone() if i in wanted else each for i, each in enumerate(values)]
            if trial is not None:
                values = [trial if isinstance(each, float) else each for each in values]
            try:
                results = [t for t in tensors_in((call.run(values), values)) if t.requires_grad]
                # An input counts as a result only if the call wrote to it.
                results = [
                    t for t in results if fakes.was_written(t) or id(t) not in map(id, values)
                ]
                ones = list(map(torch.ones_like, results))
                found = torch.autograd.grad(results, inputs, ones, allow_unused=True)
            except Exception:
                if trial is None:
                    return set(wanted)
                continue
        reached |= {i for i, grad in zip(wanted, found, strict=True) if grad is not None}
        if len(reached) == len(wanted):
            break
    return reached
