"""Storing the weights of converted layers in float8, to be trained so."""

import torch
from torch.nn import Module

from float8_scalar import compat
from float8_scalar.blocks import Block, grid_of
from float8_scalar.nn.offloading import offloaded
from float8_scalar.nn.walk.choosing import is_transposed
from float8_scalar.nn.walk.layers import Layer
from float8_scalar.nn.walk.ties import Place, tied_places
from float8_scalar.optim import residual
from float8_scalar.ptq.weights import stored_block
from float8_scalar.tensor import Float8Tensor


def storable(model: Module, layers: list[Layer]) -> tuple[list[list[Place]], list[str]]:
    """The places of each weight to store, and the layers whose weight another module reads."""
    chosen = {(layer.module, stack.weight) for layer in layers for stack in layer.weights}
    away, groups, tied = offloaded(model), [], list[str]()
    for group in tied_places(model):
        inside = [place for place in group if place[1:] in chosen]
        if len(inside) < len(group):
            tied += [name for name, _, _ in inside]
            continue
        weight, name = getattr(*group[0][1:]), group[0][0] or "the model"
        if type(weight) not in (torch.nn.Parameter, Float8Tensor) or group[0][1:] in away:
            raise TypeError(
                f'{name} is sharded, wrapped or offloaded; pass weights="float8" before that'
            )
        if weight.dtype == torch.float64:
            raise TypeError(f'{name} is float64; for weights="float8", call model.float() first')
        groups.append(group)
    return groups, tied


@torch.inference_mode(False)
@torch.no_grad()
def store(group: list[Place], block: Block) -> None:
    """Each parameter stays the same object, which an optimizer may hold."""
    params = list(dict.fromkeys(getattr(*place[1:]) for place in group))
    first = params[0]
    grid = grid_of(stored_block(block, any(map(is_transposed, group)), first.ndim), first.ndim)
    if isinstance(first, Float8Tensor):  # its values, and so its residual, stay as they are
        if first._grid != grid:
            first.data = residual.rounded(first.dequantize(), grid)
        return
    codes = residual.rounded(first, grid)
    stored = torch.nn.Parameter(codes, first.requires_grad)
    vars(stored).update(vars(first))
    residual.leave(stored, residual.lost(first, codes) if first.requires_grad else None)
    try:
        compat.swap(first, stored)
    except RuntimeError as error:
        raise RuntimeError(
            f"the weight of {group[0][0] or 'the model'} is held by a graph, by compiled code or "
            'by optimizer state; pass weights="float8" before the model first runs'
        ) from error
    for _, layer, attribute in group:
        setattr(layer, attribute, first)
