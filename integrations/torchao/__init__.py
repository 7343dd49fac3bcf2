"""A stand-in for `torchao.float8`, and conversions to and from torchao's tensors.

Only `to_torchao` needs torchao to be installed.
"""

from float8_scalar.integrations.torchao.config import (
    CastConfig,
    Float8GemmConfig,
    Float8LinearConfig,
    Float8LinearRecipeName,
    ScalingGranularity,
    ScalingType,
)
from float8_scalar.integrations.torchao.tensors import from_torchao, to_torchao
from float8_scalar.integrations.torchao.training import (
    _auto_filter_for_recipe,
    convert_to_float8_training,
    precompute_float8_dynamic_scale_for_fsdp,
)
from float8_scalar.nn.linear import Float8Layer as Float8Linear

__all__ = [
    "CastConfig",
    "Float8GemmConfig",
    "Float8Linear",
    "Float8LinearConfig",
    "Float8LinearRecipeName",
    "ScalingGranularity",
    "ScalingType",
    "_auto_filter_for_recipe",
    "convert_to_float8_training",
    "from_torchao",
    "precompute_float8_dynamic_scale_for_fsdp",
    "to_torchao",
]
