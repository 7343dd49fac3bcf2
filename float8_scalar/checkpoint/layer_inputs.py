"""How layers treat their inputs: from a model to its entries, and back."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import Linear, Module

from float8_scalar.checkpoint.entries import Entries, Entry, sibling
from float8_scalar.checkpoint.wrappers import named_layers
from float8_scalar.nn.input_settings import (
    NOTED,
    InputBound,
    RoundedInput,
    bounds_of,
    rounded_input_of,
)
from float8_scalar.nn.quantized import QuantizedExperts, QuantizedLinear, only_multiplies
from float8_scalar.nn.walk.installing import can_round_inputs, make_quantized
from float8_scalar.nn.walk.stacks import projections_of
from float8_scalar.nn.walk.ties import Place
from float8_scalar.tensor import Float8Tensor

# An entry's `activations`, `input_rule` and `input_bound`. A plain tuple, as diffusers' state dicts
# carry these into files that `torch.load` must accept.
Setting = tuple[bool, str | None, float | None]


def input_settings(model: Module) -> dict[str, Setting]:
    """By the name of each weight of a quantized layer."""
    settings: dict[str, Setting] = {}
    for name, layer in named_layers(model):
        if isinstance(layer, QuantizedLinear | QuantizedExperts):
            rounded = rounded_input_of(layer)
            setting = (True, rounded.rule, rounded.bound) if rounded else (False, None, None)
            weights = [stack.weight for stack in projections_of(layer, name)] or ["weight"]
            settings |= {f"{name}.{each}".lstrip("."): setting for each in weights}
    return settings


def with_input_settings(entries: Entries, settings: Mapping[str, Setting]) -> Entries:
    """Move each setting, and the layer's calibrated scale, to the entry of the weight."""
    for name, (activations, rule, bound) in settings.items():
        if name in entries:
            scale = entries.pop(sibling(name, "input_scale"), None)
            entries[name] = entries[name]._replace(
                activations=activations,
                input_scale=scale.load if scale else None,
                input_rule=rule,
                input_bound=bound,
            )
    return entries


def with_input_scales(entries: Entries, own: Mapping[str, Tensor]) -> Entries:
    """A calibrated model's `state_dict()` holds each input scale as a tensor of its own. Those
    among `own` are a model's tensors that merely have that name."""
    entries = dict(entries)
    for name, entry in list(entries.items()):
        key = sibling(name, "input_scale")
        if entry.format and key not in own and key in entries and entries[key].numel == 1:
            entries[name] = entry._replace(activations=True, input_scale=entries.pop(key).load)
    return entries


def note_loaded(state: Mapping[str, Tensor], entries: Entries) -> None:
    for name, entry in entries.items():
        if entry.activations:
            scale = entry.input_scale and entry.input_scale()
            NOTED[state[name]] = RoundedInput(entry.input_rule, entry.input_bound, scale)


def as_noted(entry: Entry, t: Tensor) -> Entry:
    if t not in NOTED:
        return entry
    rule, bound, scale = NOTED[t]
    load = None if scale is None else scale.clone
    return entry._replace(activations=True, input_scale=load, input_rule=rule, input_bound=bound)


def input_obstacle(place: Place, entry: Entry, is_ours: bool) -> str | None:
    """Why the layer cannot treat its inputs as `entry` says, if it cannot.

    `is_ours` is for native files. Release 0.1.0's command line marked in them the inputs of layers
    that their parent never calls, which no model has ever quantized.
    """
    name, layer, _ = place
    is_stack = bool(projections_of(layer, name))
    if not entry.activations or not (is_stack or isinstance(layer, Linear)):
        return entry.obstacle
    if not is_ours and not can_round_inputs(layer, name):
        return "has quantized inputs, and a replaced forward, or its parent's, multiplies by it"
    if (is_stack or not only_multiplies(type(layer))) and (entry.input_scale or entry.input_bound):
        return "has calibrated or bounded inputs, and such layers here scale theirs on the fly"
    return entry.obstacle


def install(place: Place, weight: Tensor, entry: Entry, input_scale: Tensor | None) -> None:
    """Have the layer, which has taken `weight`, run as `entry` says."""
    name, layer, attribute = place
    is_stack = any(stack.weight == attribute for stack in projections_of(layer, name))
    inputs = entry.activations, input_scale, entry.input_rule
    if isinstance(weight, Float8Tensor) and (is_stack or attribute == "weight"):
        make_quantized(place, weight.qdata.dtype, weight.block, *inputs)
    elif entry.format and weight.is_meta:  # it is offloaded
        make_quantized(place, entry.format, entry.block, *inputs)
    elif attribute == "weight" and isinstance(layer, QuantizedLinear):
        make_quantized(place, None, None, *inputs)
    elif (is_stack or attribute == "weight") and isinstance(layer, QuantizedExperts):
        layer.activations = False
    if attribute == "weight":
        for key in bounds_of(layer):
            del layer._forward_pre_hooks[key]
        if entry.input_bound is not None:
            layer.register_forward_pre_hook(InputBound(entry.input_bound))
