"""`fuse`: finding what can be fused in a converted or quantized model, and doing and undoing it."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterator
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn import Module

from float8_scalar.nn.experts import Float8Experts
from float8_scalar.nn.frozen import FrozenLayer
from float8_scalar.nn.fused_modules import (
    Fused,
    FusedMLP,
    GatedMLP,
    bypassed,
    fused_mlp_class,
    fused_norm_class,
    join,
    mlp_obstacle,
)
from float8_scalar.nn.layers import Filter, check_filter, check_model, listed
from float8_scalar.nn.matching import Mismatch, match_gated_mlp, match_rms_norm
from float8_scalar.nn.modules import Float8Layer

M = TypeVar("M", bound=Module)
MLP, NORM, SIBLINGS = "gated MLP", "RMSNorm", "shared input"
MARKS = ("_place", "_joined_with")  # what fusion sets on linear layers
_LINEAR = (Float8Layer, FrozenLayer)
_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)


class Candidate(NamedTuple):
    name: str
    module: Any
    kind: str
    fusion: Any  # what the module was shown to be, or its families of siblings
    obstacle: str | None


def fuse(model: M, filter: Filter | None = None, compact: bool = False) -> M:
    """Fuse a float8 model's gated MLPs, RMSNorms and sibling linear layers, in place.

    After `convert`, a gated MLP becomes one function, whose activation is never stored. After
    `quantize_`, its gate and up take one launch for a few tokens. Linear layers that read one
    input share its cast and its saved copy. An RMSNorm keeps only its input and one number per
    row. Parameters, names and the `state_dict` do not change, and `revert` undoes it.

    A module is fused only once its forward is shown to be that function. One whose hooks, adapters
    or shards fusion would bypass is left alone, and `describe` says why.

    Args:
        model: A model that `convert` or `quantize_` has changed.
        filter: A function `(module, name) -> bool`, which is asked about each MLP, each norm, and
            each module whose linear layers could share an input.
        compact: Also keep gate and up in float8 for backward, which halves their memory.

    Returns:
        The model.

    Raises:
        ValueError: The model has no float8 layer.

    Example:
        >>> from transformers import LlamaConfig, LlamaModel
        >>> sizes = dict(hidden_size=64, intermediate_size=128, num_attention_heads=1)
        >>> model = LlamaModel(LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes))
        >>> model = f8.fuse(f8.convert(model, "speculative"), compact=True)
        >>> model(torch.tensor([[5, 6, 7]])).last_hidden_state.sum().backward()
    """
    check_model(model)
    check_filter(filter)
    if not _has_float8(model):
        raise ValueError(
            "the model has no float8 layer to fuse; call f8.convert or f8.quantize_ first"
        )
    for module in model.modules():
        if vars(module).get("forward") == MethodType(type(module).forward, module):
            del module.forward  # accelerate leaves it there when it removes its hooks
    chosen = [
        each for each in candidates(model) if filter is None or filter(each.module, each.name)
    ]
    for _, module, kind, fusion, obstacle in chosen:
        if obstacle is not None:
            continue
        if isinstance(module, GatedMLP):
            module.compact = module.compact or bool(compact)
            join(module._layers())
        elif kind == SIBLINGS:
            for family in fusion:
                for place, layer in enumerate(family):
                    layer._place = place, len(family)
        else:
            _install(module, kind, fusion, bool(compact))
    left = [each for each in chosen if each.obstacle is not None and each.kind == MLP]
    if left:
        names = listed([each.name for each in left])
        warnings.warn(f"left unfused: {names} ({left[0].obstacle})", stacklevel=2)
    elif all(each.obstacle is not None for each in chosen):
        cause = "the model has nothing to fuse" if filter is None else "the filter chose nothing"
        warnings.warn(f"nothing was fused: {cause}", stacklevel=2)
    return model


def _install(module: Any, kind: str, fusion: dict[str, Any], compact: bool) -> None:
    if not isinstance(module, Fused):
        original: type = type(module)
        module.__class__ = fused_mlp_class(original) if kind == MLP else fused_norm_class(original)
    module._fusion = fusion | {"settings": _settings(module, fusion.get("eps"))}
    if kind == MLP:
        module._fusion |= {"compact": compact, "children": dict(module._modules)}
        join(module._layers())


def _settings(module: Module, eps: str | None) -> dict[str, Any]:
    """The plain attributes that a forward may have read. A norm's `eps` is read at each call."""
    return {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_") and name not in ("training", eps)
        if value is None or isinstance(value, (int, float, str)) or inspect.isroutine(value)
    }


def unfuse_reverted(model: Module) -> None:
    """Undo the fusion of modules that have lost the float8 layers that they were fused for."""
    for parent in model.modules():
        if isinstance(parent, FusedMLP):
            layers = parent._fusion["children"]
            if not all(isinstance(layers[n], _LINEAR) for n in parent._fusion["layers"]):
                for layer in layers.values():
                    vars(layer).pop("_joined_with", None)
                _uninstall(parent)
        norms = [c for c in parent.children() if isinstance(c, Fused) and "eps" in c._fusion]
        if norms and not _has_float8(parent):
            for norm in norms:
                _uninstall(norm)


def _uninstall(module: Any) -> None:
    """One that was sharded or parametrized since must keep its class, which stays right."""
    if type(module).__bases__[-1] is module.original_class:
        del module._fusion
        module.__class__ = module.original_class


def _has_float8(module: Module) -> bool:
    return any(isinstance(each, (*_LINEAR, Float8Experts)) for each in module.modules())


def candidates(model: Module) -> Iterator[Candidate]:
    """Each module that looks fit for fusion, with the reason why it is not, if there is one."""
    norms: set[Module] = set()
    for name, module in model.named_modules():
        if module in norms:
            yield _examined(name, module, NORM)
        if not _has_float8(module):
            continue
        norms.update(child for child in module.children() if _looks_like_a_norm(child))
        is_mlp = _looks_like_a_gated_mlp(module)
        found = _examined(name, module, MLP) if is_mlp else None
        if found is not None:
            yield found
        is_whole = isinstance(module, Fused) or (found is not None and not found.obstacle)
        if not is_whole and (families := _siblings(module)):
            yield Candidate(name, module, SIBLINGS, families, None)


def _projections(module: Module) -> list[Any]:
    """Linear layers, and adapters around them."""
    return [child for child in module.children() if hasattr(child, "out_features")]


def _looks_like_a_gated_mlp(module: Module) -> bool:
    sizes = [(each.in_features, each.out_features) for each in _projections(module)]
    if isinstance(module, _CONTAINERS) or len(sizes) not in (2, 3):
        return False
    if len(inspect.signature(module.forward).parameters) > 3:
        return False  # attention, whose sizes can fit by chance
    for i, (hidden, _) in enumerate(sizes):
        others = sizes[:i] + sizes[i + 1 :]
        if len(set(others)) == 1 and others[0][1] * len(others) == 2 * hidden:
            return True
    return False


def _looks_like_a_norm(module: Module) -> bool:
    parameters = dict(module.named_parameters())
    is_leaf = not module._modules and not module._buffers
    return is_leaf and list(parameters) == ["weight"] and parameters["weight"].ndim == 1


def _siblings(module: Module) -> list[list[Any]]:
    """Layers that may read one input. Whether they do shows when they are called."""
    families = defaultdict(list)
    for child in () if isinstance(module, torch.nn.Sequential) else module.children():
        layer = getattr(child, "base_layer", child)  # PEFT's adapters pass their input on
        if isinstance(layer, _LINEAR):
            families[layer.weight.shape[0 if layer.transposed else 1]].append(layer)
    return [family for family in families.values() if len(family) > 1]


def _examined(name: str, module: Any, kind: str) -> Candidate:
    if isinstance(module, GatedMLP):
        return Candidate(name, module, kind, None, module._obstacle())
    obstacle = "its forward was replaced, as offloading does" if "forward" in vars(module) else None
    if kind == MLP:
        layers = _projections(module)
        obstacle = obstacle or bypassed(module)
        if not all(isinstance(layer, _LINEAR) for layer in layers):
            obstacle = obstacle or mlp_obstacle([x for x in layers if not isinstance(x, _LINEAR)])
    if obstacle is not None:
        return Candidate(name, module, kind, None, obstacle)
    try:
        if kind == NORM:
            return Candidate(name, module, kind, match_rms_norm(module), None)
        fusion = match_gated_mlp(module, layers)
    except Mismatch as mismatch:
        return Candidate(name, module, kind, None, str(mismatch))
    ordered = [module._modules.get(each) for each in fusion["layers"]]
    return Candidate(name, module, kind, fusion, mlp_obstacle(ordered))
