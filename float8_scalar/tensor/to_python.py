"""Printing a float8 tensor and reading it from Python, by way of its value."""

from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat


class ToPython(Tensor):
    def _value(self) -> Tensor:
        return self.detach().dequantize()

    def tolist(self) -> Any:
        return self._value().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """The value. The array is read-only, as a write to it could not reach the tensor."""
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False
        return array

    def __dlpack__(self, **kwargs: Any) -> Any:
        raise BufferError("DLPack cannot carry a scale; export .dequantize(), or .qdata and .scale")

    def __format__(self, spec: str) -> str:
        return format(self._value(), spec) if self.ndim == 0 else object.__format__(self, spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        t: Any = self
        facts = [
            f"shape={tuple(t.shape)}",
            f"dtype={t.dtype}",
            f"format={t.qdata.dtype}",
            f"block={t.block}",
        ]
        if any(t.block_offset):
            facts.append(f"block_offset={t.block_offset}")
        if not t.is_cpu:
            facts.append(f"device='{t.device}'")
        if t.requires_grad:
            facts.append("requires_grad=True")
        if not (t.is_meta or compat.is_traced(t.qdata)):
            with torch.no_grad():
                text = repr(self._value())
            # torch prints "tensor(<values>, <facts>)"; keep the values, aligned as they were.
            end = text.rindex("]") + 1 if t.ndim else len(text.split(",")[0].rstrip(")"))
            facts.insert(0, text[len("tensor(") : end].replace("\n", "\n" + " " * 6))
        return f"Float8Tensor({', '.join(facts)})"
