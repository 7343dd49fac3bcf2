"""Eager fusion of sibling layers and of gated MLPs.

A *sealed* tensor is watched, and no other tensor has its memory. So layers that read it can share
one cast, and its activation can wait for the cast of the next product.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import Module

from float8_scalar import compat
from float8_scalar.kernels.cuda import gpus
from float8_scalar.nn.fuse.hidden_calls import watch_hidden_calls
from float8_scalar.nn.fuse.watched import (
    LOCK,
    MULTIPLY,
    OBSERVERS,
    PASSES,
    Arguments,
    Function,
    Keywords,
    Watched,
    become,
    can_watch,
    is_worth_watching,
    note_end,
)
from float8_scalar.products import gated
from float8_scalar.products.deferred import Deferred
from float8_scalar.products.formula import SharedCasts

_SILU, _GELU = F.silu, F.gelu
# Adapters do this with a layer's input. It only reads, and gives new memory or the same object.
READERS = {F.linear, F.dropout, Tensor.to}


def activation_of(func: object, args: Arguments, kwargs: Keywords) -> str | None:
    """The kernels' name for this call, if it is an activation that they have."""
    if func is _SILU and not any(args[1:]) and not any(kwargs.values()):
        return "silu"
    if func is _GELU and len(args) == 1 and kwargs.keys() <= {"approximate"}:
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(kwargs.get("approximate", "none"))
    return None


def context_of(device: torch.device) -> tuple[object, ...]:
    """Work may move between two ops only if this is the same for both."""
    return gpus.stream_of(device), *compat.recording_context()


class Seal:
    """One piece of memory. `compact` is None for an input, and else that of a gated MLP.

    C++ code and DLPack take an address with no word to a tensor's class. So between our own reads
    the memory is *armed*: it is copy-on-write, which taking an address undoes. That ends the seal.
    """

    def __init__(self, tensors: list[Tensor], owner: object, compact: bool | None) -> None:
        watch_hidden_calls()
        self.owner, self.memory = owner, tensors[0].detach()
        self.compact, self.context = compact, context_of(tensors[0].device)
        self.members: list[weakref.ref[Tensor]] = []
        self.readers: list[weakref.ref[GatedValue]] = []
        self.casts: SharedCasts = {}
        self.copy: Tensor | None = None  # of gate or up, to tell a write from a read
        self.is_armed = self.is_lifted = self.was_reached = self.was_written = False
        self.adopt(tensors)
        self.arm()

    def __del__(self) -> None:
        """Autograd may keep the memory, and `record_stream` ignores it while it is armed."""
        if self.is_armed:
            self.copy = None
            self.memory.data_ptr()

    def adopt(self, tensors: list[Tensor]) -> None:
        for x in tensors:
            x.__class__, vars(x)["seal"] = Sealed, self
            self.members.append(weakref.ref(x))

    def waiting(self) -> list["GatedValue"]:
        """The values that have yet to read it."""
        values = (each() for each in self.readers)
        return [x for x in values if isinstance(x, GatedValue) and x.seals]

    def arm(self) -> None:
        """Take the memory as it is now for what the casts or the readers stand for."""
        self.state = compat.sharing_state(self.memory)
        if self.is_lifted:
            return None
        if self.was_reached or (copy := compat.lazy_copy(self.memory)) is None:
            return self.lift()
        self.is_armed, self.copy = True, copy if self.waiting() else None

    def disarm(self) -> None:
        """Before any read of ours, which would count as taking the address, and copy gate or up."""
        if self.is_armed:
            if not compat.is_untouched(self.memory):
                self.was_reached = True
                if self.copy is not None and self.waiting():
                    self.was_written = not _same_bits(self.memory, self.copy)
            self.is_armed, self.copy = False, None
            self.memory.data_ptr()

    def holds(self) -> bool:
        """Whether the casts of an input still stand for it. This disarms it."""
        self.disarm()
        users, version = compat.sharing_state(self.memory)
        is_alone = users <= self.state[0] and version == self.state[1] and not self.was_reached
        return is_alone and self.context == context_of(self.memory.device)

    def lift(self) -> None:
        note_end(self.owner)
        self.is_lifted = True
        self.disarm()
        for value in self.waiting():
            value.values()
        for x in (each() for each in self.members):
            if x is not None and vars(x).pop("seal", None) is self:
                x.__class__ = Tensor


def _same_bits(first: Tensor, second: Tensor) -> bool:
    with compat.without_dispatch_modes():
        return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


@contextmanager
def reading(seals: list[Seal]) -> Iterator[None]:
    """Inside, gate and up are as they were when their readers were made."""
    seals = [*dict.fromkeys(seals)]
    for seal in seals:
        seal.disarm()
    if any(seal.was_written and seal.waiting() for seal in seals):
        raise RuntimeError(
            "TorchScript or an extension wrote to the gate or the up of a fused MLP before its "
            "activation was computed; write to a clone, or leave the MLP out of f8.fuse"
        )
    try:
        yield
    finally:
        for seal in seals:
            seal.arm()


def _rule(func: Function, args: Arguments, kwargs: Keywords) -> object:
    x = args[0] if args else None
    if func in OBSERVERS:
        return _observed(func, args, kwargs)
    if func in MULTIPLY and len(args) == 2 and not kwargs:
        return _multiplied(*(args if isinstance(x, GatedValue) else args[::-1]))
    if not isinstance(x, Sealed) or x.seal.context != context_of(x.device):
        return NotImplemented
    seal = x.seal
    if seal.compact is None:
        others = (*args[1:], *kwargs.values())
        is_read = func in READERS and not kwargs.get("inplace") and all(map(_is_ordinary, others))
        if is_read and seal.holds():
            result = func(*args, **kwargs)
            seal.arm()  # autograd may keep a view
            return result
    elif func in (Tensor.chunk, torch.chunk):  # of a layer that holds gate above up
        seal.adopt(list(halves := func(*args, **kwargs)))  # type: ignore[call-overload]
        return halves
    elif activation := activation_of(func, args, kwargs):
        with reading([seal]):
            value, gate = gated.activated(x, activation, seal.compact)
            return _watched(value, [seal], gate)
    return NotImplemented


def _is_ordinary(x: object) -> bool:
    return not isinstance(x, Tensor) or type(x) in compat.PLAIN_TYPES


def _multiplied(value: object, up: object) -> object:
    if not (isinstance(value, GatedValue) and value.gate and value.known is None):
        return NotImplemented
    if not isinstance(up, Sealed) or up.seal.compact is None:
        return NotImplemented
    fits = (value.shape, value.dtype, value.device) == (up.shape, up.dtype, up.device)
    if not fits or not value.context == up.seal.context == context_of(up.device):
        return NotImplemented
    value.is_consumed = True
    with reading(seals := [*value.seals, up.seal]):
        hidden = _watched(gated.multiplied(value, value.gate, up), seals, None)
        if hidden.grad_fn is not None:
            hidden.grad_fn.register_prehook(partial(_lift_each, [*map(weakref.ref, seals)]))
        return hidden


@compat.outside_graphs
def _lift_each(seals: list[weakref.ref[Seal]], _: object) -> None:
    """A seal lasts until backward if the model has kept a value. Backward's kernels take the
    addresses of gate and up, which would copy both."""
    for seal in filter(None, (each() for each in seals)):
        with LOCK:
            seal.lift()


def _watched(value: Deferred, seals: list[Seal], gate: gated.Gate | None) -> "GatedValue":
    value.__class__ = GatedValue
    assert isinstance(value, GatedValue)
    value.seals, value.gate, value.context = seals, gate, seals[0].context
    for seal in seals:
        seal.readers.append(weakref.ref(value))
    return value


def _observed(func: Function, args: Arguments, kwargs: Keywords) -> object:
    """The gradient from a product that has consumed a value arrives at that very object."""
    if func not in PASSES:
        return func(*args, **kwargs) if _is_consumed(args[0]) else NotImplemented
    is_grad = func is torch.autograd.grad
    inputs = args[1] if is_grad else kwargs.get("inputs")
    inputs = [inputs] if isinstance(inputs, Tensor) else inputs or ()
    if not any(map(_is_consumed, inputs)):
        return NotImplemented
    for x in () if is_grad else filter(_is_consumed, inputs):
        x.retain_grad()
    edges = [get_gradient_edge(x) if _is_consumed(x) else x for x in inputs]
    with compat.with_subclass_overrides():
        if is_grad:
            return func(args[0], edges, **kwargs)
        return func(*args, **{**kwargs, "inputs": edges})


def _is_consumed(x: object) -> bool:
    return isinstance(x, GatedValue) and x.is_consumed


class Sealed(Watched):
    """A real tensor, which has this class until its seal is lifted."""

    seal: Seal
    rule = staticmethod(_rule)

    @compat.outside_graphs
    def as_plain(self) -> Tensor:
        with LOCK:
            if "seal" in vars(self):  # else another thread was first
                self.seal.lift()
        return self


class GatedValue(Watched, Deferred):  # type: ignore[misc]
    """The activation of a sealed gate, or that times a sealed up."""

    seals: list[Seal]  # of what it has yet to read
    gate: gated.Gate | None  # of an activation
    context: tuple[object, ...]
    is_consumed = is_linked = has_memory = False
    rule = staticmethod(_rule)

    def values(self) -> Tensor:
        """A mode that began since must not see this, or a recomputation would show it less."""
        with compat.without_subclass_overrides(), torch.inference_mode(self.is_inference()):
            is_later = self.context != context_of(self.device)
            with reading(self.seals), compat.unrecorded() if is_later else compat.NO_CONTEXT:
                values, self.seals = super().values(), []
                return values

    @compat.outside_graphs
    def as_plain(self) -> Tensor:
        with compat.without_subclass_overrides(), torch.inference_mode(self.is_inference()):
            plain = self.values()
            if self.requires_grad and not plain.requires_grad and not self.is_linked:
                self.is_linked = True
                with torch.enable_grad():
                    plain = self.known = _Values.apply(self)
            return plain if self.is_consumed else become(self, plain)


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: compat.Context, value: GatedValue) -> Tensor:
        return value.values()

    @staticmethod
    def backward(ctx: compat.Context, grad: Tensor) -> Tensor:
        return grad


def seal(x: object, owner: Module) -> None:
    """Seal an input, if it is the only way to its memory. The base of a view is sealed too.

    A selective checkpoint counts its ops, so there nothing may depend on who else holds `x`.
    Torch's tracers take no subclass that they do not know.
    """
    with LOCK:
        is_traced = compat.in_selective_checkpoint() or compat.is_traced_by_a_mode()
        if isinstance(x, Tensor) and can_watch(x) and not is_traced:
            _seal_if_alone(x, owner)


def _seal_if_alone(x: Tensor, owner: Module) -> None:
    base = compat.view_base(x)
    tensors = [x] if base is None else [x, base]
    is_ours = type(tensors[-1]) is Tensor and x.untyped_storage().resizable()  # unlike NumPy's
    is_ours &= compat.holders(x) == 1 and (base is None or compat.holders(base) == 2)
    if is_ours and is_worth_watching(owner) and compat.sharing_state(x)[0] == len(tensors):
        Seal(tensors, owner, None)


def seal_inputs(module: Module, args: Arguments, kwargs: Keywords) -> None:
    if not torch.compiler.is_compiling():
        for x in (*args, *kwargs.values()):
            seal(x, module)


def lift_inputs(module: Module, args: Arguments, kwargs: Keywords, output: object) -> None:
    """Nothing is remembered past the call: a CUDA graph, for one, writes with no sign at all."""
    if not torch.compiler.is_compiling():
        for x in (*args, *kwargs.values()):
            with LOCK:
                if isinstance(x, Sealed):
                    x.seal.lift()


def seal_output(module: Module, args: Arguments, kwargs: Keywords, output: object) -> None:
    if not torch.compiler.is_compiling():
        seal(output, module)


HOOKS = seal_inputs, lift_inputs, seal_output
