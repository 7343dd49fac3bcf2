"""A scaled float8 tensor, and a compiler pass that keeps Python floats as tensors.

To train, start with `convert`; to serve, with `quantize_`; and to stop recompiles, with `compile`.
`quantize` makes a single `Float8Tensor`. Examples in docstrings assume `import torch`,
`from torch import nn` and `import float8_scalar as f8`.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

# In a checkout, ops/, passes/ and integrations/ sit beside this package instead of inside it.
if not (Path(__file__).parent / "ops").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

from float8_scalar import nn, ops, optim, passes  # noqa: F401
from float8_scalar.cast import Cast
from float8_scalar.checkpoint import load, save
from float8_scalar.diagnostics import compare, describe, watch
from float8_scalar.kernels import use_kernels
from float8_scalar.nn.autocast import autocast
from float8_scalar.nn.functional import linear
from float8_scalar.nn.fuse.fusing import fuse
from float8_scalar.nn.walk.converting import convert, large_enough
from float8_scalar.nn.walk.quantizing import quantize_
from float8_scalar.nn.walk.reverting import revert
from float8_scalar.recipe import Recipe
from float8_scalar.tensor import Float8Tensor, quantize
from float8_scalar.tensor.dispatch import strict

if TYPE_CHECKING:
    from float8_scalar.passes import compile

__all__ = [
    "Cast",
    "Float8Tensor",
    "Recipe",
    "autocast",
    "compare",
    "compile",
    "convert",
    "describe",
    "fuse",
    "large_enough",
    "linear",
    "load",
    "nn",
    "optim",
    "passes",
    "quantize",
    "quantize_",
    "revert",
    "save",
    "strict",
    "use_kernels",
    "watch",
]


def __getattr__(name: str) -> Any:
    if name == "compile":  # loads Dynamo, which takes seconds
        return passes.compile
    if name == "__version__":
        from importlib.metadata import version

        return version("float8-scalar")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
