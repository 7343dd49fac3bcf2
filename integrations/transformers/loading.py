"""`from_pretrained`: any float8 folder, through transformers' own loader."""

import copy
import os
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from float8_scalar.checkpoint import layouts
from float8_scalar.checkpoint.file_names import CONFIG
from float8_scalar.checkpoint.fitting import fitted
from float8_scalar.checkpoint.hub import locate
from float8_scalar.checkpoint.source import Source
from float8_scalar.integrations.pretrained import Restoring
from float8_scalar.integrations.transformers.quantizer import config_that_restores
from float8_scalar.nn.walk.pretrained import drop_quantization_config

_OF_THE_HUB = ("revision", "token", "cache_dir", "force_download", "local_files_only")


def from_pretrained(
    name: str | os.PathLike[str], *, activations: bool = True, strict: bool = True, **kwargs: object
) -> PreTrainedModel:
    """Load a float8 checkpoint of any known layout onto this library's kernels.

    Each weight keeps the bytes and scales of the files, and is never dequantized on the way. The
    model's class is the one that its `config.json` names.

    Args:
        name: A model folder, or a model's name on the Hugging Face hub.
        activations: False ignores that the checkpoint quantizes its layers' inputs.
        strict: False passes over tensors that the model lacks, and initializes those that the
            checkpoint lacks.
        **kwargs: Those of transformers' `from_pretrained`, such as `dtype`, `device_map`,
            `revision`, `trust_remote_code`, and settings of the config.

    Returns:
        The model, in evaluation mode. Its `save_pretrained` keeps it in float8.

    Raises:
        OSError: There is no such checkpoint.
        ValueError: The checkpoint is damaged, holds no float8 weight, or does not fit its config.

    Example:
        >>> from transformers import LlamaConfig, LlamaModel
        >>> from float8_scalar.integrations.transformers import from_pretrained
        >>> sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=1)
        >>> model = LlamaModel(LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes))
        >>> f8.quantize_(model, filter=lambda _, name: "proj" in name) is model
        True
        >>> f8.save(model, "tiny", "compressed-tensors")
        >>> from_pretrained("tiny").layers[0].mlp.up_proj.weight.qdata.dtype
        torch.float8_e4m3fn
    """
    if "quantization_config" in kwargs:
        raise ValueError("the checkpoint says how it is quantized; drop quantization_config")
    options = {key: kwargs.pop(key) for key in _OF_THE_HUB if key in kwargs}
    source = Source(locate(os.fspath(name), **options) / str(kwargs.pop("subfolder", "")))
    entries = layouts.read(source)[1]
    if not any(entry.format for entry in entries.values()):
        raise source.fault(
            None,
            "it holds no float8 weight; to quantize it, pass quantization_config=Float8Config() "
            "to transformers' own from_pretrained",
        )
    if not (source.folder / CONFIG).is_file():
        raise FileNotFoundError(
            f"{source.folder}: it has no {CONFIG}; build the model, and pass it to f8.load"
        )
    trust = kwargs.pop("trust_remote_code", None)
    dtype = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None) or "auto"
    config = kwargs.pop("config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        config, kwargs = AutoConfig.from_pretrained(
            config or source.folder, return_unused_kwargs=True, trust_remote_code=trust, **kwargs
        )
        kwargs.pop("name_or_path", None)
    config = copy.deepcopy(config)
    drop_quantization_config(config)
    skeleton = _skeleton(copy.deepcopy(config), trust)
    fit = fitted(skeleton, source, entries, activations, strict, is_rebuilt=True)
    restoring = Restoring(fit.tensors, fit.cache_scales)
    config.quantization_config = config_that_restores(restoring)
    kwargs.setdefault("generation_config", _generation_config(source.folder, skeleton))
    with torch.inference_mode(False):
        result = type(skeleton).from_pretrained(
            None,
            config=config,
            state_dict=restoring.marks(),
            dtype=source.dtype if dtype == "auto" else dtype,
            **kwargs,
        )
    model = result[0] if isinstance(result, tuple) else result  # after `output_loading_info`
    model.config.name_or_path = model.name_or_path = os.fspath(name)
    if (source.folder / "adapter_config.json").is_file():
        model.load_adapter(str(source.folder))
    return result


def _skeleton(config: transformers.PreTrainedConfig, trust_remote_code: object) -> PreTrainedModel:
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"):
        if kind is not None and isinstance(config, kind.config_class):
            return kind(config)
        return AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)


def _generation_config(folder: Path, model: PreTrainedModel) -> GenerationConfig | None:
    if (folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(folder)
    return getattr(model, "generation_config", None)
