"""Opening pickled models of version 1, which name modules and classes that have since gone.

Each of those modules gets a stand-in that holds the stored names, and nothing else refers to it.
"""

import dataclasses
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType

from torch.nn import Module

from float8_scalar import compat
from float8_scalar.cast import Cast
from float8_scalar.nn import classes, linear, offloading, quantized
from float8_scalar.nn.fuse import fusing
from float8_scalar.nn.fuse.marks import Fusion
from float8_scalar.nn.fuse.mlp import GatedMLP
from float8_scalar.nn.walk.pretrained import SavePretrained
from float8_scalar.recipe import Recipe

State = dict[str, compat.OpArgument]


class _Version1(Module):
    """A layer until its state has arrived."""

    kind: type[Module]

    def __setstate__(self, state: State) -> None:
        self.__class__ = self.kind  # type: ignore[assignment]
        fusion, compact = state.pop("_fusion", None), state.pop("compact", None)
        state.pop("_joined_with", None)
        if state.pop("_place", None):
            state["_fusion"] = Fusion()
        if "_scaling" in state:  # experts had one of two recipes
            recipe = Recipe.named(state.pop("_scaling"))
            is_fast = state.pop("_fast_accum", True) and recipe.fast_accum
            state["_recipe"] = dataclasses.replace(recipe, fast_accum=is_fast)
        self.__setstate__(state)
        if isinstance(self, GatedMLP):
            self.compact = compact
        elif fusion is not None and "eps" in fusion:
            fusing.mark(fusing.Candidate("", self, fusing.NORM, []), False)
        elif fusion is not None:
            for candidate in fusing.candidates(self):
                fusing.mark(candidate, fusion["compact"])


@cache
def _stored(kind: type[Module]) -> type[Module]:
    return type(kind.__name__, (_Version1,), {"kind": kind})


def _blank_layer(version: int, kind: type, derive: Callable[[type], type] | None) -> Module:
    blank = classes.blank_layer(classes.LAYER_VERSION if version == 1 else version, kind, derive)
    return object.__new__(_stored(type(blank)))  # type: ignore[arg-type]


_STORED_NAMES: dict[str, dict[str, object]] = {
    "nn.pickling": {"blank_layer": _blank_layer},
    "nn.recipes": {"Cast": Cast, "Recipe": Recipe},
    "nn.modules": {"float8_class": linear.float8_class, "Linear": linear.Linear},
    "nn.dispatched": {"_forward_of_class": offloading.forward_of_class},
    "nn.fused_modules": {
        "fused_mlp_class": lambda original: original,
        "fused_norm_class": lambda original: original,
        "GatedMLP": _stored(GatedMLP),
    },
    "inference.modules": {"quantized_class": quantized.quantized_class},
    "inference.pretrained": {"SavePretrained": SavePretrained},
}

for _name, _contents in _STORED_NAMES.items():
    _module = sys.modules[f"float8_scalar.{_name}"] = ModuleType(f"float8_scalar.{_name}")
    vars(_module).update(_contents)
