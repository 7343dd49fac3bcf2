"""Finding the parts of a mixture of experts: the stacked weights, and the routers."""

import re
from collections.abc import Callable
from typing import NamedTuple

from torch.nn import Module, MultiheadAttention

_MIXTURE = re.compile("expert|moe", re.IGNORECASE)
_ROUTER_CLASS = re.compile(r"Router|Top(K|k|\d)Gat")
_ROUTER_NAME = re.compile(r"(\w+_)?(router|gate|gating|wg)(_(layer|network|linear))?")


class Stack(NamedTuple):
    """One projection of all the experts, by the names of its parameters in their module."""

    weight: str
    bias: str | None  # (experts, out_features)
    transposed: bool  # (experts, in_features, out_features), not (experts, out, in)


def stacks_of(module: Module, name: str = "") -> list[Stack]:
    """The stacked weights that `module` itself holds. `name` is its name in the model.

    They are 3-D, except DBRX's, which have the first two dimensions flattened into one.
    """
    own = {key: p for key, p in module._parameters.items() if p is not None}
    if hasattr(module, "moe_num_experts") and own.keys() == {"w1", "v1", "w2"}:
        return [Stack(key, None, key == "w2") for key in own]
    words = f"{type(module).__name__} {name.rpartition('.')[2]}"
    if hasattr(module, "kernel_size") or not (
        hasattr(module, "num_experts") or _MIXTURE.search(words)
    ):
        return []
    weights = {
        key: p.shape
        for key, p in own.items()
        if not hasattr(p, "materialize") and p.ndim == 3 and p.is_floating_point()
        if 1 not in p.shape[1:]
    }
    transposed = getattr(module, "is_transposed", None)
    if transposed is None:  # a gate and an up projection side by side show which way they lie
        up, down = weights.get("gate_up_proj"), weights.get("down_proj")
        transposed = bool(up and down and up[2] == 2 * down[1])
    biases = {key: "bias" if key == "weight" else f"{key}_bias" for key in weights}
    return [Stack(key, bias if bias in own else None, transposed) for key, bias in biases.items()]


def projections_of(module: Module, name: str = "") -> list[Stack]:
    """Its stacks, or the weights with which torch's attention projects its inputs."""
    if not isinstance(module, MultiheadAttention):
        return stacks_of(module, name)
    names = (f"{each}_proj_weight" for each in ("in", "q", "k", "v"))
    return [Stack(key, None, False) for key in names if getattr(module, key, None) is not None]


def stacked_experts(model: Module) -> list[tuple[str, Module, list[Stack]]]:
    """The name, the module and the stacks of each module that holds stacked experts."""
    found = ((name, module, stacks_of(module, name)) for name, module in model.named_modules())
    return [each for each in found if each[2]]


def accepts(filter: Callable[[Module, str], bool] | None, experts: Module, name: str) -> bool:
    """Whether `filter` chooses these experts. One that reads what only a linear layer has, such
    as `in_features`, was written for those, and does not."""
    try:
        return filter is None or bool(filter(experts, name))
    except AttributeError as error:
        if error.name is not None and error.obj is not experts:
            raise
        return False


def routers(model: Module) -> set[Module]:
    """The modules that choose or weigh experts, with all that they hold. They are small, and a
    rounding there sends a token to another expert, so they stay in high precision."""
    found: set[Module] = set()
    for parent in model.modules():
        children = dict(parent.named_children())
        if not any("expert" in name or stacks_of(child) for name, child in children.items()):
            continue
        for name, child in children.items():
            named = _ROUTER_NAME.fullmatch(name) or _ROUTER_CLASS.search(type(child).__name__)
            if named and not stacked_experts(child):
                found.update(child.modules())
    return found
