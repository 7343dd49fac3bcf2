"""What `fuse` leaves on a linear layer, and the product of a layer that has it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.nn.fuse import graph
from float8_scalar.nn.fuse.sealing import GatedValue, Seal, Sealed, context_of, reading
from float8_scalar.nn.fuse.watched import LOCK, is_worth_watching
from float8_scalar.products.deferred import Deferred
from float8_scalar.products.product import Projection, product
from float8_scalar.recipe import Recipe


@dataclass
class Fusion:
    """It says only where to look. What is fused follows from what the forward does."""

    gates: bool = False  # the output may be the gate or the up of an MLP
    compact: bool = False  # in such an MLP, backward gets those in float8

    def product(self, x: Tensor, layer: Projection, recipe: Recipe) -> Tensor:
        if torch.compiler.is_compiling():
            y = product(x, layer, recipe)
            if torch.compiler.is_dynamo_compiling():
                compat.mark_for_rewrite(y, self.compact, graph.fuse_products)
            return y
        y = _eager_product(x, layer, recipe)
        if self.gates and type(y) is Tensor and not recipe.serves and is_worth_watching(self):
            Seal([y], self, self.compact)
        return y


_UNMARKED = Fusion()


def fusion_in_graphs(recipe: Recipe) -> Fusion | None:
    """For a layer that `fuse` has not marked. Inductor computes an activation inside a cast that
    is torch's own ops, and would store it for one that is a kernel of ours."""
    cast = recipe.casts[0]
    if cast is None:
        return None
    has_blocks = any(extent not in (None, 1) for extent in cast.block or ())
    return _UNMARKED if has_blocks or cast.scaling in ("delayed", "speculative") else None


def _alias(x: Tensor) -> Tensor:
    with compat.without_subclass_overrides():
        return x[...]


@compat.never_traced
def _eager_product(x: Tensor, layer: Projection, recipe: Recipe) -> Tensor:
    """The product only reads `x`, so it gets it unwatched. Other threads still find it sealed."""
    with LOCK:
        seal = x.seal if isinstance(x, Sealed) and x.seal.compact is None else None
        if seal is not None and not seal.holds():
            seal.lift()
            seal = None
    if seal is not None:
        try:
            return product(_alias(x), layer, recipe, None, seal.casts)
        finally:
            with LOCK:
                seal.arm()
    if isinstance(x, GatedValue) and x.matrix and x.context == context_of(x.matrix.device):
        with reading(x.seals):
            x.is_consumed, x.__class__ = True, Deferred  # type: ignore[assignment]
            try:
                return product(x, layer, recipe)
            finally:
                x.__class__ = GatedValue
    return product(x, layer, recipe)
