"""`quantize_`: choosing a model's layers and replacing their weights."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize

from float8_scalar import kernels
from float8_scalar.blocks import Block
from float8_scalar.formats import HIGH_PRECISION
from float8_scalar.inference.calibration import Seen, importance, observe
from float8_scalar.inference.modules import has_stock_forward, input_format, serve
from float8_scalar.inference.pretrained import support_save_pretrained
from float8_scalar.inference.ties import Place, tied_places
from float8_scalar.inference.weights import check_options, quantize_weight, stored_block
from float8_scalar.nn.conversion import unconvert
from float8_scalar.nn.layers import Filter, filtered, is_conv1d, listed, weighted_layers
from float8_scalar.tensor import Float8Tensor

M = TypeVar("M", bound=Module)
Notes = dict[str, list[str]]  # what the user should know -> the layers that it is true of


def quantize_(
    model: M,
    block: Block = (1, None),
    activations: bool | Literal["dynamic", "static"] = False,
    filter: Filter | None = None,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale: str = "amax",
    calibrate: Callable[[M], object] | None = None,
) -> M:
    """Replace the weights of linear layers and embeddings by frozen float8 ones, in place.

    block: the extent that shares a scale, in (out_features, in_features).
    activations: True or "dynamic" also quantises each linear layer's input, with scales found on
        the fly; "static" does so with one calibrated scale per layer.
    filter: `filter(module, name)` chooses the layers. A tied weight needs all of its layers chosen.
    scale: "amax", "pow2" or "mx" as in `quantize`, or "mse" to search for the least squared error.
    calibrate: a function that runs the model on typical inputs. "static" needs it. With "mse" it
        makes the search favour the weights that meet large inputs.

    A weight that is float8 already is not rounded again.
    """
    check_options(block, dtype, scale)
    _check_activations(activations, scale, calibrate)
    notes: Notes = {}
    groups = _chosen(model, filter, notes)
    layers = {layer for group in groups for _, layer, _ in group}
    linear = [layer for layer in layers if not isinstance(layer, torch.nn.Embedding)]
    seen = {} if calibrate is None else observe(model, linear, calibrate)
    unconvert(model, lambda module, _: module in layers)
    # The results must serve autograd too, wherever this is called from.
    with torch.inference_mode(False), torch.no_grad():
        for group in groups:
            _replace_weight(group, block, dtype, scale, seen, notes)
            for name, layer, _ in group:
                serve(layer, bool(activations), _input_scale(name, layer, activations, seen, notes))
    support_save_pretrained(model)
    for note, names in notes.items():
        warnings.warn(f"{listed(names)}: {note}", stacklevel=2)
    if not groups and not notes:
        warnings.warn(
            "nothing was quantised: no linear layer or embedding was chosen", stacklevel=2
        )
    return model


def _check_activations(activations: object, scale: str, calibrate: object) -> None:
    if not isinstance(activations, bool) and activations not in ("dynamic", "static"):
        raise ValueError(
            f'activations is {activations!r}; accepted are False, True, "dynamic" and "static"'
        )
    if (calibrate is not None or activations == "static") and not callable(calibrate):
        raise TypeError(
            f"calibrate is a {type(calibrate).__name__}; accepted is a function that runs the "
            'model on typical inputs, such as lambda model: model(batch), and "static" needs one'
        )
    if calibrate is not None and activations != "static" and scale != "mse":
        raise ValueError('calibrate has no effect here; pass activations="static" or scale="mse"')


def _chosen(model: Module, filter: Filter | None, notes: Notes) -> list[list[Place]]:
    """The places of each weight to quantise. Nothing changes until all are known."""
    chosen = set()
    for name, layer, _ in filtered(weighted_layers(model), filter):
        if (obstacle := _obstacle(layer)) is None:
            chosen.add(layer)
        else:
            notes.setdefault(f"left in high precision ({obstacle})", []).append(name)
    groups = []
    for places in tied_places(model):
        inside = [p for p in places if p[1] in chosen and p[2] == "weight"]
        if len(inside) == len(places):
            groups.append(places)
        elif inside:
            other = next(p[0] or p[2] for p in places if p not in inside)
            note = f"left in high precision (its weight is tied to {other}, which is not chosen)"
            notes.setdefault(note, []).extend(p[0] for p in inside)
    return groups


def _obstacle(layer: Any) -> str | None:
    if isinstance(layer, torch.nn.MultiheadAttention):
        return "nn.MultiheadAttention does not call its projections as layers"
    if parametrize.is_parametrized(layer) or not isinstance(layer.weight, torch.nn.Parameter):
        return "its weight is computed; remove the parametrization first"
    if isinstance(layer.weight, torch.nn.UninitializedParameter):
        return "it is lazy; run the model once first"
    if type(layer.weight) not in (torch.nn.Parameter, Float8Tensor):
        return f"its weight is a {type(layer.weight).__name__}; quantise the plain model"
    if layer.weight.dtype not in HIGH_PRECISION or layer.weight.ndim != 2:
        return f"its weight is a {layer.weight.ndim}-D tensor of {layer.weight.dtype}"
    if getattr(layer, "max_norm", None) is not None:
        return "max_norm rewrites its weight on every call"
    return None


def _replace_weight(
    group: list[Place],
    block: Block,
    dtype: torch.dtype,
    scale: str,
    seen: dict[Module, Seen],
    notes: Notes,
) -> None:
    layers: list[Any] = [layer for _, layer, _ in group]
    weight, transposed = layers[0].weight, any(map(is_conv1d, layers))
    if not isinstance(weight, Float8Tensor):
        alike = (seen[each] for each in layers if each in seen and is_conv1d(each) == transposed)
        weight = quantize_weight(weight, block, dtype, scale, transposed, importance(alike))
    elif (weight.block, weight.qdata.dtype) != (stored_block(block, transposed), dtype):
        note = f"kept as it is (it is {weight.qdata.dtype} already, with block {weight.block})"
        notes.setdefault(note, []).append(group[0][0])
    parameter = torch.nn.Parameter(weight, requires_grad=False)
    for layer in layers:
        layer.weight = parameter


def _input_scale(
    name: str, layer: Any, activations: object, seen: dict[Module, Seen], notes: Notes
) -> Tensor | None:
    if not activations or isinstance(layer, torch.nn.Embedding):
        return None
    if not has_stock_forward(layer):
        note = "its input stays in high precision (it has its own forward)"
    elif activations != "static":
        return None
    elif layer in seen and seen[layer].largest > 0:
        return kernels.scale_from_amax(seen[layer].largest, input_format(layer.weight.qdata.dtype))
    else:
        note = "its input is scaled on the fly (calibrate gave it no input, or only zeros)"
    notes.setdefault(note, []).append(name)
    return None
