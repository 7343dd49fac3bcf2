"""The converter, its section of a job's configuration, and models that use our optimizer."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch
from torch.nn import Module
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.components.quantization import QuantizationConverter
from torchtitan.distributed import ParallelDims
from torchtitan.protocols.model_converter import register_model_converter
from torchtitan.protocols.train_spec import get_train_spec, register_train_spec

from float8_scalar.compat import OpArgument
from float8_scalar.integrations.training import Conversion, send_float8
from float8_scalar.nn.walk.choosing import names_part
from float8_scalar.optim import AdamW

_MODELS = ("llama3", "llama4", "qwen3", "deepseek_v3")
_SUFFIX = "_float8_adamw"


@dataclass
class Section:
    recipe: str = "tensorwise"
    """The name of a recipe."""
    skip: list[str] = field(default_factory=lambda: ["output"])
    """Modules to leave in high precision: their names, the ends of those, or patterns."""
    weights: Literal["float8"] | None = None
    """Store the weights in float8. The model's name must then end in _float8_adamw."""
    fuse: Literal["no", "yes", "compact"] = "no"
    """Whether to call f8.fuse, and with compact=True."""
    all_gather: bool = False
    """Have FSDP2 send weights in float8."""
    reduce_scatter: bool = False
    """Have FSDP2 send gradients in float8."""


@dataclass
class JobConfig:
    """It adds the section `float8_scalar` to a job's configuration.

    Args:
        float8_scalar: `recipe`, `skip`, `weights`, `fuse`, `all_gather` and `reduce_scatter`.
    """

    float8_scalar: Section = field(default_factory=Section)


class Float8Converter(QuantizationConverter):
    """The converter that a job's `model.converters` names as "float8_scalar".

    Args:
        job_config: The job's, with the section that `JobConfig` adds.
        parallel_dims: How the job is sharded.

    Raises:
        ValueError: Another quantizing converter is named too, or the options do not fit the job.
    """

    def __init__(self, job_config: OpArgument, parallel_dims: ParallelDims) -> None:
        super().__init__(job_config, parallel_dims)
        own = self._own = getattr(job_config, "float8_scalar", Section())
        if any(name.startswith("quantize.") for name in job_config.model.converters):
            raise ValueError('"float8_scalar" takes the place of "quantize.*"; name only one')
        if own.weights and not job_config.model.name.endswith(_SUFFIX):
            raise ValueError(
                f'weights="float8" needs our optimizer; set model.name to "{job_config.model.name}'
                f'{_SUFFIX}"'
            )
        if own.weights and torch.__version__ < "2.13":
            raise ValueError(
                'weights="float8" needs torch 2.13 here, since earlier ones initialize a weight in '
                "steps that float8 cannot hold; upgrade torch, or drop the option"
            )
        if own.all_gather and parallel_dims.tp_enabled:
            raise ValueError(
                "all_gather must follow tensor parallelism, which comes later; drop it"
            )
        self._is_sharded, self.enabled = parallel_dims.fsdp_enabled, True

    def convert(self, model: Module) -> None:
        """Called on the meta device, before the model is sharded."""
        own = self._own

        def is_chosen(_: Module, name: str) -> bool:
            return not any(names_part(pattern, name) for pattern in own.skip)

        fuse = own.fuse if own.fuse == "compact" else own.fuse == "yes"
        Conversion(own.recipe, is_chosen, own.weights, fuse).apply(model)
        if self._is_sharded:
            send_float8(model, own.all_gather, own.reduce_scatter)

    def post_optimizer_hook(self, model: Module | list[Module]) -> None:
        """No scale needs computing between steps."""


def _with_our_adamw(
    build: Callable[..., OptimizersContainer], *args: object, **kwargs: object
) -> OptimizersContainer:
    container = build(*args, **kwargs)
    if (
        type(container) is not OptimizersContainer
        or type(container.optimizers[0]).__name__ != "AdamW"
    ):
        raise ValueError(
            f"a model whose name ends in {_SUFFIX} needs the optimizer AdamW, with no "
            "early_step_in_backward and no fault tolerance"
        )
    settings = ("lr", "betas", "eps", "weight_decay")
    container.optimizers = [
        AdamW(each.param_groups[0]["params"], **{key: each.defaults[key] for key in settings})
        for each in container.optimizers
    ]
    return container


register_model_converter(Float8Converter, "float8_scalar")
for _name in _MODELS:
    _spec = get_train_spec(_name)
    _build = partial(_with_our_adamw, _spec.build_optimizers_fn)
    register_train_spec(_name + _SUFFIX, dataclasses.replace(_spec, build_optimizers_fn=_build))
