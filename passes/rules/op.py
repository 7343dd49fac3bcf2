"""What a rule knows about the call that it replaces."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compat import dispatcher
from ..compat.kinds import Function, Symbolic
from ..nodes import hint_of

# A constant, a dynamic float as a 0-dim float64 tensor, or a tensor of the program.
Operand = Any
HALF = (torch.float16, torch.bfloat16)
_OUT_OF_RANGE = (
    "a float that comes from .item() is outside the range that its op, or that op's dtype, "
    "accepts; run the function without compiling it to see which op"
)


class Op:
    """Eager's result dtype and device, and casts that give eager's rounding."""

    def __init__(self, results: list[Tensor], in_place: bool, guards: bool) -> None:
        self.results, self.in_place = results, in_place
        self.dtype, self.device = results[0].dtype, results[0].device
        self._guards = guards
        self._scalars: dict[int, Any] = {}

    def element(self, index: int) -> "Op":
        """Return the out-of-place op for one result of a `_foreach` call."""
        op, result = copy.copy(self), self.results[index]
        op.results, op.in_place, op.dtype, op.device = [result], False, result.dtype, result.device
        return op

    def mark_dynamic(self, tensor: Tensor, scalar: Symbolic) -> Tensor:
        self._scalars[id(tensor)] = scalar
        return tensor

    def is_dynamic(self, value: Operand) -> bool:
        """Whether `value` was a Python float in the user's call."""
        return id(value) in self._scalars

    def is_scalar(self, value: Operand) -> bool:
        return self.is_dynamic(value) or not isinstance(value, Tensor)

    @property
    def differentiable(self) -> bool:
        """Whether a gradient may flow through the result. An ATen graph does not say."""
        return not self._guards or self.results[0].requires_grad

    @property
    def compute(self) -> torch.dtype:
        """The real dtype that eager's kernel computes in."""
        return torch.float64 if self.dtype.to_real() == torch.float64 else torch.float32

    @property
    def operand_limit(self) -> torch.dtype:
        """The dtype that a float must fit to be assigned. In half precision it may become inf."""
        return torch.float64 if self.dtype in HALF else self.dtype

    def wide(self, value: Operand) -> Operand:
        """Return a tensor or dynamic float at the compute dtype. Constants pass through."""
        if not isinstance(value, Tensor) or value.is_complex():
            return value
        if self.is_dynamic(value):
            return self.tensor(value, self.compute)
        return value.to(self.compute)

    def tensor(self, value: Operand, dtype: torch.dtype | None = None) -> Tensor:
        """Return any operand as a tensor of `dtype`, by default the result's."""
        dtype = dtype or self.dtype
        if not isinstance(value, Tensor):
            if dtype in HALF and isinstance(value, int | float):
                value = dispatcher.rounded(value, dtype)
            # `full` refuses a scalar that is too large, where an operand becomes inf.
            large = dtype.is_floating_point and _exceeds(value, torch.finfo(dtype).max)
            exact = torch.float64 if large else dtype
            return torch.full((), value, dtype=exact, device=self.device).to(dtype)
        if self.is_dynamic(value) and not (dtype.is_floating_point or dtype.is_complex):
            self.require_fits(value, dtype)
        tensor = value.to(dtype)
        if self.is_dynamic(value) and dtype in HALF:
            tensor = kept_rounded(tensor)
        return (
            tensor.to(self.device)
            if self.is_dynamic(value) and value.device != self.device
            else tensor
        )

    def compared_with(self, input: Tensor, *bounds: Operand) -> Tensor:
        """Return the input of a clamping activation, with eager's gradient where a NaN is met."""
        if not (self.differentiable and dispatcher.nan_stops_gradients()):
            return input
        nan = input.isnan()
        for bound in bounds:
            nan = nan | self.tensor(bound, self.compute).isnan()
        return torch.where(nan, input.detach(), input)

    def fitted(self, value: Operand, dtype: torch.dtype | None = None) -> Tensor:
        """`tensor`, for a parameter that eager refuses if it is finite and overflows `dtype`."""
        self.require_fits(value, dtype or self.dtype)
        return self.tensor(value, dtype)

    def require_fits(self, value: Operand, dtype: torch.dtype) -> None:
        if not self.is_dynamic(value) or dtype in (torch.bool, torch.float64, torch.complex128):
            return
        if not (dtype.is_floating_point or dtype.is_complex):
            self.require(lambda scalar: torch.iinfo(dtype).min <= scalar, value)
            self.require(lambda scalar: scalar <= torch.iinfo(dtype).max, value)
            return
        limit = torch.finfo(dtype).max
        if self.is_from_data(value):
            dispatcher.check(~(value.isfinite() & (value.abs() > limit)), _OUT_OF_RANGE)
        # A single guard, so that the infinities and NaN need no graph of their own.
        self.cover(lambda scalar: (abs(scalar) > limit) == (abs(scalar) == torch.inf), value)

    def is_from_data(self, value: Operand) -> bool:
        """Whether `value` is a float that only the running graph has, so no guard can read it."""
        return self.is_dynamic(value) and not self._holds(lambda _: True, value)

    def is_zero(self, value: Operand) -> bool:
        """Whether a float is 0 in this call. Only a graph that relies on a yes gets a guard."""
        scalar = self._scalars.get(id(value), value)
        return hint_of(scalar) == 0 and self._holds(lambda scalar: scalar == 0, value)

    def _holds(self, condition: Function, *values: Operand) -> bool:
        """Whether a condition is known to hold in this call. The graph is guarded on the answer."""
        scalars = [self._scalars.get(id(value), value) for value in values]
        known = self._guards and all(hint_of(scalar) is not None for scalar in scalars)
        return known and bool(condition(*scalars))

    def require(self, condition: Callable[..., Any], *values: Operand, nan: bool = False) -> None:
        """Check what eager checks: by a guard, so that a bad value raises eager's error, or else
        as the graph runs. `condition` must work on tensors too, and so cannot be a chain.
        `nan` says that eager's check lets a NaN through."""
        if any(map(self.is_from_data, values)):
            holds = condition(*values)
            for value in filter(self.is_dynamic, values if nan else ()):
                holds = holds | value.isnan()
            dispatcher.check(holds, _OUT_OF_RANGE)
        self.cover(condition, *values)

    def require_probability(self, value: Operand, nan: bool = False) -> None:
        self.require(lambda p: p >= 0, value, nan=nan)
        self.require(lambda p: p <= 1, value, nan=nan)

    def cover(self, condition: Function, *values: Operand) -> None:
        """Leave a call to the next route if `condition` is known to be false."""
        if self._holds(lambda *scalars: not condition(*scalars), *values):
            raise NotImplementedError("the value is outside the range that the rule covers")


def kept_rounded(half: Tensor) -> Tensor:
    """Inductor drops a cast to half precision that an upcast follows. Reading the bits keeps it."""
    return (~~half.view(torch.int16)).view(half.dtype)


def _exceeds(value: Operand, limit: float) -> bool:
    return isinstance(value, int | float) and limit < abs(value) < torch.inf


def is_constant(value: Operand, constant: float) -> bool:
    return isinstance(value, int | float) and value == constant
