"""Hugging Face's `save_pretrained` for a model whose weights are float8."""

import warnings
import weakref
from collections.abc import Hashable, MutableMapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from float8_scalar.nn.quantized import QuantizedLinear
from float8_scalar.nn.walk.ties import identity
from float8_scalar.tensor import Float8Tensor

METHOD = "float8_scalar"  # the `quant_method` of `Float8Config`


def _has_quantizer(model: Module) -> bool:
    """Whether `from_pretrained` made the model float8, and so can save it as such."""
    return vars(model).get("quantization_method") == METHOD


def forget_quantizer(model: Module) -> None:
    """A model with no float8 weight left is a plain one to transformers and diffusers again."""
    for module in filter(_has_quantizer, model.modules()):
        if not any(isinstance(p, Float8Tensor) for p in module.parameters()):
            vars(module)["hf_quantizer"].remove_quantization_config(module)


def support_save_pretrained(model: Module) -> None:
    """Stand in for the method of each module that holds float8 weights, and of no other."""
    for module in (each for each in model.modules() if hasattr(type(each), "save_pretrained")):
        if _has_quantizer(module):
            continue
        if any(isinstance(p, Float8Tensor) for p in module.parameters()):
            vars(module).setdefault("save_pretrained", SavePretrained(module))
        elif isinstance(vars(module).get("save_pretrained"), SavePretrained):
            del vars(module)["save_pretrained"]


class SavePretrained:
    """Stands for one model's method, which can store only plain tensors.

    Pickled models refer to this class by name.
    """

    def __init__(self, model: Module) -> None:
        self._model = weakref.ref(model)  # a cycle would keep a deleted model in memory

    def __reduce__(self) -> Any:
        return SavePretrained, (self._model(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        if model is None:
            raise ReferenceError("the model was deleted; keep it in a variable while it is saved")
        stock = type(model).save_pretrained
        if hasattr(model, "peft_config"):  # only the adapters are saved
            return stock(model, *args, **kwargs)
        if kwargs.get("state_dict") is not None:
            kwargs["state_dict"] = dict(kwargs["state_dict"])
            _dequantize(model, kwargs["state_dict"], "")
        with model.register_state_dict_post_hook(_dequantize):
            return stock(model, *args, **kwargs)


def _dequantize(model: Module, state: MutableMapping[str, Any], prefix: str, *_: Any) -> None:
    dequantized: dict[Hashable, Tensor] = {}  # so that tied weights stay tied
    for name, t in list(state.items()):
        if isinstance(t, Float8Tensor):
            if identity(t) not in dequantized:
                dequantized[identity(t)] = t.detach().cpu().dequantize()
            state[name] = dequantized[identity(t)]
    for name, layer in model.named_modules(prefix=prefix[:-1], remove_duplicate=False):
        if isinstance(layer, QuantizedLinear):
            state.pop(f"{name}.input_scale", None)
    if dequantized:
        warnings.warn(
            "save_pretrained writes float8 weights dequantized, at full size, and nothing about "
            "quantised inputs; f8.save(model, path) keeps both",
            stacklevel=2,
        )
