"""bfloat16 values as int16, which is how libraries hand them to NumPy, as to offload a weight."""

from collections.abc import Mapping

import torch
from numpy.typing import NDArray
from torch import Tensor

from float8_scalar import compat
from float8_scalar.compat import OpOverload
from float8_scalar.tensor import Float8Tensor, dequantize_no_grad


class Bits(Tensor):
    """The bits of a float8 tensor's present values. They have no memory to write to."""

    source: Float8Tensor
    __torch_function__ = compat.no_torch_function

    @staticmethod
    def __new__(cls: type["Bits"], t: Float8Tensor) -> "Bits":
        bits = compat.make_wrapper(cls, t.shape, t.stride(), dtype=torch.int16, device=t.device)
        bits.source = t
        return bits

    def _read(self) -> Tensor:
        return dequantize_no_grad(self.source).view(torch.int16)

    def numpy(self, *, force: bool = False) -> NDArray:
        array = self._read().numpy(force=force)
        array.flags.writeable = False
        return array

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        op: OpOverload,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if op is torch.ops.aten.detach.default and isinstance(args[0], Bits):
            return Bits(args[0].source)
        if any(argument.alias_info is not None for argument in compat.arguments(op)):
            raise RuntimeError(
                f"{op} would write to or view the bits of a Float8Tensor's values, which are not "
                "stored; apply it to .dequantize().view(torch.int16)"
            )
        args, named = compat.tree_map_only(Bits, Bits._read, (args, kwargs or {}))
        return op(*args, **named)
