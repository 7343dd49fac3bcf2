"""Hooks on modules."""

from collections.abc import Callable

from torch.nn import Module

Hook = Callable[..., None]
_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def add_hooks(module: Module, key: str, before: Hook | None, after: Hook) -> None:
    """Hooks that get keyword arguments. `after` runs first of its kind, and after an error too.

    torch numbers its hooks from 0 in each process, so a later one could replace a pickled one.
    These have a name instead.
    """
    for table, value in zip(_TABLES, (before, before and True, after, True, True), strict=True):
        if value is not None:
            vars(module)[table][key] = value
    vars(module)["_forward_hooks"].move_to_end(key, last=False)


def has_hooks(module: Module, key: str) -> bool:
    return key in vars(module)["_forward_hooks"]


def remove_hooks(module: Module, key: str) -> None:
    for table in _TABLES:
        vars(module)[table].pop(key, None)
