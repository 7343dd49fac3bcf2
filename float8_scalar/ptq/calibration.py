"""What linear layers see of their inputs while the user's function runs the model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar import compat, kernels

M = TypeVar("M", bound=Module)
TOKENS = 8192  # of calibration text
_OWN_LENGTH = 256


class Seen(NamedTuple):
    largest: Tensor  # finite magnitude
    squares: Tensor  # summed per input feature


@contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Without the fast path of torch's encoders, which calls no layer and zeroes the padding."""
    modes = {module: module.training for module in model.modules()}
    was_fast = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        with torch.no_grad():
            model.eval()
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)
        for module, training in modes.items():
            module.training = training


def own_text(model: compat.OpArgument, tokens: int) -> Tensor:
    """Sequences that a language model draws from its own predictions, the same each time."""
    config = getattr(model, "config", None)
    if not getattr(model, "can_generate", bool)() or getattr(config, "is_encoder_decoder", True):
        raise TypeError(
            "only a decoder-only language model can write its own calibration text; pass "
            "calibrate, a function that runs the model on typical inputs"
        )
    text = config.get_text_config()  # type: ignore[union-attr]
    marks = (getattr(text, name, None) for name in ("bos_token_id", "eos_token_id"))
    first = next((each for each in marks if isinstance(each, int) and each < text.vocab_size), 0)
    length = min(_OWN_LENGTH, getattr(text, "max_position_embeddings", _OWN_LENGTH), tokens)
    start = torch.full((tokens // length, 1), first, device=model.device)
    sampling = {"do_sample": True, "num_beams": 1, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    sizes = {"min_new_tokens": length - 1, "max_new_tokens": length - 1, "max_length": None}
    devices = [model.device] if model.device.type == "cuda" else []
    with evaluating(model), torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(0)
        for device in devices:
            torch.cuda.default_generators[device.index].manual_seed(0)
        mask = {"attention_mask": torch.ones_like(start), "pad_token_id": first}
        return model.generate(start, return_dict_in_generate=False, **sampling | sizes | mask)


def on_text(ids: Tensor, batch: int) -> Callable[[Module], None]:
    """A `calibrate` for a language model."""

    def run(model: Module) -> None:
        for each in ids.split(batch):
            model(each, use_cache=False)

    return run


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

    hooks = [layer.register_forward_pre_hook(record, with_kwargs=True) for layer in layers]
    try:
        with evaluating(model):
            run(model)
    finally:
        for hook in hooks:
            hook.remove()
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
