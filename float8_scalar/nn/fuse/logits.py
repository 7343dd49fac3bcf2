"""Logits that are computed only if something other than the loss reads them.

While a model runs with labels, its output layer returns `Logits`. They follow the scaling, soft cap
and reshaping that the model's own code applies, and its `cross_entropy` becomes the sliced one.
"""

import inspect
import math
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from float8_scalar import compat
from float8_scalar.compat import OpArgument
from float8_scalar.nn.loss import Squash, loss_of
from float8_scalar.products import checks
from float8_scalar.products.deferred import Deferred

_HEAD, _MODEL = "float8_scalar.head", "float8_scalar.labels"
_NO_HEAD = "get_output_embeddings() gives no plain nn.Linear"
_STALE = (
    "these logits were left uncomputed by f8.fuse(loss=True), and the output layer has since been "
    "changed, or freed by FSDP2; read them before the backward pass, or fuse without loss"
)
_BYPASSED = (
    "after f8.fuse(loss=True), the loss's gradient does not pass through the logits, so a hook on "
    "them would miss it; hook the output layer, or fuse without loss"
)
# These need no values. Nor do attributes, but for those that are tensors.
_METADATA = ("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "__len__")
_TENSOR_ATTRIBUTES = ("data", "grad", "T", "mT", "H", "mH", "real")
_SCALINGS = {"mul": 1, "__mul__": 1, "__rmul__": 1, "div": -1, "__truediv__": -1}
_CASTS = ("float", "to", "contiguous")
_RESHAPES = ("view", "reshape", "flatten", "__getitem__")
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


class _Source:
    """The output layer's operands, which all the logits of one call share."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight, self.bias, self.dtype = weight, bias, dtype
        self.fuses = True  # nothing has read the logits
        self.is_bypassed = False  # a loss has been taken without them
        self.sample = self._sample()

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        with compat.no_autocast(hidden.device):
            return F.linear(
                hidden, weight.to(self.dtype), bias if bias is None else bias.to(self.dtype)
            )

    @torch.no_grad()
    def _sample(self) -> Tensor:
        """It shows even the writes that change no version counter, as a fused optimizer's."""
        weight = self.weight
        with compat.no_autocast(weight.device):
            ramp = torch.linspace(-1, 2, weight.shape[1], dtype=weight.dtype, device=weight.device)
            return F.linear(ramp, weight, self.bias)

    def check_unchanged(self) -> None:
        is_there = self.weight.untyped_storage().nbytes() > 0  # FSDP frees it
        if not is_there or not torch.allclose(self._sample(), self.sample, 0, 0, equal_nan=True):
            raise RuntimeError(_STALE)


class Logits(Deferred):
    source: _Source
    hidden: Tensor  # shaped as these are, but for the last dimension
    squash: Squash
    followers: list[weakref.ref["Logits"]]
    hooks: list[Callable[[Tensor], object]]
    make: Callable[[], Tensor]
    _ordinary: Tensor | None = None

    def ordinary(self) -> Tensor:
        """What the unfused model has in their place, with its graph and its views. Those that
        follow from it are made now too, since a write may come next."""
        if self._ordinary is None:
            self.source.fuses = False
            with (
                torch.inference_mode(self.is_inference()),
                torch.set_grad_enabled(self.requires_grad),
            ):
                made = self.make()
            if self._ordinary is None:  # or else a parent has made it meanwhile
                self._ordinary = made
                for hook in self.hooks:
                    made.register_hook(hook)
                for follower in (each() for each in self.followers):
                    if follower is not None:
                        follower.ordinary()
        return self._ordinary

    def values(self) -> Tensor:
        """For a caller that is below autograd, such as a custom function."""
        with compat.without_subclass_overrides():
            return self.ordinary().detach()

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls,
        func: Callable[..., object],
        types: object,
        args: tuple[OpArgument, ...] = (),
        kwargs: Mapping[str, OpArgument] | None = None,
    ) -> object:
        kwargs, name, x = kwargs or {}, getattr(func, "__name__", ""), args[0] if args else None
        attribute = getattr(getattr(func, "__self__", None), "__name__", None)
        with compat.without_subclass_overrides():
            if name in _METADATA or (name == "__get__" and attribute not in _TENSOR_ATTRIBUTES):
                return func(*args, **kwargs)
            if name == "register_hook" and _is_fsdps(args[1]):
                x.hooks.append(args[1])  # type: ignore[union-attr]
                return func(*args)
            if isinstance(x, Logits):
                if name in ("register_hook", "retain_grad") and x.source.is_bypassed:
                    raise RuntimeError(_BYPASSED)
                if x.source.fuses and func is F.cross_entropy:
                    result = _loss(x, args, kwargs)
                else:
                    result = _follower(x, name, func, args[1:], kwargs) if x.source.fuses else None
                if result is not None:
                    return result
            args, named = compat.tree_map_only(Logits, Logits.ordinary, (args, kwargs))
        return func(*args, **named)


def _is_fsdps(hook: object) -> bool:
    return getattr(getattr(hook, "func", hook), "__module__", "").startswith("torch.distributed")


class _Later(torch.autograd.Function):
    """`function` of the inputs, as `Logits` with a place in the graph. A custom function, which
    no override sees, reaches the weights through that."""

    @staticmethod
    def forward(
        ctx: compat.Context,
        function: Callable[..., Tensor],
        blank: Callable[[], Logits],
        *inputs: Tensor | None,
    ) -> Logits:
        ctx.save_for_backward(*inputs)
        ctx.function, result = function, blank()
        result.make = lambda: function(
            *(x.ordinary() if isinstance(x, Logits) else x for x in inputs)
        )
        return result

    @staticmethod
    def backward(ctx: compat.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        checks.refuse_double_backward()
        pairs = zip(map(_plain, ctx.saved_tensors), needs, strict=True)
        inputs = [x if x is None else x.detach().requires_grad_(wanted) for x, wanted in pairs]
        with torch.enable_grad():
            leaves = [x for x in inputs if x is not None and x.requires_grad]
            grads = iter(torch.autograd.grad(ctx.function(*inputs), leaves, grad))
        return None, None, *(next(grads) if wanted else None for wanted in needs)


def _plain(x: Tensor | None) -> Tensor | None:
    return x.values() if isinstance(x, Logits) else x


def _follower(
    x: Logits,
    name: str,
    func: Callable[..., OpArgument],
    args: tuple[OpArgument, ...],
    kwargs: Mapping[str, OpArgument],
) -> Tensor | None:
    """The result of a call that the loss can take into account, or else None."""
    (inner, outer), hidden = x.squash, x.hidden
    if any(isinstance(each, Tensor) for each in compat.tree_leaves((args, kwargs))):
        return None
    if name in _SCALINGS and not kwargs and args[0] and math.isfinite(args[0]):
        factor = args[0] ** _SCALINGS[name]
        inner, outer = (inner * factor, None) if outer is None else (inner, outer * factor)
    elif name == "tanh" and outer is None:
        outer = 1.0
    elif name not in _CASTS + _RESHAPES:
        return None
    devices = [each for each in (*args, *kwargs.values()) if isinstance(each, str | torch.device)]
    if name == "to" and (devices or any(isinstance(each, int) for each in args)):
        return None
    if name == "__getitem__" and not _keeps_rows(args[0], x.ndim):
        return None
    like = func(
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), *args, **kwargs
    )
    if like.shape[-1:] != x.shape[-1:] or like.dtype not in (x.dtype, torch.float32):
        return None
    hidden = hidden[args[0]] if name == "__getitem__" else hidden
    hidden = hidden.reshape(*like.shape[:-1], hidden.shape[-1])
    if x.requires_grad and not torch.is_grad_enabled():
        return None
    step = partial(_called, func, args, kwargs)
    result = _Later.apply(
        step, partial(_blank, like, x.device, x.source, hidden, Squash(inner, outer)), x
    )
    x.followers.append(weakref.ref(result))
    return result


def _called(
    func: Callable[..., Tensor], args: tuple[object, ...], kwargs: Mapping[str, object], x: Tensor
) -> Tensor:
    return func(x, *args, **kwargs)


def _keeps_rows(index: object, ndim: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    reaches_last = ... in parts or len(parts) >= ndim
    is_basic = all(isinstance(part, slice) or part is ... for part in parts)
    return is_basic and (not reaches_last or parts[-1] in (..., slice(None)))


def _blank(
    like: Tensor, device: torch.device, source: _Source, hidden: Tensor, squash: Squash
) -> Logits:
    made = compat.make_wrapper(Logits, like.shape, like.stride(), dtype=like.dtype, device=device)
    made.source, made.hidden, made.squash, made.followers = source, hidden, squash, []
    made.hooks = []
    return made


def _loss(x: Logits, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Tensor | None:
    call = _CROSS_ENTROPY.bind(*args, **kwargs)
    call.apply_defaults()
    given, source = call.arguments, x.source
    is_plain = all(given[name] is None for name in ("weight", "size_average", "reduce"))
    if not is_plain or x.ndim != 2 or given["target"].shape != x.shape[:1]:
        return None
    if not _labelled.get():  # after the model's call, the layer may have changed
        source.check_unchanged()
    source.is_bypassed = True
    options = given["ignore_index"], given["reduction"], given["label_smoothing"]
    loss = loss_of(x.hidden, source.weight, source.bias, given["target"], x.squash, *options)
    return loss if compat.is_autocasting(x.device) else loss.to(x.dtype)


class _Deferring(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: tuple[OpArgument, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        # A mode around this one, such as that of `autocast`, may have its own way with the product.
        is_own = not compat.in_func_transform() and not compat.has_function_modes()
        if func is not F.linear or len(args) != 3 or not is_own:
            return func(*args, **(kwargs or {}))
        hidden, weight, bias = args
        if type(hidden) is not Tensor or type(weight) is not torch.nn.Parameter:
            return func(*args)
        checks.check_linear(hidden, weight, bias)
        source = _Source(weight, bias, checks.output_dtype(hidden, weight, bias))
        hidden = hidden.to(source.dtype, copy=True)  # out of reach of any write

        def logits(*operands: Tensor) -> Tensor:
            source.check_unchanged()
            return source.linear(*operands)

        like = torch.empty(*hidden.shape[:-1], len(weight), dtype=hidden.dtype, device="meta")
        blank = partial(_blank, like, hidden.device, source, hidden, Squash())
        return _Later.apply(logits, blank, hidden, weight, bias)


_labelled: ContextVar[tuple[bool, ...]] = ContextVar("labelled", default=())
_deferring: ContextVar[_Deferring | None] = ContextVar("deferring", default=None)


@compat.run_while_tracing
def _warn(cause: str) -> None:
    warnings.warn(f"the model holds all its logits, in spite of loss=True: {cause}", stacklevel=2)


def enter_model(model: Module, args: object, kwargs: Mapping[str, object]) -> None:
    has_labels = kwargs.get("labels") is not None
    if torch.compiler.is_compiling():
        if has_labels:
            _warn("compile its layers, and not the whole of it")
        return
    _labelled.set((*_labelled.get(), has_labels))
    if has_labels and not _hook_head(model):  # which may be a new one by now
        _warn(_NO_HEAD)


def leave_model(*_: object) -> None:
    if not torch.compiler.is_compiling():
        _labelled.set(_labelled.get()[:-1])


def enter_head(head: Module, *_: object) -> None:
    """FSDP may free the weight when the model has run, which is before an evaluation reads the
    logits. If it shards the layer apart, it frees the weight before the loss."""
    if torch.compiler.is_compiling() or hasattr(head, "reshard") or not any(_labelled.get()):
        return
    if torch.is_grad_enabled() or compat.FSDP_MARK not in vars(head):
        _deferring.set(_Deferring().__enter__())


def leave_head(*_: object) -> None:
    if not torch.compiler.is_compiling() and (mode := _deferring.get()) is not None:
        _deferring.set(None)
        mode.__exit__(None, None, None)


def _hook_head(model: Module) -> bool:
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if head is None or type(head).forward is not torch.nn.Linear.forward:
        return False
    if not compat.has_hooks(head, _HEAD):
        compat.add_hooks(head, _HEAD, enter_head, leave_head)
    return True


def fuse_loss(model: Module) -> None:
    if not _hook_head(model):
        raise ValueError(
            f"loss=True cannot work, as {_NO_HEAD}; leave that layer out with the filter of "
            "f8.convert, or call f8.nn.linear_cross_entropy"
        )
    compat.add_hooks(model, _MODEL, enter_model, leave_model)


def unfuse_loss(module: Module) -> None:
    compat.remove_hooks(module, _MODEL)
    compat.remove_hooks(module, _HEAD)
