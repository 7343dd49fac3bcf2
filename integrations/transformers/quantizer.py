"""`Float8Config`, and the quantizer that transformers finds by it."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor
from torch.nn import Parameter
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightTransform
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from float8_scalar.checkpoint.json_files import Json
from float8_scalar.checkpoint.saving import model_entries
from float8_scalar.integrations.options import Options
from float8_scalar.integrations.pretrained import (
    KEY_SUFFIXES,
    Quantizing,
    Restoring,
    check_holds_values,
    stored,
)
from float8_scalar.nn.walk.pretrained import METHOD, given_state
from float8_scalar.nn.walk.reverting import revert
from float8_scalar.tensor import Float8Tensor


@register_quantization_config(METHOD)
class Float8Config(Options, QuantizationConfigMixin):
    """A `quantization_config` with which `from_pretrained` rounds each weight as it is read.

    Args:
        block: As in `quantize_`.
        activations: As in `quantize_`.
        filter: As in `quantize_`.
        dtype: As in `quantize_`.
        scale: As in `quantize_`.
        rounding: As in `quantize_`. With "gptq", the model loads whole before it is rounded.
        calibrate: As in `quantize_`. It runs after loading, so `scale="mse"` needs GPTQ with it.
        modules_to_not_convert: Modules to leave in high precision: their names, the ends of those,
            or patterns such as "layers.0.*".

    Raises:
        TypeError: An option has the wrong type.
        ValueError: An option is unknown; or, on loading, the model lacks a listed module, or the
            checkpoint is float8 already.

    Example:
        >>> from transformers import LlamaConfig, LlamaModel
        >>> from float8_scalar.integrations.transformers import Float8Config
        >>> sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=1)
        >>> config = LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
        >>> LlamaModel(config).save_pretrained("tiny")
        >>> model = LlamaModel.from_pretrained("tiny", quantization_config=Float8Config())
        >>> model.layers[0].mlp.up_proj.weight.qdata.dtype
        torch.float8_e4m3fn
    """


def config_that_restores(restoring: Restoring) -> Json:
    """Its options describe the first float8 weight. The saved files describe each one."""
    first = next(entry for entry in restoring.entries.values() if entry.format)
    assert first.format is not None
    config = Float8Config(first.block and first.block[-2:], first.activations, dtype=first.format)
    return config.to_dict() | {"restoring": restoring}


class _ForEachWeight(ConversionOps):
    def __init__(self, make: Callable[[PreTrainedModel, str, Tensor], Tensor]) -> None:
        self.make = make

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # transformers copies a converter for each weight

    def convert(
        self,
        input_dict: Mapping[str, Tensor | list[Tensor]],
        *_: object,
        model: PreTrainedModel,
        full_layer_name: str = "",
        **__: object,
    ) -> dict[str, Tensor]:
        found = {n: t[0] if isinstance(t, list) else t for n, t in input_dict.items()}
        if len(found) == 1:
            found = {full_layer_name: next(iter(found.values()))}
        return {name: self.make(model, name, t) for name, t in found.items()}


@register_quantizer(METHOD)
class Float8Quantizer(HfQuantizer):
    quantization_config: Float8Config
    # These are set only while a model loads.
    _quantizing: Quantizing | None = None
    _restoring: Restoring | None = None
    _on_disk: tuple[str, ...] = ()

    def validate_environment(self, *_: object, device_map: object = None, **__: object) -> None:
        if isinstance(device_map, dict):
            self._on_disk = tuple(name for name, where in device_map.items() if where == "disk")

    def _goes_to_disk(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{each}.".lstrip(".")) for each in self._on_disk)

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: Sequence[str] | None = None, **_: object
    ) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError(
                "Float8Config cannot load shards; quantise, then parallelise the model"
            )
        if not self.pre_quantized:
            check_holds_values(checkpoint_files)
            ties = model.all_tied_weights_keys
            self._quantizing = Quantizing(self.quantization_config, model, ties)
            return
        self._restoring = self.quantization_config.__dict__.pop("restoring", None)
        if self._restoring is not None:
            return
        if not checkpoint_files:
            raise ValueError("a float8 model loads from its files; pass their folder")
        self._restoring = Restoring.of_files(checkpoint_files)
        known = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*known, *(f"{end}$" for end in KEY_SUFFIXES)}

    def param_needs_quantization(
        self, model: PreTrainedModel, param_name: str, **_: object
    ) -> bool:
        chosen = self._quantizing is not None and param_name in self._quantizing.places
        return chosen and not self._goes_to_disk(param_name)

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        restored = self._restoring and self._restoring.entry(model, param_name)
        waits = self.quantization_config.rounding == "gptq"
        is_float8 = (restored and restored.format) or (
            not waits and self.param_needs_quantization(model, param_name)
        )
        return 1 if is_float8 else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _ForEachWeight(self._rounded)

    def _rounded(self, model: PreTrainedModel, name: str, weight: Tensor) -> Tensor:
        if self._quantizing is None or not self.param_needs_quantization(model, name):
            return weight
        if weight.shape != (shape := model.get_parameter(name).shape):
            raise ValueError(
                f"{name} is {tuple(weight.shape)} in the checkpoint and {tuple(shape)} in the "
                "model; list its module in modules_to_not_convert to start it afresh"
            )
        return self._quantizing.rounded(name, weight)

    def update_weight_conversions(
        self, weight_conversions: list[WeightTransform], *_: object, **__: object
    ) -> list[WeightTransform]:
        """What we saved has the model's own names."""
        if self._restoring is None:
            return weight_conversions
        names = "|".join(map(re.escape, self._restoring.entries))
        return [WeightConverter(f"^({names})$", r"\1", [_ForEachWeight(self._restored)])]

    def _restored(self, model: PreTrainedModel, name: str, mark: Tensor) -> Tensor:
        entry = self._restoring and self._restoring.entry(model, name)
        assert entry
        t = entry.load_as(mark.device, mark.dtype)  # transformers has placed and cast the mark
        if not isinstance(t, Float8Tensor):
            return t
        return t.dequantize() if self._goes_to_disk(name) else Parameter(t, requires_grad=False)

    def _process_model_after_weight_loading(
        self, model: PreTrainedModel, **_: object
    ) -> PreTrainedModel:
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                # Jamba and others would take another path than after `quantize_`.
                vars(module.config).pop("_is_quantized", None)
        if self._quantizing is not None:
            self._quantizing.finish(model, keep_unloaded=True)
        if self._restoring is not None:
            self._restoring.finish(model)
            del model._weight_conversions
        self._quantizing = self._restoring = None
        return model

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel, *_: object, **__: object
    ) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapters are saved
            return None, {}
        model._weight_conversions = []  # they would cut the bytes apart from their scales
        unsaved = model._keys_to_ignore_on_save or ()
        entries = model_entries(model, given_state.get())
        return stored({name: entry for name, entry in entries.items() if name not in unsaved})

    def dequantize(
        self, model: PreTrainedModel, dtype: torch.dtype | None = None
    ) -> PreTrainedModel:
        return revert(model).to(dtype) if dtype else revert(model)

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
