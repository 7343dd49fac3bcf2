"""Settings under the names that torchao scripts use, and the `Recipe` that they mean.

Settings are read by name and enums by value, so torchao's own objects serve as well as these.
"""

import dataclasses
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

from float8_scalar.cast import Cast
from float8_scalar.kernels.cuda import gpus
from float8_scalar.nn.recipes import E4M3, E5M2, Product, Recipe


class ScalingType(Enum):
    DYNAMIC = "dynamic"
    DISABLED = "disabled"


class ScalingGranularity(Enum):
    TENSORWISE = "tensorwise"
    AXISWISE = "axiswise"


class Float8LinearRecipeName(Enum):
    TENSORWISE = "tensorwise"
    ROWWISE = "rowwise"
    ROWWISE_WITH_GW_HP = "rowwise_with_gw_hp"


@dataclass(frozen=True)
class CastConfig:
    scaling_type: ScalingType = ScalingType.DYNAMIC
    scaling_granularity: ScalingGranularity = ScalingGranularity.TENSORWISE
    target_dtype: torch.dtype | None = None  # e5m2 for gradients, else e4m3


@dataclass(frozen=True)
class Float8GemmConfig:
    use_fast_accum: bool = False


@dataclass(frozen=True)
class Float8LinearConfig:
    """A `..._for_...` cast that is None follows the operand's first cast."""

    cast_config_input: CastConfig = CastConfig()
    cast_config_input_for_grad_weight: CastConfig | None = None
    cast_config_weight: CastConfig = CastConfig()
    cast_config_weight_for_grad_input: CastConfig | None = None
    cast_config_grad_output: CastConfig = CastConfig()
    cast_config_grad_output_for_grad_weight: CastConfig | None = None
    gemm_config_output: Float8GemmConfig = Float8GemmConfig(use_fast_accum=True)
    gemm_config_grad_input: Float8GemmConfig = Float8GemmConfig()
    gemm_config_grad_weight: Float8GemmConfig = Float8GemmConfig()
    enable_fsdp_float8_all_gather: bool = False
    # These three ask for what happens anyway: padding, a fallback where there is no float8
    # kernel, and casting the weight anew in backward.
    pad_inner_dim: bool = False
    emulate: bool = False
    force_recompute_fp8_weight_in_bwd: bool = False
    round_scales_to_power_of_2: bool = False

    @staticmethod
    def from_recipe_name(recipe_name: Float8LinearRecipeName | str) -> "Float8LinearConfig":
        name = choice(recipe_name, Float8LinearRecipeName, "recipe_name")
        if name is Float8LinearRecipeName.TENSORWISE:
            return Float8LinearConfig()
        row = CastConfig(ScalingType.DYNAMIC, ScalingGranularity.AXISWISE, _formats()[0])
        rowwise = Float8LinearConfig(row, None, row, None, row, round_scales_to_power_of_2=True)
        if name is Float8LinearRecipeName.ROWWISE:
            return rowwise
        return dataclasses.replace(
            rowwise,
            cast_config_weight_for_grad_input=CastConfig(),
            cast_config_input_for_grad_weight=CastConfig(ScalingType.DISABLED),
            cast_config_grad_output_for_grad_weight=CastConfig(ScalingType.DISABLED),
        )


def choice(value: Any, kind: type[Enum], setting: str) -> Any:
    """The member of `kind` that `value` is, names, or stands for in torchao."""
    try:
        return kind(getattr(value, "value", value))
    except ValueError:
        accepted = ", ".join(member.value for member in kind)
        raise ValueError(f"{setting} is {value!r}; accepted are {accepted}") from None


def _formats() -> tuple[torch.dtype, ...]:
    """The default e4m3 and e5m2. As in torchao, a GPU with other variants gets its own."""
    gpu = gpus.gpu_at(torch.device("cuda", 0)) if torch.version.hip else None
    return gpus.native_format(E4M3, gpu), gpus.native_format(E5M2, gpu)


def recipe_of(config: Any) -> Recipe:
    """The recipe that rounds as `config` does."""
    _check_known(config, Float8LinearConfig, "config")
    for name in ("gemm_config_output", "gemm_config_grad_input", "gemm_config_grad_weight"):
        _check_known(getattr(config, name), Float8GemmConfig, name)
        if name != "gemm_config_output" and getattr(config, name).use_fast_accum:
            raise ValueError(
                f"{name}.use_fast_accum=True has no counterpart: backward products always "
                "accumulate in full precision; leave it False"
            )
    e4m3, e5m2 = _formats()
    x, x_again = _casts(config, "input", "grad_weight", e4m3)
    weight, weight_again = _casts(config, "weight", "grad_input", e4m3)
    grad, grad_again = _casts(config, "grad_output", "grad_weight", e5m2)
    return Recipe(
        _product(x, weight),
        _product(grad, weight_again),
        _product(grad_again, x_again),
        fast_accum=config.gemm_config_output.use_fast_accum,
    )


def _product(first: Cast | None, second: Cast | None) -> Product:
    return None if first is None and second is None else (first, second)


def _casts(config: Any, operand: str, product: str, dtype: torch.dtype) -> list[Cast | None]:
    first = f"cast_config_{operand}"
    second = f"{first}_for_{product}"
    names = first, first if getattr(config, second) is None else second
    return [_cast(getattr(config, n), n, dtype, config.round_scales_to_power_of_2) for n in names]


def _cast(given: Any, name: str, dtype: torch.dtype, pow2: bool) -> Cast | None:
    _check_known(given, CastConfig, name)
    if choice(given.scaling_type, ScalingType, f"{name}.scaling_type") is ScalingType.DISABLED:
        return None
    extent = choice(given.scaling_granularity, ScalingGranularity, f"{name}.scaling_granularity")
    block = (1, None) if extent is ScalingGranularity.AXISWISE else None
    try:
        return Cast(given.target_dtype or dtype, block, "pow2" if pow2 else "amax")
    except TypeError as error:
        raise ValueError(f"{name}.target_dtype has no counterpart: {error}") from None


def _check_known(given: Any, ours: Any, name: str) -> None:
    """A newer torchao may have more settings. One that was changed must not be ignored."""
    known = {field.name for field in dataclasses.fields(ours)}
    if isinstance(given, type) or not all(hasattr(given, setting) for setting in known):
        raise TypeError(f"{name} is {given!r}; accepted is a {ours.__name__}, torchao's or ours")
    for field in dataclasses.fields(given) if dataclasses.is_dataclass(given) else ():
        if field.name not in known and getattr(given, field.name) != field.default:
            raise ValueError(f"{name}.{field.name} has no counterpart; leave it at its default")
