"""What linear layers see of their inputs while the user's function runs the model."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar import kernels

M = TypeVar("M", bound=Module)


class Seen(NamedTuple):
    largest: Tensor  # finite magnitude
    squares: Tensor  # summed per input feature


def observe(model: M, layers: Iterable[Module], run: Callable[[M], object]) -> dict[Module, Seen]:
    """Calls `run(model)` in eval mode. A layer that got no input has no entry in the result."""
    seen: dict[Module, Seen] = {}

    def record(layer: Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        x = (*args, *kwargs.values())[0].detach()
        if x.numel() == 0:
            return
        x = x.reshape(-1, x.shape[-1]).float().nan_to_num(0.0, 0.0, 0.0)
        now = Seen(kernels.amax(x, None), x.square().sum(0))
        if (past := seen.get(layer)) is not None:
            now = Seen(torch.maximum(past.largest, now.largest), past.squares + now.squares)
        seen[layer] = now

    modes = {module: module.training for module in model.modules()}
    hooks = [layer.register_forward_pre_hook(record, with_kwargs=True) for layer in layers]
    try:
        with torch.no_grad():
            run(model.eval())
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    if hooks and not seen:
        raise ValueError(
            "calibrate ran none of the layers to be quantised; accepted is a function that calls "
            "the model on typical inputs, such as lambda model: model(batch)"
        )
    return seen


def importance(seen: Iterable[Seen]) -> Tensor | None:
    """How much an error in each input feature's weights moves the output of these layers."""
    squares = [each.squares for each in seen]
    if not squares:
        return None
    total = torch.stack(squares).sum(0).nan_to_num()
    # A feature that the sample left silent still counts a little.
    return total / total.max().clamp(min=torch.finfo(total.dtype).tiny) + 1e-6
