"""`fuse`: marking the places in a model where fusion may pay."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import torch
from torch.nn import Module

from float8_scalar import compat
from float8_scalar.nn.classes import Float8Module
from float8_scalar.nn.fuse import norms, sealing
from float8_scalar.nn.fuse.logits import fuse_loss
from float8_scalar.nn.fuse.marks import Fusion
from float8_scalar.nn.linear import Float8Layer
from float8_scalar.nn.quantized import QuantizedLinear
from float8_scalar.nn.walk.layers import Filter, check_filter, check_model

M = TypeVar("M", bound=Module)
Layer = Float8Layer | QuantizedLinear

MLP, NORM, SIBLINGS = "gated MLP", "RMSNorm", "shared input"
_SEAL_INPUTS, _SEAL_OUTPUT, _NORM = (f"float8_scalar.{key}" for key in ("inputs", "output", "norm"))
_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)


class Candidate(NamedTuple):
    name: str
    module: Module
    kind: str
    layers: list[Layer]  # of an MLP or of siblings; for a norm, those that may read its output

    @property
    def is_marked(self) -> bool:
        if self.kind == NORM:
            return compat.has_hooks(self.module, _NORM)
        return all(layer._fusion is not None for layer in self.layers)


def fuse(model: M, filter: Filter | None = None, compact: bool = False, *, loss: bool = False) -> M:
    """Fuse a float8 model's gated MLPs, RMSNorms and sibling linear layers, in place.

    The model's own forward still runs, and gives what it gave. Where it multiplies one layer's
    output by the SiLU or GELU of another's, the next layer's cast computes that, and it is never
    stored. Linear layers that read one input share its cast and its saved copy. An RMSNorm keeps
    only its input. Classes, parameters and the `state_dict` do not change, and `revert` undoes it.

    Args:
        model: A model that `convert` or `quantize_` has changed.
        filter: A function `(module, name) -> bool`, which is asked about each MLP, each norm, and
            each module whose linear layers could share an input.
        compact: Also keep gate and up in float8 for backward, which halves their memory.
        loss: Have a transformers model that is given `labels` compute its loss as
            `linear_cross_entropy` does. The logits that it returns are computed if they are read.

    Returns:
        The model.

    Raises:
        ValueError: The model has no float8 layer, or for `loss` no plain output layer.

    Example:
        >>> from transformers import LlamaConfig, LlamaModel
        >>> sizes = dict(hidden_size=64, intermediate_size=128, num_attention_heads=1)
        >>> model = LlamaModel(LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes))
        >>> model = f8.fuse(f8.convert(model, "speculative"), compact=True)
        >>> model(torch.tensor([[5, 6, 7]])).last_hidden_state.sum().backward()
    """
    check_model(model)
    check_filter(filter)
    if loss:
        fuse_loss(model)
    elif not _has_float8(model):
        raise ValueError(
            "the model has no float8 layer to fuse; call f8.convert or f8.quantize_ first"
        )
    chosen = [c for c in candidates(model) if filter is None or filter(c.module, c.name)]
    for candidate in chosen:
        mark(candidate, bool(compact) or getattr(candidate.module, "_is_compact", False))
    if not chosen and not loss:
        cause = "the model has nothing to fuse" if filter is None else "the filter chose nothing"
        warnings.warn(f"nothing was fused: {cause}", stacklevel=2)
    return model


def mark(candidate: Candidate, compact: bool) -> None:
    _, module, kind, layers = candidate
    casts_inputs = any(layer.recipe.casts[0] is not None for layer in layers)
    if kind == NORM:
        if casts_inputs:
            compat.add_hooks(module, _SEAL_OUTPUT, None, sealing.seal_output)
        return compat.add_hooks(module, _NORM, norms.watch_input, norms.release_input)
    gates = _gates(layers) if kind == MLP else []
    for layer in layers:
        layer._fusion = Fusion(layer in gates, compact and kind == MLP)
    if casts_inputs and _siblings(layers):
        compat.add_hooks(module, _SEAL_INPUTS, sealing.seal_inputs, sealing.lift_inputs)


def unfuse_reverted(model: Module) -> None:
    """Remove the hooks around layers that are float8 no more."""
    for parent in model.modules():
        if not _has_float8(parent):
            compat.remove_hooks(parent, _SEAL_INPUTS)
            for child in parent.children():
                compat.remove_hooks(child, _NORM)
                compat.remove_hooks(child, _SEAL_OUTPUT)


def _has_float8(module: Module) -> bool:
    return any(isinstance(each, Float8Module) for each in module.modules())


def candidates(model: Module) -> Iterator[Candidate]:
    """The modules whose parts have the right sizes. Whether they fuse shows when they run."""
    readers: dict[Module, list[Layer]] = {}
    for name, module in model.named_modules():
        if module in readers:
            yield Candidate(name, module, NORM, readers[module])
        if not _has_float8(module):
            continue
        children = (getattr(each, "base_layer", each) for each in module.children())  # of PEFT
        layers = [each for each in children if isinstance(each, Float8Layer | QuantizedLinear)]
        siblings = [] if isinstance(module, torch.nn.Sequential) else _siblings(layers)
        for norm in filter(_looks_like_a_norm, module.children()):
            readers[norm] = [each for each in siblings if _sizes(each)[0] == len(norm.weight)]  # type: ignore[arg-type]
        if not isinstance(module, _CONTAINERS) and len(layers) in (2, 3) and _gates(layers):
            yield Candidate(name, module, MLP, layers)
        elif siblings:
            yield Candidate(name, module, SIBLINGS, siblings)


def _sizes(layer: Layer) -> tuple[int, int]:
    """Its input and output features."""
    rows, columns = layer.weight.shape
    return (rows, columns) if layer.transposed else (columns, rows)


def _gates(layers: list[Layer]) -> list[Layer]:
    """Those whose outputs, side by side, have twice the features that the other layer reads."""
    found = []
    for down in layers:
        others = [layer for layer in layers if layer is not down]
        sizes = {_sizes(layer) for layer in others}
        if len(sizes) == 1 and sizes.pop()[1] * len(others) == 2 * _sizes(down)[0]:
            found += others
    return found


def _siblings(layers: list[Layer]) -> list[Layer]:
    families = defaultdict(list)
    for layer in layers:
        families[_sizes(layer)[0]].append(layer)
    return [layer for family in families.values() if len(family) > 1 for layer in family]


def _looks_like_a_norm(module: Module) -> bool:
    parameters = dict(module.named_parameters())
    is_leaf = not module._modules and not module._buffers
    return is_leaf and list(parameters) == ["weight"] and parameters["weight"].ndim == 1
