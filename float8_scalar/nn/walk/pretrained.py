"""Hugging Face's `save_pretrained` and `get_memory_footprint` for a model with float8 weights."""

import inspect
import warnings
import weakref
from collections.abc import Hashable, Mapping, MutableMapping
from contextvars import ContextVar, copy_context

from torch import Tensor
from torch.nn import Module

from float8_scalar.nn.walk.layers import listed
from float8_scalar.nn.walk.ties import identity
from float8_scalar.tensor import Float8Tensor

METHOD = "float8_scalar"  # the `quant_method` of `Float8Config`
QUANTIZATION_KEYS = ("quantization_config", "compression_config")


def _has_quantizer(model: Module) -> bool:
    """Whether `from_pretrained` made the model float8, and so can save it as such."""
    return vars(model).get("quantization_method") == METHOD


def forget_quantizer(model: Module) -> None:
    """A model with no float8 weight left is a plain one to transformers and diffusers again."""
    for module in filter(_has_quantizer, model.modules()):
        if not any(isinstance(p, Float8Tensor) for p in module.parameters()):
            vars(module)["hf_quantizer"].remove_quantization_config(module)


def drop_quantization_config(config: object) -> None:
    """From a config of transformers, and from those of its parts."""
    for key in QUANTIZATION_KEYS:
        vars(config).pop(key, None)
    for part in (getattr(config, name, None) for name in getattr(config, "sub_configs", ())):
        if part is not None:
            drop_quantization_config(part)


def forget_other_quantization(model: Module) -> None:
    """A model that was built from a checkpoint's config still has that checkpoint's
    `quantization_config`, which would be saved beside tensors that it does not describe."""
    if _has_quantizer(model):
        return
    if hasattr(config := vars(model).get("config"), "sub_configs"):
        drop_quantization_config(config)
    elif "quantization_config" in (frozen := vars(model).get("_internal_dict", ())):  # diffusers
        kept = {key: value for key, value in frozen.items() if key not in QUANTIZATION_KEYS}
        vars(model)["_internal_dict"] = type(frozen)(kept)
    for child in model.children():
        forget_other_quantization(child)


class MemoryFootprint:
    """Stands for one model's method, which counts a float8 weight at the size of its value's dtype.

    Pickled models refer to this class by name.
    """

    def __init__(self, model: Module) -> None:
        # It shares the model's contents. To hold the model would keep a deleted one in memory.
        self._contents = Module()
        for name in ("_modules", "_parameters", "_buffers"):
            vars(self._contents)[name] = vars(model)[name]

    def __call__(self, return_buffers: bool = True) -> int:
        model = self._contents
        tensors = [*model.parameters(), *(model.buffers() if return_buffers else ())]
        parts = ((t.qdata, t.scale) if isinstance(t, Float8Tensor) else (t,) for t in tensors)
        return sum(each.numel() * each.element_size() for part in parts for each in part)


# The `state_dict` of the running `save_pretrained`, which transformers keeps from its quantizer.
given_state: ContextVar[Mapping[str, Tensor] | None] = ContextVar("given_state", default=None)


class SavePretrained:
    """Stands for one model's method, which can store only plain tensors, or ignores `state_dict`.

    To hold the model would keep a deleted one in memory. But in `load().save_pretrained()` nothing
    else holds it, so this holds its attributes, and leaves them when the model ends.
    Pickled models refer to this class by name.
    """

    def __init__(self, model: Module) -> None:
        self._kind, self._attributes = type(model), (attributes := vars(model))
        self._reference = weakref.ref(model, lambda _: attributes.pop("save_pretrained", None))

    def _model(self) -> Module:
        if (model := self._reference()) is None:
            model = object.__new__(self._kind)
            vars(model).update(self._attributes)
        return model

    def __reduce__(self) -> tuple[type, tuple[Module]]:
        return SavePretrained, (self._model(),)

    def __call__(self, *args: object, **kwargs: object) -> object:
        model = self._model()
        stock = type(model).save_pretrained  # type: ignore[attr-defined]
        call = inspect.signature(stock).bind(model, *args, **kwargs)
        if _has_quantizer(model):
            context = copy_context()
            context.run(given_state.set, call.arguments.get("state_dict"))
            return context.run(stock, *call.args, **call.kwargs)
        if hasattr(model, "peft_config"):  # only the adapters are saved
            return stock(*call.args, **call.kwargs)
        _check_is_weight_only(model)
        forget_other_quantization(model)
        stacks = (p for p in model.parameters() if isinstance(p, Float8Tensor) and p.ndim == 3)
        if (
            any(p.requires_grad for p in stacks)
            and "save_original_format" in call.signature.parameters
        ):
            # Trainer resumes by the model's own names, and would skip experts stored apart.
            call.arguments.setdefault("save_original_format", False)
        if call.arguments.get("state_dict") is not None:
            call.arguments["state_dict"] = dict(call.arguments["state_dict"])
            _dequantize(model, call.arguments["state_dict"])
        with model.register_state_dict_post_hook(_dequantize):
            return stock(*call.args, **call.kwargs)


def support_save_pretrained(model: Module) -> None:
    """Stand in for the methods of each module that holds float8 weights, and of no other."""
    stand_ins = {"save_pretrained": SavePretrained, "get_memory_footprint": MemoryFootprint}
    for module in (each for each in model.modules() if hasattr(type(each), "save_pretrained")):
        is_float8 = any(isinstance(p, Float8Tensor) for p in module.parameters())
        for name, kind in stand_ins.items():
            if is_float8 and hasattr(type(module), name):
                vars(module).setdefault(name, kind(module))
            elif isinstance(vars(module).get(name), kind):
                del vars(module)[name]


def _check_is_weight_only(model: Module) -> None:
    layers = ((name, m) for name, m in model.named_modules() if hasattr(m, "original_class"))
    if names := [name for name, layer in layers if vars(layer).get("activations") is True]:
        raise ValueError(
            f"{listed(names)}: their inputs are quantized, which save_pretrained would not record; "
            "use f8.save(model, path), or call f8.revert(model) to save the weights' values alone"
        )


def _dequantize(model: Module, state: MutableMapping[str, Tensor], *_: object) -> None:
    dequantized: dict[Hashable, Tensor] = {}  # so that tied weights stay tied
    for name, t in list(state.items()):
        if isinstance(t, Float8Tensor):
            if identity(t) not in dequantized:
                dequantized[identity(t)] = t.detach().cpu().dequantize()
            state[name] = dequantized[identity(t)]
    if dequantized:
        warnings.warn(
            "save_pretrained writes float8 weights dequantized, at full size; f8.save(model, path) "
            "keeps them in float8",
            stacklevel=2,
        )
