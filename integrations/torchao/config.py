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
from float8_scalar.recipe import E4M3, E5M2, Product, Recipe


class ScalingType(Enum):
    """Whether an operand is cast: `DYNAMIC` scales it on each call, and `DISABLED` leaves it be.

    Example:
        >>> from float8_scalar.integrations import torchao
        >>> unrounded = torchao.CastConfig(torchao.ScalingType.DISABLED)
    """

    DYNAMIC = "dynamic"
    DISABLED = "disabled"


class ScalingGranularity(Enum):
    """What shares a scale: the tensor with `TENSORWISE`, or each line along K with `AXISWISE`.

    Example:
        >>> from float8_scalar.integrations import torchao
        >>> per_row = torchao.CastConfig(scaling_granularity=torchao.ScalingGranularity.AXISWISE)
    """

    TENSORWISE = "tensorwise"
    AXISWISE = "axiswise"


class Float8LinearRecipeName(Enum):
    """torchao's recipes. Each value is also a name that `convert` takes.

    Example:
        >>> from float8_scalar.integrations import torchao
        >>> torchao.Float8LinearRecipeName.ROWWISE.value
        'rowwise'
    """

    TENSORWISE = "tensorwise"
    ROWWISE = "rowwise"
    ROWWISE_WITH_GW_HP = "rowwise_with_gw_hp"


@dataclass(frozen=True)
class CastConfig:
    """How one operand is cast, in torchao's terms. `Cast` is the native form.

    Args:
        scaling_type: Whether it is cast at all.
        scaling_granularity: What shares a scale.
        target_dtype: The float8 format. By default e5m2 for gradients, and otherwise e4m3.

    Example:
        >>> from float8_scalar.integrations import torchao
        >>> e4m3 = torchao.CastConfig(target_dtype=torch.float8_e4m3fn)
        >>> config = torchao.Float8LinearConfig(cast_config_grad_output=e4m3)
    """

    scaling_type: ScalingType = ScalingType.DYNAMIC
    scaling_granularity: ScalingGranularity = ScalingGranularity.TENSORWISE
    target_dtype: torch.dtype | None = None


@dataclass(frozen=True)
class Float8GemmConfig:
    """How one product accumulates, in torchao's terms.

    Args:
        use_fast_accum: As `fast_accum` in `Recipe`. Only the forward product accepts True.

    Example:
        >>> from float8_scalar.integrations import torchao
        >>> exact = torchao.Float8LinearConfig(gemm_config_output=torchao.Float8GemmConfig(False))
    """

    use_fast_accum: bool = False


@dataclass(frozen=True)
class Float8LinearConfig:
    """torchao's settings for `convert_to_float8_training`. `Recipe` is the native form.

    Args:
        cast_config_input: The input's cast in forward.
        cast_config_input_for_grad_weight: Its cast in backward. None means the same.
        cast_config_weight: The weight's cast in forward.
        cast_config_weight_for_grad_input: Its cast in backward. None means the same.
        cast_config_grad_output: The gradient's cast for the input's gradient.
        cast_config_grad_output_for_grad_weight: Its cast for the weight's. None means the same.
        gemm_config_output: How the forward product accumulates.
        gemm_config_grad_input: The same for the input's gradient.
        gemm_config_grad_weight: The same for the weight's gradient.
        enable_fsdp_float8_all_gather: Also call `enable_float8_all_gather`.
        pad_inner_dim: No effect: any size works.
        emulate: No effect: a device with no float8 kernel falls back by itself.
        force_recompute_fp8_weight_in_bwd: No effect: backward always casts the weight anew.
        round_scales_to_power_of_2: As `scale="pow2"` in `Cast`.

    Example:
        >>> from float8_scalar.integrations import torchao
        >>> config = torchao.Float8LinearConfig(round_scales_to_power_of_2=True)
        >>> layer = torchao.convert_to_float8_training(nn.Linear(8, 8), config=config)
        >>> layer.recipe.output[0].scale
        'pow2'
    """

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
    pad_inner_dim: bool = False
    emulate: bool = False
    force_recompute_fp8_weight_in_bwd: bool = False
    round_scales_to_power_of_2: bool = False

    @staticmethod
    def from_recipe_name(recipe_name: Float8LinearRecipeName | str) -> "Float8LinearConfig":
        """The settings of "tensorwise", "rowwise" or "rowwise_with_gw_hp"."""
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
