"""The tensor subclass. What each op does to it is in `ops/`."""

import copy
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.blocks import Block, Grid, block_of, grid_of, scale_shape
from float8_scalar.cast import cast_on
from float8_scalar.formats import FORMATS, check_high_precision, format_of
from float8_scalar.kernels import Scaled
from float8_scalar.kernels.compat import tracer_of
from float8_scalar.kernels.restriction import run_portably
from float8_scalar.kernels.scales import reduce_blocks
from float8_scalar.kernels.signatures import is_dense
from float8_scalar.tensor import dispatch, gathering, overflow
from float8_scalar.tensor.aliased_inputs import note_input
from float8_scalar.tensor.base import (
    BaseState,
    geometry_of,
    permutation,
    read_scale,
    reassembled_base,
)
from float8_scalar.tensor.dtensors import local
from float8_scalar.tensor.overrides import install_overrides
from float8_scalar.tensor.parameters import refuse_update
from float8_scalar.tensor.scale_checks import checked_scale
from float8_scalar.tensor.to_python import ToPython

FIELDS = (
    "qdata",
    "_scale",
    "_grid",
    "_base_state",
    "_is_subview",
    "_scale_is_copy",
    "_kernel_weights",
    "_last_scale",
)
_FROM_WEIGHTS = "_from_weights"  # in a pickle's state
PICKLE_VERSION = 1


class Metadata(NamedTuple):
    """What a compiled graph is specialised on, beside the inner tensors."""

    grid: Grid
    dtype: torch.dtype
    pow2: bool
    is_subview: bool
    is_transpose: bool = False  # a view that holds all of its base's bytes and scales
    code: str = ""  # the library's source, and the kernels that it may use
    is_parameter: bool = False


class Float8Tensor(ToPython):
    """Float8 bytes and scales that behave as the tensor `qdata * scale`. See also `quantize`.

    Every torch op accepts it. One that needs no new rounding, such as a view, stays float8, and
    any other returns a plain tensor. A write rounds the blocks that it touches anew.

    Args:
        qdata: The float8 data. It is taken over without a copy, unless it has gaps, overlaps or a
            storage offset.
        scale: A float, a tensor with one element, or a tensor with one element per block.
        dtype: The dtype of the value, which is also the new tensor's `dtype`.
        block: The extent that shares one scale, as in `quantize`.
        requires_grad: For libraries that remake a parameter as `type(p)(values, requires_grad=)`.
            With it, and no `scale`, the result is an `nn.Parameter` of those values.

    Attributes:
        qdata: The float8 data, which has the shape of the value.

    Raises:
        TypeError: `qdata` is not float8, or `dtype` is not a high-precision floating type.
        ValueError: `scale` does not fit `block`.

    Example:
        >>> t = f8.Float8Tensor(torch.tensor([1.0, 2.0]).to(torch.float8_e4m3fn), scale=0.5)
        >>> type(t[1:]).__name__, t + 1
        ('Float8Tensor', tensor([1.5000, 2.0000]))
    """

    qdata: Tensor
    _scale: Tensor
    _grid: Grid
    _base_state: BaseState
    _is_subview: bool  # a view, other than detach() or alias() of a base
    _scale_is_copy: bool
    _kernel_weights: Any = None  # see `kernel_weight`
    # Dynamo's guards tell tensors apart by address, so the one that `scale` made must stay alive.
    _last_scale: Tensor | None = None

    __torch_function__ = compat.no_torch_function

    @staticmethod
    def __new__(
        cls: Any,
        qdata: Tensor,
        scale: Tensor | float | None = None,
        dtype: torch.dtype = torch.float32,
        block: Block = None,
        *,
        requires_grad: bool | None = None,
    ) -> "Float8Tensor":
        if requires_grad is not None:
            # accelerate and others remake a parameter as `type(p)(values, requires_grad=...)`.
            if scale is not None or qdata.dtype in FORMATS:
                raise TypeError("requires_grad is not accepted with bytes; call requires_grad_()")
            return torch.nn.Parameter(qdata, requires_grad)  # type: ignore[return-value]
        format_of(getattr(qdata, "dtype", type(qdata)), "the dtype of qdata")
        check_high_precision(dtype, "dtype")
        stored, grid = checked_scale(scale, qdata, dtype, block)
        # Inductor loses the offset of an input that it writes to and returns a view of.
        if qdata.storage_offset() != 0 or not is_dense(qdata.shape, qdata.stride()):
            qdata = qdata.clone()
        pow2 = getattr(scale, "dtype", None) == torch.float8_e8m0fnu
        return assemble(qdata.detach(), stored, grid, dtype, pow2)

    def __init__(self, *args: object, **kwargs: object) -> None:
        """Everything is set up in `__new__`, where autograd can see it."""

    @property
    def scale(self) -> Tensor:
        """The multiplier of each block. It is 0-dim, or has the data's rank."""
        if self._scale_is_copy and not compat.is_traced(self._scale):
            # Dynamo traces outside inference mode, yet must see what its guards will see.
            with compat.outside_fake_mode(), torch.inference_mode(self.is_inference()):
                scale = self._last_scale = self._current_scale()
            return scale
        return self._scale

    @property
    def block(self) -> Block:
        """The extent that shares one scale, per dimension. None stands for all of it."""
        return block_of(self._grid)

    @property
    def block_offset(self) -> tuple[int, ...]:
        """How far into its first block each dimension starts. A slice can make it non-zero."""
        return tuple(offset for _, offset in self._grid or [(None, 0)] * self.ndim)

    def dequantize(self) -> Tensor:
        """The value, as a new plain tensor of this one's `dtype`. Differentiable.

        Example:
            >>> f8.quantize(torch.tensor([448.0, 17.0])).dequantize()
            tensor([448.,  16.])
        """
        return torch.ops.float8_scalar.dequantize(self)

    @property
    @compat.never_traced
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    @compat.never_traced
    def data(self, other: Tensor) -> None:
        """A plain `other` is quantized as this tensor is: an object cannot change its class."""
        if not isinstance(other, Float8Tensor):
            check_high_precision(other.dtype, "the dtype of the new .data")
            other = _rounded_like(self, other.detach())
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        adopt(self, other)
        self._base_state.is_parameter |= self._is_param

    @property
    def _is_param(self) -> bool:
        """`nn.Parameter` sets this on a subclass."""
        return vars(self).get("_is_param", False)

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        vars(self)["_is_param"] = value
        self._base_state.is_parameter |= value

    def share_memory_(self) -> "Float8Tensor":
        for x in (self.qdata, self._scale, *(self._base_state.data or ())[:2]):
            x.share_memory_()
        return self

    def data_ptr(self) -> int:
        """The address of the bytes, by which libraries recognise tied weights."""
        return self.qdata.data_ptr()

    @compat.never_traced
    def untyped_storage(self) -> torch.UntypedStorage:
        if compat.aot_autograd_compares_storages():
            return self.qdata.untyped_storage()
        return super().untyped_storage()

    def is_shared(self) -> bool:
        return self.qdata.is_shared()

    @compat.never_traced
    def __reduce_ex__(self, protocol: object) -> tuple[object, tuple[compat.OpArgument, ...]]:
        """A view is saved with its base, as a plain view is saved with its whole storage."""
        base, view = self._base_state.data, None
        if base is None:
            base = Scaled(self.qdata.clone(), self._scale.clone(), self._grid)
        elif self._is_subview:
            view = (*geometry_of(self.qdata), self._grid)
        state = {name: value for name, value in vars(self).items() if name not in FIELDS}
        if self._base_state.is_parameter or self._base_state.from_weights:
            state[_FROM_WEIGHTS] = True
        # pickle cannot load a float8 storage, but it can load bytes.
        saved = (base.qdata.view(torch.uint8), base.qdata.dtype, base.scale, base.grid)
        fields = (saved, self._base_state.pow2, view, self.dtype, self.requires_grad, state)
        return restore, (PICKLE_VERSION, *fields)

    @compat.never_traced
    def __deepcopy__(self, memo: dict[int, object]) -> "Float8Tensor":
        if not self.is_leaf:
            raise RuntimeError("only a graph leaf can be deep-copied; call detach() or clone()")
        result = restore(*copy.deepcopy(self.__reduce_ex__(2)[1], memo))
        result.grad = copy.deepcopy(self.grad, memo)
        return result

    @compat.never_traced
    def _current_scale(self) -> Tensor:
        base = self._base_state.data
        return (
            self._scale if base is None else read_scale(base, geometry_of(self.qdata), self._grid)
        )

    @classmethod
    @compat.never_traced
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: tuple[type, ...], args: Any = (), kwargs: Any = None
    ) -> Any:
        if len(types) > 1 and not all(issubclass(kind, _UNDERSTOOD) for kind in types):
            return NotImplemented  # DTensor and its like unwrap themselves first
        if torch.compiler.is_exporting():
            return run_portably(dispatch.run, op, args, kwargs or {})
        return dispatch.run(op, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], Metadata]:
        base, grid, is_subview = self._base_state, self._grid, self._is_subview
        is_transpose = (
            is_subview and permutation(base.data, geometry_of(self.qdata), grid) is not None
        )
        metadata = Metadata(
            grid,
            self.dtype,
            base.pow2,
            is_subview,
            is_transpose,
            kernels.compile_key(),
            base.is_parameter,
        )
        return ["qdata", "scale"], metadata

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor],
        metadata: Metadata,
        outer_size: Sequence[int] | None,
        outer_stride: Sequence[int] | None,
    ) -> "Float8Tensor":
        install_overrides(Float8Tensor)
        grid, dtype, pow2, is_subview, is_transpose, _, is_parameter = metadata
        data = Scaled(inner["qdata"], inner["scale"], grid)
        base = reassembled_base(data, pow2, is_subview, is_transpose)
        base.is_parameter |= is_parameter
        note_input(base, data.qdata)
        scale_is_copy = is_subview and not (base.data is data and compat.is_traced(data.qdata))
        # A graph of torch 2.11 hands back dynamic sizes in place of the strides.
        outer = () if type(data.qdata) is Tensor else (outer_size, outer_stride)
        return _wrap(data, dtype, base, is_subview, scale_is_copy, *outer)

    def fsdp_pre_all_gather(
        self,
        mesh: compat.OpArgument,
        size: torch.Size,
        stride: object,
        layer: object,
        policy: object,
    ) -> tuple[gathering.Payload, gathering.Receive]:
        """FSDP2 calls this on a shard, to get what it sends."""
        return gathering.send(scaled(self), self._base_state.pow2, mesh, size)

    def fsdp_post_all_gather(
        self,
        payload: gathering.Payload,
        receive: gathering.Receive,
        dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> tuple[Tensor, gathering.Payload] | None:
        """FSDP2 calls this to get the whole weight, or to have `out` filled again."""
        return gathered(*receive(payload), dtype, out)

    def _is_view(self) -> bool:
        """Dynamo asks this, and would rebuild a view from its base with sizes that it cannot
        guard on. Autograd asks in C++, and gets the true answer."""
        return False

    def _stable_hash_for_caching(self) -> str:
        layouts = [
            (x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.requires_grad)
            for x in (self, self.qdata, self._scale)
        ]
        return f"Float8Tensor {self.__tensor_flatten__()[1]} {layouts}"

    def __coerce_tangent_metadata__(self) -> Tensor:
        """The gradient of a compiled graph's float8 output is traced as a plain tensor."""
        tangent = torch.empty_like(self.qdata, dtype=self.dtype)
        # AOTAutograd asks the result for its inner tensors, whatever its class.
        tangent.__tensor_flatten__ = lambda: ([], None)  # type: ignore[attr-defined]
        return tangent

    def __coerce_same_metadata_as_tangent__(
        self, metadata: Metadata | None, kind: type | None = None
    ) -> Tensor | None:
        return self.dequantize() if kind is Tensor else None


_UNDERSTOOD = (Float8Tensor, *compat.TRACING_TYPES)


def _rounded_like(t: Float8Tensor, values: Tensor) -> Float8Tensor:
    pow2, grid = t._base_state.pow2, grid_of(t.block, t.ndim) if values.ndim == t.ndim else None
    data = overflow.quantize(values, cast_on(t.qdata.dtype, grid, "pow2" if pow2 else "amax"))
    if t._base_state.is_parameter and (values.shape, values.device) == (t.shape, t.device):
        refuse_update(scaled(t), values, data)
    return new(data, values.dtype, pow2)


def _wrap(
    data: Scaled,
    dtype: torch.dtype,
    base: BaseState,
    is_subview: bool,
    scale_is_copy: bool,
    size: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
) -> Float8Tensor:
    qdata, scale, grid = data
    shape = qdata.shape if type(qdata) is Tensor else compat.with_static_ones(qdata.shape)
    t = compat.make_wrapper(
        Float8Tensor,
        shape if size is None else size,
        qdata.stride() if stride is None else stride,
        qdata.storage_offset(),
        dtype=dtype,
        device=qdata.device,
    )
    t.qdata, t._scale, t._grid = qdata, scale, grid or None
    t._base_state, t._is_subview, t._scale_is_copy = base, is_subview, scale_is_copy
    if scale_is_copy and compat.is_traced(scale):
        base.traced_views.append(weakref.ref(t))
    return t


def new(data: Scaled, dtype: torch.dtype, pow2: bool = False) -> Float8Tensor:
    """A tensor that owns `data`: dense bytes, and a scale that nothing else refers to."""
    install_overrides(Float8Tensor)
    if data.grid == ():
        data = data._replace(grid=None)
    return _wrap(data, dtype, BaseState(data, pow2), False, False)


def gathered(
    whole: Scaled, own: gathering.Payload, dtype: torch.dtype, out: Tensor | None
) -> tuple[Tensor, gathering.Payload] | None:
    """The result of `fsdp_post_all_gather`. FSDP frees `own` between uses, like its buffers."""
    if out is None:
        return new(whole, dtype), own
    t = local(out)
    if (t.qdata.dtype, t._grid) != (whole.qdata.dtype, whole.grid):
        raise ValueError(
            "a layer's recipe changed its weight's format or block after the first float8 "
            "all-gather; set the recipe before the first forward pass"
        )
    # These are no change to autograd: backward gets the values of forward.
    t.scale.data.copy_(whole.scale)
    if any(each is whole.qdata for each in own):
        t.qdata.data.copy_(whole.qdata)
    return None


def view_of(
    t: Float8Tensor, data: Scaled, scale_is_copy: bool, is_subview: bool = True
) -> Float8Tensor:
    """A view of `t`, whose bytes `data.qdata` aliases."""
    if t.is_inference() != torch.is_inference_mode_enabled():
        # A view is an inference tensor if its base is one, whatever the mode.
        with torch.inference_mode(t.is_inference()):
            view = _wrap(data, t.dtype, t._base_state, is_subview, scale_is_copy)
    else:
        view = _wrap(data, t.dtype, t._base_state, is_subview, scale_is_copy)
    compat.share_storage(view, t)
    return view


def scaled(t: Float8Tensor) -> Scaled:
    return Scaled(t.qdata, t.scale, t._grid)


def kernel_weight(t: Float8Tensor, transposed: bool) -> Scaled:
    """The matrix `t` as the weight of `kernels.linear`. It is kept while `t` has the same memory.
    `transposed` says that `t` is (in_features, out_features)."""
    kept, qdata = t._kernel_weights, t.qdata
    if kept and not tracer_of() and kept[0] == (qdata.data_ptr(), t._scale.data_ptr(), qdata.shape):
        return kept[1 + transposed]
    weights = scaled(t).t(), scaled(t)
    if tracer_of(qdata, t._scale) is None and not t._scale_is_copy and not qdata.is_meta:
        t._kernel_weights = (qdata.data_ptr(), t._scale.data_ptr(), qdata.shape), *weights
    return weights[transposed]


def maybe_dequantize(x: Tensor) -> Tensor:
    """`x.dequantize()`, or `x` itself if it is not float8. Differentiable."""
    return x.dequantize() if isinstance(x, Float8Tensor) else x


def dequantize_no_grad(x: Tensor) -> Tensor:
    """The same, for code that runs below autograd."""
    return kernels.dequantize(scaled(x), x.dtype) if isinstance(x, Float8Tensor) else x


def adopt(t: Float8Tensor, other: Float8Tensor) -> None:
    """Make `t` refer to the bytes and scales of `other`."""
    for name in FIELDS:
        setattr(t, name, getattr(other, name))
    if t._scale_is_copy and compat.is_traced(t._scale):
        t._base_state.traced_views.append(weakref.ref(t))


@compat.never_traced
def restore(version: int, *fields: Any) -> Float8Tensor:
    """Unpickle. Saved files name this function `float8_scalar.tensor.restore`."""
    if version != PICKLE_VERSION:
        raise ValueError(
            f"this Float8Tensor was saved in format version {version!r}, and this release reads "
            f"version {PICKLE_VERSION}; upgrade float8-scalar"
        )
    (raw, format, scale, grid), pow2, view, dtype, requires_grad, state = fields
    base = Scaled(raw.view(format), scale, grid)
    if tuple(scale.shape) != scale_shape(raw.shape, grid):
        raise ValueError(
            f"a saved Float8Tensor of shape {tuple(raw.shape)} and block {block_of(grid)} has a "
            f"scale of shape {tuple(scale.shape)}; the file is damaged, so save it again"
        )
    t = new(base, dtype, pow2)
    if view is not None:
        qdata = base.qdata.as_strided(*view[:3])
        t = view_of(t, Scaled(qdata, read_scale(base, geometry_of(qdata), view[3]), view[3]), True)
    vars(t).update(state)
    t._base_state.from_weights = vars(t).pop(_FROM_WEIGHTS, False)
    t._base_state.is_parameter = t._is_param
    return t.requires_grad_(requires_grad)  # type: ignore[return-value]


restore.__module__ = Float8Tensor.__module__ = "float8_scalar.tensor"
torch.serialization.add_safe_globals([restore])


def assemble(qdata: Tensor, scale: Tensor, grid: Grid, dtype: torch.dtype, pow2: bool) -> Any:
    """`new`, for code that runs above autograd and tracing: the scale may require grad."""
    t = _Assemble.apply(qdata, scale, grid, dtype, pow2)
    compat.record_call(assemble, (qdata, scale, grid, dtype, pow2), t)
    return t


class _Assemble(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: compat.Context,
        qdata: Tensor,
        scale: Tensor,
        grid: Grid,
        dtype: torch.dtype,
        pow2: bool,
    ) -> Tensor:
        ctx.grid, ctx.dtype = grid, scale.dtype
        ctx.save_for_backward(qdata)
        return new(Scaled(qdata, scale.detach(), grid), dtype, pow2)

    @staticmethod
    def backward(ctx: compat.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (qdata,) = ctx.saved_tensors
        summed = reduce_blocks(grad.to(ctx.dtype) * qdata.to(ctx.dtype), ctx.grid, torch.sum)
        return None, summed, None, None, None
