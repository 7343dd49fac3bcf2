"""`quantize_`: choosing a model's layers and replacing their weights."""

import itertools
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Literal, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from tqdm import tqdm

from float8_scalar import kernels
from float8_scalar.blocks import Block, check_block
from float8_scalar.nn.classes import CONVOLUTIONS, Float8Module
from float8_scalar.nn.linear import Float8Layer
from float8_scalar.nn.quantized import QuantizedLayer, input_format, only_multiplies, quantize_for
from float8_scalar.nn.walk.choosing import Notes, chosen_weights, is_transposed, spared_by, warn_of
from float8_scalar.nn.walk.coverage import warn_of_large_weights
from float8_scalar.nn.walk.installing import (
    can_round_inputs,
    check_revertible,
    follow_layers,
    make_quantized,
)
from float8_scalar.nn.walk.layers import Filter, is_conv1d, listed
from float8_scalar.nn.walk.pretrained import support_save_pretrained
from float8_scalar.nn.walk.recorded_inputs import key_of, recording_inputs
from float8_scalar.nn.walk.ties import Place
from float8_scalar.ptq.calibration import TOKENS, Seen, importance, observe, on_text, own_text
from float8_scalar.ptq.gptq import Moments
from float8_scalar.ptq.recording import Recording
from float8_scalar.ptq.weights import check_options, stored_block
from float8_scalar.tensor import Float8Tensor

M = TypeVar("M", bound=Module)
_UNROUNDED = "its input stays in high precision (a replaced forward, or its parent's, multiplies)"


def quantize_(
    model: M,
    block: Block = (1, None),
    activations: bool | Literal["dynamic", "static"] = False,
    filter: Filter | None = None,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale: str = "amax",
    rounding: Literal["nearest", "gptq"] = "nearest",
    calibrate: Callable[[M], object] | None = None,
) -> M:
    """Give a model's linear layers and stacked experts frozen float8 weights, in place.

    Routers and PEFT's adapters stay as they are. A weight that is float8 already is not rounded
    again. A large weight that stays in high precision is named in a warning.

    Args:
        model: Any module.
        block: The extent that shares a scale, in (out_features, in_features). None stands for a
            whole dimension, and `block=None` for one scale per weight.
        activations: True or "dynamic" also quantizes the inputs of linear layers and experts, with
            scales found on the fly. "static" gives each linear layer, but no stack of experts,
            one calibrated scale.
        filter: A function `(module, name) -> bool` that chooses the layers. A tied weight needs
            all of its layers chosen. Only a filter can choose embeddings, the output layer, and
            convolutions, which get a scale for each output channel.
        dtype: The float8 format.
        scale: "amax", "pow2" or "mx" as in `quantize`, or "mse" to search for the least error.
        rounding: "gptq" corrects each column for the errors of those rounded before it, which loses
            less. The result is stored and served as any other.
        calibrate: A function that runs the model on typical inputs. "static" needs it, and so does
            "gptq" unless the model can write its own text. With "mse" it makes the search favour
            the weights that meet large inputs.

    Returns:
        The model.

    Raises:
        TypeError: `model` is not a module, `dtype` is not float8, or `calibrate` is missing.
        ValueError: An option is unknown, or asks another block or format of a float8 weight; or
            `calibrate` misses a layer that needs a static scale. The model is unchanged.

    Example:
        >>> model = f8.quantize_(nn.Sequential(nn.Linear(8, 4)))
        >>> model[0].weight.scale.shape, model(torch.randn(2, 8)).shape
        (torch.Size([4, 1]), torch.Size([2, 4]))
    """
    check_options(block, dtype, scale, rounding)
    check_activations(activations, scale, rounding, calibrate)
    notes: Notes = {}
    spared = spared_by(model, filter)
    groups, excused = chosen_weights(model, filter, spared, notes)
    for group in groups:
        _check_rounded_as(group, block, dtype)
    layers = {layer: name for group in groups for name, layer, _ in group}
    linear = [layer for layer in layers if isinstance(layer, torch.nn.Linear) or is_conv1d(layer)]
    new = [group for group in groups if not isinstance(getattr(*group[0][1:]), Float8Tensor)]
    corrected = new if rounding == "gptq" else []
    if calibrate is None and corrected:
        calibrate = on_text(own_text(model, TOKENS), 2)
    with Recording() if corrected else nullcontext(None) as recording:
        with recording_inputs(itertools.chain(*corrected), recording):
            seen = {} if calibrate is None else observe(model, linear, calibrate)
        # The others scale their inputs on the fly.
        inner = {m.out_proj for m in model.modules() if isinstance(m, torch.nn.MultiheadAttention)}
        called = (layer for layer in linear if only_multiplies(type(layer)) and layer not in inner)
        static = {layer: layers[layer] for layer in called if activations == "static"}
        input_scales = _input_scales(static, seen, dtype)
        _end_training(model, layers, spared)
        # The results must serve autograd too, wherever this is called from.
        with torch.inference_mode(False), torch.no_grad():
            for group in tqdm(groups, "GPTQ", disable=None if corrected else True, leave=False):
                is_new = not isinstance(getattr(*group[0][1:]), Float8Tensor)
                moments = _moments(group, recording, notes) if is_new and recording else None
                _replace_weight(group, block, dtype, scale, seen, moments)
                for place in group:
                    _install(place, bool(activations), input_scales.get(place[1]), notes)
                    if is_new and isinstance(place[1], QuantizedLayer):
                        place[1]._weight_rule = scale
    follow_layers(model)
    support_save_pretrained(model)
    warn_of(notes)
    warn_of_large_weights(model, excused=excused)
    if not groups and not notes:
        warnings.warn(
            "nothing was quantised: no layer was chosen; embeddings and the output layer need a "
            "filter that chooses them, as do convolutions",
            stacklevel=2,
        )
    return model


def _end_training(model: Module, layers: dict[Module, str], spared: set[Module]) -> None:
    trained = {m: name for m, name in layers.items() if not isinstance(m, QuantizedLayer)}
    # An output layer that was trained in float8 serves in high precision.
    trained |= {
        m: n for n, m in model.named_modules() if m in spared and isinstance(m, Float8Layer)
    }
    check_revertible(trained)
    for layer in trained:
        if isinstance(layer, Float8Module):
            layer._revert()


def _install(place: Place, activations: bool, input_scale: Tensor | None, notes: Notes) -> None:
    (name, layer, _), weight = place, getattr(*place[1:])
    has_input = activations and not isinstance(layer, (torch.nn.Embedding, *CONVOLUTIONS))
    if has_input and not can_round_inputs(layer, name):
        notes.setdefault(_UNROUNDED, []).append(name)
    make_quantized(place, weight.qdata.dtype, weight.block, activations, input_scale)


def _moments(
    group: list[Place], recording: Recording, notes: Notes
) -> Callable[[int], Moments | None] | None:
    weight = getattr(*group[0][1:])
    experts = range(len(weight) if weight.ndim == 3 else 1)
    for place in group:
        if any(key_of(place, expert) in recording for expert in experts):
            return lambda expert: recording.moments(key_of(place, expert), weight.device)
    if not isinstance(group[0][1], (torch.nn.Embedding, *CONVOLUTIONS)):
        notes.setdefault("rounded to nearest (calibration gave it no input)", []).append(
            group[0][0]
        )
    return None


def check_activations(activations: object, scale: str, rounding: str, calibrate: object) -> None:
    if not isinstance(activations, bool) and activations not in ("dynamic", "static"):
        raise ValueError(
            f'activations is {activations!r}; accepted are False, True, "dynamic" and "static"'
        )
    if (calibrate is not None or activations == "static") and not callable(calibrate):
        raise TypeError(
            f"calibrate is a {type(calibrate).__name__}; accepted is a function that runs the "
            'model on typical inputs, such as lambda model: model(batch), and "static" needs one'
        )
    if calibrate is not None and activations != "static" and scale != "mse" and rounding != "gptq":
        raise ValueError(
            'calibrate has no effect here; pass rounding="gptq", '
            'activations="static" or scale="mse"'
        )


def _check_rounded_as(group: list[Place], block: Block, dtype: torch.dtype) -> None:
    """The default options ask nothing of a weight that is float8 already."""
    if isinstance(weight := getattr(*group[0][1:]), Float8Tensor):
        wanted = stored_block(block, any(map(is_transposed, group)), weight.ndim)
        is_alike = check_block(block) == (1, None) or weight.block == wanted
        is_alike |= isinstance(group[0][1], CONVOLUTIONS)
        if not is_alike or dtype not in (torch.float8_e4m3fn, weight.qdata.dtype):
            raise ValueError(
                f"{group[0][0] or 'the model'} is {weight.qdata.dtype} already, with block "
                f"{weight.block}; drop block and dtype, or call f8.revert to round it again"
            )


def _replace_weight(
    group: list[Place],
    block: Block,
    dtype: torch.dtype,
    scale: str,
    seen: dict[Module, Seen],
    moments: Callable[[int], Moments | None] | None,
) -> None:
    layers = [layer for _, layer, _ in group]
    weight, transposed = getattr(*group[0][1:]), any(map(is_transposed, group))
    if not isinstance(weight, Float8Tensor):
        alike = (seen[each] for each in layers if each in seen and is_conv1d(each) == transposed)
        how = block, dtype, scale, transposed
        weight = quantize_for(layers[0], weight, *how, importance(alike), moments)
    parameter = torch.nn.Parameter(weight, requires_grad=False)
    for _, layer, attribute in group:
        setattr(layer, attribute, parameter)


def _input_scales(
    layers: dict[Module, str], seen: dict[Module, Seen], dtype: torch.dtype
) -> dict[Module, Tensor]:
    rounding = [layer for layer, name in layers.items() if can_round_inputs(layer, name)]
    if missed := [layers[x] for x in rounding if x not in seen or not seen[x].largest > 0]:
        raise ValueError(
            f"{listed(missed)}: calibrate gave them no input, or only zeros, so they have no "
            "static scale; run inputs that reach them, or leave them out with filter and give them "
            "activations=True in a second call"
        )
    formats = {x: x.weight.qdata.dtype for x in rounding if isinstance(x.weight, Float8Tensor)}
    return {
        layer: kernels.scale_from_amax(seen[layer].largest, input_format(formats.get(layer, dtype)))
        for layer in rounding
    }
