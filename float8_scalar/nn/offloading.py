"""Layers that accelerate has hooked. It keeps the `forward` that it found, and calls that."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor
from torch.nn import Module


def forward_of_class(layer: Module, *args: object, **kwargs: object) -> object:
    """Pickles of hooked layers refer to this function by name."""
    return type(layer).forward(layer, *args, **kwargs)


def has_patched_forward(layer: Module) -> bool:
    """Whether this one object has another forward than its class. accelerate's hook is none."""
    own = vars(layer).get("_old_forward", vars(layer).get("forward"))
    if own is None or getattr(own, "func", None) is forward_of_class:
        return False
    forwards = [vars(kind).get("forward") for kind in type(layer).__mro__]
    return getattr(own, "__self__", None) is not layer or own.__func__ not in forwards


def follow_class(layer: Module) -> None:
    """Call this before changing a layer's class, so that a hook runs the new class's forward."""
    if not has_patched_forward(layer):
        if "_old_forward" in vars(layer):
            vars(layer)["_old_forward"] = partial(forward_of_class, layer)
        else:
            vars(layer).pop("forward", None)  # left behind by a hook that was removed


def offloaded(model: Module) -> dict[tuple[Module, str], tuple[Mapping[str, Tensor], str]]:
    """For each module and name of a parameter that a hook loads as needed: where, by what key."""
    found = {}
    for module in model.modules():
        hook = vars(module).get("_hf_hook")
        for each in getattr(hook, "hooks", [hook]):
            if getattr(each, "offload", False):
                for key in module.state_dict() if each.place_submodules else _own_names(module):
                    path, _, name = key.rpartition(".")
                    if getattr(holder := module.get_submodule(path), name).is_meta:
                        found[holder, name] = each.weights_map, key
    return found


def _own_names(module: Module) -> list[str]:
    return [name for name, t in (module._parameters | module._buffers).items() if t is not None]
