"""Keep Python floats as tensors in compiled graphs, so that a new value needs no new graph."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backend import compile as compile  # public as `float8_scalar.compile`
    from .fx_pass import tensorify_python_scalars
    from .report import explain

__all__ = ["explain", "tensorify_python_scalars"]

_HOMES = {"compile": "backend", "explain": "report", "tensorify_python_scalars": "fx_pass"}


def __getattr__(name: str) -> Any:
    # Dynamo and sympy take seconds to import, so they load on first use.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
