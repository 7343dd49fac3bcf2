"""A model's state by its own names, whatever compilers and wrappers hold it or its parts."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from float8_scalar.tensor import Float8Tensor

# The attributes in which torch.compile and activation checkpointing keep what they wrap.
_HOLDERS = ("_orig_mod", "_checkpoint_wrapped_module")


def _holder(module: Module) -> str | None:
    if isinstance(module, DataParallel | DistributedDataParallel):
        return "module"
    names = (*_HOLDERS, getattr(type(module), "_wraps", None))
    return next((name for name in names if name and module._modules.get(name) is not None), None)


def unwrapped(module: Module) -> Module:
    while (name := _holder(module)) is not None:
        module = getattr(module, name)
    return module


def named_layers(model: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    """`named_modules`, with duplicates and without wrappers."""
    model = unwrapped(model)
    yield prefix, model
    for name, child in model._modules.items():
        if child is not None:
            yield from named_layers(child, f"{prefix}.{name}".lstrip("."))


def state_of(model: Module, keep_vars: bool = False) -> dict[str, Tensor]:
    """`state_dict`, with no wrapper in any name. A table under an adapter stays float8."""
    model = unwrapped(model)
    state = model.state_dict(keep_vars=keep_vars)
    for key, p in model.named_parameters(remove_duplicate=False):
        if isinstance(p, Float8Tensor) and type(state.get(key)) is Tensor:
            state[key] = p.detach()
    return {_own_name(model, key): value for key, value in state.items()}


def _own_name(model: Module | None, key: str) -> str:
    """Some wrappers leave their attribute out of a key by themselves."""
    kept = []
    for part in key.split("."):
        while model is not None and (holder := _holder(model)) and holder != part:
            model = model._modules[holder]
        if model is None or _holder(model) != part:
            kept.append(part)
        model = None if model is None else model._modules.get(part)
    return ".".join(kept)
