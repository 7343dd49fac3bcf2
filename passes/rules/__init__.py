"""The rules: for each op, the same computation with its floats as tensors.

To add one, write a function in the file of its family and decorate it with `@rule`.
"""

from . import activations, factories, foreach, losses, norms, pointwise, products, random
from .op import Op
from .table import RULES, Match, match, match_name

__all__ = [
    "RULES",
    "Match",
    "Op",
    "activations",
    "factories",
    "foreach",
    "losses",
    "match",
    "match_name",
    "norms",
    "pointwise",
    "products",
    "random",
]
