"""Eager fusion of an RMSNorm, which then keeps only its input for backward.

The norm's own forward runs on a watched input. While its ops are the steps of an RMSNorm they are
put on a tape, which reads a copy of that input. Any other op plays the tape, and goes on as usual.
A compiler's partitioner finds the same saving by itself.
"""

import weakref
from collections.abc import Callable, Sequence
from itertools import zip_longest

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from float8_scalar import compat
from float8_scalar.formats import HIGH_PRECISION, scale_dtype
from float8_scalar.kernels.cuda import gpus
from float8_scalar.nn.fuse.hidden_calls import watch_hidden_calls
from float8_scalar.nn.fuse.watched import (
    LOCK,
    MULTIPLY,
    OBSERVERS,
    Arguments,
    Function,
    Keywords,
    Watched,
    become,
    can_watch,
    is_worth_watching,
    note_end,
)
from float8_scalar.products.checks import refuse_double_backward
from float8_scalar.products.deferred import Deferred

Op = tuple[Function, Arguments, Keywords]

_rms_norm = F.rms_norm
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHANGED = "a fused norm's input changed during its forward; leave the norm out of f8.fuse"
_NAMES: dict[object, str] = {
    getattr(owner, name): name
    for owner in (torch, Tensor)
    for name in ("pow", "square", "mean", "add", "rsqrt", "sqrt", "div")
}
_NAMES |= {Tensor.__pow__: "pow", Tensor.__radd__: "add", Tensor.__truediv__: "div"}
_NAMES |= dict.fromkeys(MULTIPLY, "mul") | {Tensor.to: "to", Tensor.float: "float"}
_NAMES |= {Tensor.type_as: "type_as"}


def _stage_after(name: str | None, operands: list[object], rank: int) -> str | None:
    """What an op gives, if it is the next step. A value of the tape stands as its stage."""
    match name, operands:
        case ("pow", ["x", 2]) | ("square", ["x"]) | ("mul", ["x", "x"]):
            return "square"
        case "mean", ["square", int(dim), True] if dim in (-1, rank - 1):
            return "mean"
        case "add", ["mean", float()] | [float(), "mean"]:
            return "mean + eps"
        case "rsqrt" | "sqrt", ["mean + eps"]:
            return name
        case ("mul", ["x", "rsqrt"] | ["rsqrt", "x"]) | ("div", ["x", "sqrt"]):
            return "unit"
    return None


def _run(ops: list[Op], source: Tensor, steps: Sequence[Tensor | None] = ()) -> Tensor:
    """The last op's result. Each of `steps` becomes the result of its op."""
    values = [source]
    for (func, args, kwargs), step in zip_longest(ops, steps):
        value = func(*(values[x] if type(x) is _Place else x for x in args), **kwargs)
        assert isinstance(value, Tensor)
        # A view, since a hook on saved tensors may hold the result itself.
        values.append(become(step, value.view_as(value)) if isinstance(step, Step) else value)
    return values[-1]


class _Place(int):
    """The index of a value on a tape, which it stands for among an op's arguments."""


class Tape:
    """The ops so far. Value 0 is the copy of the input, and value `i` the result of op `i`."""

    def __init__(self, x: Tensor) -> None:
        watch_hidden_calls()
        self.source, self.context, self.eps = x.clone(), compat.recording_context(), 0.0
        self.ops: list[Op] = []
        self.steps: list[weakref.ref[Step]] = []
        self.is_played = self.is_fused = False

    def play(self) -> None:
        """Give each step that is still alive the value, and the history, that it would have had.

        A checkpoint that began since must not see this, as its recomputation would show it less.
        """
        self.is_played, is_later = True, self.context != compat.recording_context()
        context = compat.unrecorded() if is_later else compat.NO_CONTEXT
        with context, torch.inference_mode(False), torch.enable_grad():
            _run(self.ops, self.source, [each() for each in self.steps])


def _rule(func: Function, args: Arguments, kwargs: Keywords) -> object:
    ours = [x for x in args if isinstance(x, NormInput | Step)]
    tapes = {x.tape for x in ours if x.tape is not None}
    tape = next(iter(tapes), None)
    asked = compat.tree_leaves((args, kwargs)) if func in OBSERVERS else ()
    if any(isinstance(x, Step) and x.tape.is_fused for x in asked):
        raise RuntimeError(
            "this value is a step of a fused RMSNorm, so no gradient passes through it; ask for "
            "its gradient before the norm's forward goes on, or leave the norm out of f8.fuse"
        )
    if func is _rms_norm and type(x := args[0]) is NormInput:
        return _whole_norm(x, *args[1:], **kwargs)
    if not ours or len(tapes) > 1 or len({id(x) for x in ours if type(x) is NormInput}) > 1:
        return NotImplemented
    if tape is not None and (tape.is_played or tape.context != compat.recording_context()):
        return NotImplemented
    first, name = ours[0], _NAMES.get(func)
    others = [x for x in args if not isinstance(x, NormInput | Step)]
    if name == "mul" and first.stage == "unit" and len(others) == 1 and not kwargs:
        return _weighted(first, others[0])  # type: ignore[arg-type]
    stage, dtype = _step(name, args, kwargs, first)
    if stage is None:
        return NotImplemented
    if name in ("to", "float", "type_as"):
        if dtype is first.dtype:
            return first
        func, args, kwargs = Tensor.to, (first, dtype), {}
    tape = _tape_for(ours, tape)
    if stage == "mean + eps":
        tape.eps = others[0]
    places = [_Place(x.index) if isinstance(x, NormInput | Step) else x for x in args]
    tape.ops.append((func, places, kwargs))
    shape = tape.source.shape
    shape = shape if stage in ("x", "square", "unit") else torch.Size((*shape[:-1], 1))
    step = _Step.apply(tape.source, tape, shape, dtype)
    step.__class__, step.tape, step.stage, step.index = Step, tape, stage, len(tape.ops)
    tape.steps.append(weakref.ref(step))
    return step


def _step(
    name: str | None, args: Arguments, kwargs: Keywords, first: "NormInput | Step"
) -> tuple[str | None, torch.dtype]:
    """The stage and the dtype of an op's result. Statistics are taken in float32 or wider."""
    wide = scale_dtype(first.dtype)
    if name in ("to", "float", "type_as") and first is args[0]:
        given = [*args[1:], *kwargs.values()] or [torch.float32]
        dtype = given[0].dtype if name == "type_as" else given[0]
        is_cast = len(given) == 1 and isinstance(dtype, torch.dtype) and dtype in HIGH_PRECISION
        is_cast &= name != "type_as" or given[0].device == first.device
        is_step = is_cast and (first.stage == "unit" or (first.stage == "x" and dtype is wide))
        return first.stage if is_step else None, dtype
    if not kwargs.keys() <= {"dim", "keepdim"}:
        return None, wide
    operands = [x.stage if isinstance(x, NormInput | Step) else x for x in args]
    operands += [kwargs[key] for key in ("dim", "keepdim") if key in kwargs]
    if not all(type(x) in (str, int, float, bool) for x in operands):
        return None, wide
    stage = _stage_after(name, operands, first.ndim)
    is_wide = all(x.dtype is wide for x in args if isinstance(x, Tensor))
    return stage if is_wide or stage == "unit" else None, wide


def _tape_for(operands: "list[NormInput | Step]", tape: Tape | None) -> Tape:
    """The input may have other tensors on its memory, so each later read is checked."""
    for x in operands:
        if isinstance(x, NormInput):
            if tape is not None and x.tape is tape and len(tape.ops) > 0:
                bits = _INTEGERS[x.element_size()]
                same = (x.detach().view(bits) == tape.source.detach().view(bits)).all()
                compat.require(same, _CHANGED)
            tape = x.tape = tape or Tape(x)
    assert tape is not None
    return tape


def _weighted(unit: "Step", gain: object) -> object:
    """The last step. `gain` is the weight, or what the forward has made of it."""
    tape = unit.tape
    if not isinstance(gain, Tensor) or type(gain) not in compat.PLAIN_TYPES:
        return NotImplemented
    if gain.shape != unit.shape[-1:] or gain.device != unit.device or not gain.is_floating_point():
        return NotImplemented

    tape.is_fused, ops = True, tape.ops[: unit.index]
    _held = compat.accumulators_of(gain)
    return _Norm.apply(tape.source, gain, tape.eps, lambda x, gain: _run(ops, x) * gain)


def _whole_norm(
    x: "NormInput", shape: list[int], weight: object = None, eps: float | None = None
) -> object:
    """On a GPU, torch's own kernel keeps as little."""
    if x.is_cuda or type(weight) not in compat.PLAIN_TYPES or tuple(shape) != x.shape[-1:]:
        return NotImplemented
    epsilon = torch.finfo(scale_dtype(x.dtype)).eps if eps is None else eps
    _held = compat.accumulators_of(weight)  # type: ignore[arg-type]
    return _Norm.apply(x.clone(), weight, epsilon, lambda x, w: _rms_norm(x, shape, w, eps))


class NormInput(Watched):
    """A real tensor, which has this class during its norm's forward."""

    tape: Tape | None = None
    stage, index = "x", 0  # type: ignore[assignment]
    rule = staticmethod(_rule)

    @compat.outside_graphs
    def as_plain(self) -> Tensor:
        with LOCK:
            if "norm" in vars(self):  # else another thread was first
                vars(self).pop("tape", None)
                note_end(vars(self).pop("norm"))
                self.__class__ = Tensor  # type: ignore[assignment]
        return self


class Step(Watched, Deferred):  # type: ignore[misc]
    tape: Tape
    stage: str
    index: int  # type: ignore[assignment]
    has_memory = False
    rule = staticmethod(_rule)

    @compat.outside_graphs
    def as_plain(self) -> Tensor:
        with compat.without_subclass_overrides():
            self.tape.play()
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: compat.OpOverload, types: tuple[type, ...], *given: compat.OpArgument
    ) -> object:
        """TorchScript and C++ come this way, too late to make the step a tensor."""
        if op is not torch.ops.aten.detach.default and any(
            each.alias_info for each in compat.arguments(op)
        ):
            raise RuntimeError(f"{op} cannot reach a step of a fused norm; leave it out of f8.fuse")
        return super().__torch_dispatch__(op, types, *given)


class _Step(torch.autograd.Function):
    """Its backward runs only if the step was given to an autograd function of the model's own."""

    @staticmethod
    def forward(
        ctx: compat.Context, source: Tensor, tape: Tape, shape: torch.Size, dtype: torch.dtype
    ) -> Deferred:
        ops, copy = [*tape.ops], source.detach()
        ctx.ops, ctx.source = ops, copy
        return Deferred(shape, dtype, source.device, lambda: _run(ops, copy))

    @staticmethod
    @compat.outside_graphs
    def backward(ctx: compat.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        return *_through(lambda x: _run(ctx.ops, x), [ctx.source], grad), None, None, None


class _Norm(torch.autograd.Function):
    """Backward runs the norm again: on a GPU as torch's one kernel, and else by the same ops."""

    @staticmethod
    def forward(
        ctx: compat.Context, x: Tensor, gain: Tensor, eps: float, forward: Callable[..., Tensor]
    ) -> Tensor:
        ctx.save_for_backward(x, gain)
        ctx.eps, ctx.ops = eps, forward
        return forward(x, gain)

    @staticmethod
    @compat.outside_graphs
    def backward(ctx: compat.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        def norm(x: Tensor, gain: Tensor) -> Tensor:
            dtype = torch.promote_types(x.dtype, gain.dtype)
            return _rms_norm(x.to(dtype), gain.shape, gain.to(dtype), ctx.eps).to(grad.dtype)

        with compat.no_autocast(grad.device):
            again = ctx.ops if gpus.gpu_at(grad.device) is None else norm
            return *_through(again, ctx.saved_tensors, grad), None, None


def _through(
    function: Callable[..., Tensor], inputs: list[Tensor], grad: Tensor
) -> list[Tensor | None]:
    """The gradients of `inputs`, by running `function` again."""
    is_nested = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [
            x if is_nested and x.requires_grad else x.detach().requires_grad_() for x in inputs
        ]
        return [*torch.autograd.grad(function(*inputs), inputs, grad, create_graph=is_nested)]


def watch_input(module: Module, args: Arguments, kwargs: Keywords) -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled() and is_worth_watching(module):
        for x in (*args, *kwargs.values())[:1]:
            with LOCK:
                x = x.as_plain() if isinstance(x, Watched) else x
                if can_watch(x) and x.requires_grad and x.dtype in HIGH_PRECISION:
                    x.__class__, vars(x)["norm"] = NormInput, module


def release_input(module: Module, args: Arguments, kwargs: Keywords, output: object) -> None:
    if not torch.compiler.is_compiling():
        for x in (*args, *kwargs.values(), output):
            with LOCK:
                if isinstance(x, NormInput | Step):
                    x.as_plain()


HOOKS = watch_input, release_input
