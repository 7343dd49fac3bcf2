"""`load`."""

import os

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar.checkpoint import layouts
from float8_scalar.checkpoint.entries import Entries, collector_paused
from float8_scalar.checkpoint.filling import fill
from float8_scalar.checkpoint.layer_inputs import note_loaded
from float8_scalar.checkpoint.source import Source
from float8_scalar.checkpoint.wrappers import unwrapped
from float8_scalar.formats import check_high_precision
from float8_scalar.tensor import Float8Tensor


@collector_paused()
def load(
    path: str | os.PathLike[str],
    into: Module | None = None,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    activations: bool = True,
    strict: bool = True,
) -> dict[str, Tensor]:
    """Read a safetensors file or a model folder, in any known float8 layout.

    Args:
        path: A file, or a folder with one file or with shards and their index.
        into: A model that takes the tensors as its own, so that it is float8 where the checkpoint
            is, with its ties kept. It may be on the meta device.
        device: Where the tensors go. By default where those of `into` are, or else the CPU.
        dtype: The dtype of their values. By default that of `into`, or else the checkpoint's.
        activations: False makes `into` ignore that the checkpoint quantizes its layers' inputs.
        strict: False lets `into` and the checkpoint each have tensors that the other lacks.

    Returns:
        The state dict, with a `Float8Tensor` for each float8 weight.

    Raises:
        FileNotFoundError: There is no checkpoint at `path`.
        ValueError: The checkpoint is damaged, does not fit `into`, or treats inputs as no layer
            here can. `into` is then unchanged.

    Example:
        >>> f8.save(f8.quantize_(nn.Sequential(nn.Linear(8, 4))), "model.safetensors")
        >>> model = nn.Sequential(nn.Linear(8, 4))
        >>> sorted(f8.load("model.safetensors", into=model))
        ['0.bias', '0.weight']
        >>> model[0].weight.qdata.dtype
        torch.float8_e4m3fn
    """
    if into is not None and not isinstance(into, Module):
        raise TypeError(f"into is a {type(into).__name__}; accepted is a torch.nn.Module")
    if dtype is not None:
        check_high_precision(dtype, "dtype")
    source = Source(path)
    _, entries = layouts.read(source)
    # The results must serve autograd too, wherever this is called from.
    with torch.inference_mode(False), torch.no_grad():
        if into is None:
            weights = {name: e for name, e in entries.items() if e.role != "cache_scale"}
            state = _state_dict(_with_tied_head(source, weights), device, dtype)
            for t in state.values():
                if isinstance(t, Float8Tensor):
                    t._base_state.from_weights = True
            note_loaded(state, weights if activations else {})
            return state
        return fill(unwrapped(into), source, entries, device, dtype, activations, strict)


def _state_dict(
    entries: Entries, device: torch.device | str | None, dtype: torch.dtype | None
) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for name, entry in entries.items():
        tied = entry.same_as is not None
        state[name] = state[entry.same_as or ""] if tied else entry.load_as(device, dtype)
    return state


def _with_tied_head(source: Source, entries: Entries) -> Entries:
    """Hugging Face leaves a tied output layer out of its files; `load_state_dict` wants it."""
    tables = [name for name in entries if name.endswith((".embed_tokens.weight", ".wte.weight"))]
    if len(tables) != 1 or "lm_head.weight" in entries or not source.setting("tie_word_embeddings"):
        return entries
    if not any(word in str(source.setting("architectures")) for word in ("CausalLM", "LMHead")):
        return entries
    return entries | {"lm_head.weight": entries[tables[0]]._replace(same_as=tables[0])}
