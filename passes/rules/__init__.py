"""The rules: for each op, the same computation with its floats as tensors.

To add one, write a function in the file of its family and decorate it with `@rule`.
"""

from . import activations, factories, foreach, losses, matmul, norms, pointwise, random  # noqa: F401
from .op import Op
from .table import RULES, Match, match, match_name

__all__ = ["RULES", "Match", "Op", "match", "match_name"]
