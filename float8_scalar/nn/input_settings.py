"""How a served layer treats its input, which a state dict has no tensor for."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary


class InputBound:
    """A hook that clips a layer's input before it is quantized, which is all that a cap on its
    scale does. Pickled models refer to this class by name."""

    def __init__(self, bound: float) -> None:
        self.bound = bound

    def __call__(self, layer: Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if not getattr(layer, "activations", False):
            return args
        return tuple(x.clamp(-self.bound, self.bound).where(x.isfinite(), x) for x in args)


def bounds_of(layer: Module) -> dict[int, float]:
    """By the key of each hook."""
    hooks = layer._forward_pre_hooks.items()
    return {key: hook.bound for key, hook in hooks if isinstance(hook, InputBound)}


class RoundedInput(NamedTuple):
    rule: str | None
    bound: float | None
    scale: Tensor | None = None  # calibrated, where the state dict does not hold it


def rounded_input_of(layer: Module) -> RoundedInput | None:
    if not getattr(layer, "activations", False):
        return None
    return RoundedInput(vars(layer).get("input_rule"), min(bounds_of(layer).values(), default=None))


# The `RoundedInput` of each weight of a state dict, which so goes with that weight to a later save.
NOTED = WeakIdKeyDictionary()
