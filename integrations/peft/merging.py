"""`merge`: PEFT's own arithmetic on one precise weight at a time, then stochastic rounding."""

import warnings

import torch
from peft import PeftModel, PeftType
from peft.tuners.tuners_utils import BaseTunerLayer
from torch.nn import Module, Parameter

from float8_scalar.nn.classes import float8_in
from float8_scalar.nn.walk.installing import follow_layers
from float8_scalar.nn.walk.layers import listed
from float8_scalar.nn.walk.pretrained import support_save_pretrained
from float8_scalar.nn.walk.ties import tied_places
from float8_scalar.ptq.weights import moved_to


def merge(model: PeftModel, seed: int = 0) -> Module:
    """Merge the active LoRA or DoRA adapters into the float8 weights, and remove all adapters.

    Most of an adapter's changes are smaller than the gap between two codes. So each weight moves
    to a neighbouring code at random, with the chance that makes it right on average.

    Args:
        model: A PEFT model over one from `quantize_`. It is changed in place.
        seed: For that rounding.

    Returns:
        The float8 model, without PEFT's wrapper.

    Raises:
        TypeError: `model` is not a `PeftModel`.
        ValueError: An adapter is of another kind, or a weight to merge into is tied, sharded or
            offloaded. Nothing changes.

    Example:
        >>> import peft
        >>> from float8_scalar.integrations.peft import merge
        >>> model = f8.quantize_(nn.Sequential(nn.Linear(8, 8)))
        >>> model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
        >>> merge(model)[0].weight.qdata.dtype
        torch.float8_e4m3fn
    """
    if not isinstance(model, PeftModel):
        raise TypeError(f"model is a {type(model).__name__}; accepted is a peft.PeftModel")
    if any(model.peft_config[name].peft_type != PeftType.LORA for name in model.active_adapters):
        raise ValueError("merge takes LoRA and DoRA; for others, call f8.revert and PEFT's merge")
    layers = {name: m for name, m in model.named_modules() if isinstance(m, BaseTunerLayer)}
    tied = {layer for places in tied_places(model) if len(places) > 1 for _, layer, _ in places}

    def is_stuck(base: Module) -> bool:
        is_away = (p.is_meta or hasattr(p, "to_local") for p in base.parameters(False))
        return base in tied or any(is_away)

    if stuck := [name for name, layer in layers.items() if is_stuck(layer.get_base_layer())]:
        raise ValueError(
            f"{listed(stuck)}: a weight that is tied, sharded or offloaded takes no adapter; "
            "untie or gather it first, or serve with the adapter"
        )
    noise = torch.Generator().manual_seed(seed)
    with torch.inference_mode(False), torch.no_grad():
        for layer in layers.values():
            _merge_layer(layer, noise)
    # Only this call keeps the copies that `modules_to_save` trained.
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "All adapters are already merged|Already following adapters"
        )
        plain = model.merge_and_unload()
    follow_layers(plain)
    support_save_pretrained(plain)
    return plain


def _merge_layer(layer: BaseTunerLayer, noise: torch.Generator) -> None:
    base = layer.get_base_layer()
    only = getattr(layer, "parameter_name", None)  # an adapter on one stack of experts
    stored = {name: p for name, p in float8_in(base).items() if only in (None, name)}
    precise = {name: Parameter(p.float().dequantize(), False) for name, p in stored.items()}  # type: ignore[attr-defined]
    base._parameters.update(precise)
    try:
        layer.merge()
        for name, weight in stored.items():
            weight.data = moved_to(weight, base._parameters[name], noise)
    finally:
        base._parameters.update(stored)
