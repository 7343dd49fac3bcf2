"""The tensor subclass by which FSDP2 learns that a weight has an all-gather of its own."""

from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.formats import HIGH_PRECISION

aten = torch.ops.aten

# Besides views, FSDP and `Module.to` build the stored shard with these.
_KEPT = {
    aten.clone.default,
    aten._to_copy.default,
    aten._pin_memory.default,
    aten.new_zeros.default,
    aten.empty_like.default,
    aten.constant_pad_nd.default,
}


class MasterWeight(Tensor):
    """A high-precision weight. It computes as the plain tensor that it holds."""

    plain: Tensor
    __torch_function__ = compat.no_torch_function

    @staticmethod
    def __new__(cls: Any, plain: Tensor) -> "MasterWeight":
        geometry = plain.shape, plain.stride(), plain.storage_offset()
        self = compat.make_wrapper(cls, *geometry, dtype=plain.dtype, device=plain.device)
        self.plain = plain
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: tuple[type, ...], args: Any = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(kind, (cls, *compat.TRACING_TYPES)) for kind in types):
            return NotImplemented
        if compat.is_composite(op):
            return op.decompose(*args, **(kwargs or {}))
        plain_args, plain_kwargs = compat.tree_map_only(cls, unwrapped, (args, kwargs or {}))
        result = op(*plain_args, **plain_kwargs)
        if op.is_view and isinstance(args[0], cls):
            return compat.tree_map_only(Tensor, lambda x: _view(args[0], x), result)
        if op in _KEPT and result.dtype in HIGH_PRECISION:
            return cls(result)
        if args and isinstance(args[0], cls) and result is args[0].plain:
            return args[0]
        return result

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["plain"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> "MasterWeight":
        return MasterWeight(inner["plain"])

    def _stable_hash_for_caching(self) -> str:
        geometry = self.shape, self.stride(), self.storage_offset()
        return f"MasterWeight {geometry} {self.dtype} {self.device} {self.requires_grad}"

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"MasterWeight({self.plain!r})"

    @compat.never_traced
    def untyped_storage(self) -> torch.UntypedStorage:
        if compat.aot_autograd_compares_storages():
            return self.plain.untyped_storage()
        return super().untyped_storage()

    def as_plain(self) -> Tensor:
        """The weight for a layer that FSDP does not manage. Differentiable."""
        return aten.alias_copy(self)

    def fsdp_pre_all_gather(
        self, mesh: Any, size: torch.Size, stride: Any, layer: Any, policy: Any
    ) -> tuple[tuple[Tensor, ...], Any]:
        return layer._gatherer.send(layer, self.plain, mesh, size, policy.param_dtype)

    def fsdp_post_all_gather(
        self, payload: tuple[Tensor, ...], receive: Any, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        return receive(payload, dtype, out)


def _view(base: MasterWeight, plain: Tensor) -> MasterWeight:
    with torch.inference_mode(base.is_inference()):
        view = MasterWeight(plain)
    compat.share_storage(view, base)
    return view


def unwrapped(x: Tensor) -> Tensor:
    return x.plain if isinstance(x, MasterWeight) else x
