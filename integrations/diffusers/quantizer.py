"""`Float8Config`, and the quantizer that diffusers finds by it."""

from collections.abc import Sequence

import torch
from diffusers import ModelMixin
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers import DiffusersQuantizer, auto
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor
from torch.nn import Module, Parameter

from float8_scalar.checkpoint.entries import layer_of
from float8_scalar.checkpoint.layer_inputs import input_settings, with_input_settings
from float8_scalar.checkpoint.saving import state_entries
from float8_scalar.integrations.options import Options
from float8_scalar.integrations.pretrained import (
    KEY_SUFFIXES,
    Quantizing,
    Restoring,
    check_holds_values,
    stored,
)
from float8_scalar.nn.walk.pretrained import METHOD
from float8_scalar.nn.walk.reverting import revert
from float8_scalar.tensor import Float8Tensor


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
            or patterns such as "blocks.0.*".

    Raises:
        TypeError: An option has the wrong type.
        ValueError: An option is unknown; or, on loading, the model lacks a listed module, or the
            checkpoint is float8 already.

    Example:
        >>> from diffusers import DiTTransformer2DModel as DiT
        >>> from float8_scalar.integrations.diffusers import Float8Config
        >>> DiT(num_attention_heads=1, attention_head_dim=32, num_layers=1).save_pretrained("tiny")
        >>> model = DiT.from_pretrained("tiny", quantization_config=Float8Config())
        >>> model.transformer_blocks[0].attn1.to_q.weight.qdata.dtype
        torch.float8_e4m3fn
    """


def _note_inputs(model: Module, state: object, prefix: str, metadata: dict[str, object]) -> None:
    """diffusers shows a quantizer the state dict only. Pickled models refer to this by name."""
    metadata[METHOD] = input_settings(model)


class Float8Quantizer(DiffusersQuantizer):
    quantization_config: Float8Config
    use_keep_in_fp32_modules = True
    # These are set only while a model loads.
    _quantizing: Quantizing | None = None
    _restoring: Restoring | None = None

    def maybe_update_loaded_keys(
        self, loaded_keys: list[str], checkpoint_files: Sequence[str]
    ) -> list[str]:
        if self.pre_quantized:
            self._restoring = Restoring.of_files(checkpoint_files)
        else:
            check_holds_values(checkpoint_files)
        return [key for key in loaded_keys if not key.endswith(KEY_SUFFIXES)]

    def _process_model_before_weight_loading(self, model: ModelMixin, **_: object) -> None:
        if not self.pre_quantized:
            self._quantizing = Quantizing(self.quantization_config, model, {})

    def maybe_update_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        entries = self._restoring.entries if self._restoring else {}
        kept = {name: t for name, t in state_dict.items() if not name.endswith(KEY_SUFFIXES)}
        return kept | {name: entries[name].load() for name in kept if name in entries}

    def check_if_quantized_param(
        self, model: ModelMixin, t: Tensor, name: str, *_: object, **__: object
    ) -> bool:
        chosen = self._quantizing is not None and name in self._quantizing.places
        return chosen or isinstance(t, Float8Tensor)

    def check_quantized_param_shape(self, name: str, own: Tensor, t: Tensor) -> bool:
        raise ValueError(f"{name} is {tuple(t.shape)} in the files, not {tuple(own.shape)}")

    def create_quantized_param(
        self,
        model: ModelMixin,
        t: Tensor,
        name: str,
        device: torch.device | str | int,
        *_: object,
        **__: object,
    ) -> None:
        t = t.to(device)
        weight = self._quantizing.rounded(name, t) if self._quantizing else Parameter(t, False)
        setattr(model.get_submodule(layer_of(name)), name.rpartition(".")[2], weight)

    def _process_model_after_weight_loading(self, model: ModelMixin, **_: object) -> ModelMixin:
        if self._quantizing is not None:
            self._quantizing.finish(model, keep_unloaded=False)
        if self._restoring is not None:
            self._restoring.finish(model)
        self._quantizing = self._restoring = None
        model.register_state_dict_post_hook(_note_inputs)
        return model

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Tensor], safe_serialization: bool = False
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        if not safe_serialization:
            raise ValueError("a float8 model is saved with safetensors; drop safe_serialization")
        inputs = vars(state_dict)["_metadata"][""][METHOD]
        return stored(with_input_settings(state_entries(state_dict), inputs))

    def dequantize(self, model: ModelMixin) -> ModelMixin:
        return revert(model)

    def remove_quantization_config(self, model: ModelMixin) -> None:
        del model.hf_quantizer, model.quantization_method
        model.is_quantized = False
        kept = {key: value for key, value in model.config.items() if key != "quantization_config"}
        model._internal_dict = FrozenDict(kept)

    @property
    def supports_parallel_loading(self) -> bool:
        return False  # it would hold several shards

    @property
    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


auto.AUTO_QUANTIZER_MAPPING[METHOD] = Float8Quantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = Float8Config
