"""What `Float8Config` holds, for transformers and for diffusers."""

import enum
from collections.abc import Callable, Sequence
from typing import Literal, Self

import torch
from torch.nn import Module

from float8_scalar.blocks import Block, check_block
from float8_scalar.checkpoint.entries import dtype_name
from float8_scalar.checkpoint.json_files import Json
from float8_scalar.nn.walk.layers import Filter
from float8_scalar.nn.walk.pretrained import METHOD
from float8_scalar.nn.walk.quantizing import check_activations
from float8_scalar.ptq.weights import check_options

VERSION = 1


class Method(enum.StrEnum):
    FLOAT8 = METHOD


class Options:
    def __init__(
        self,
        block: Block = (1, None),
        activations: bool | Literal["dynamic", "static"] = False,
        filter: Filter | None = None,
        *,
        dtype: torch.dtype = torch.float8_e4m3fn,
        scale: str = "amax",
        rounding: Literal["nearest", "gptq"] = "nearest",
        calibrate: Callable[[Module], object] | None = None,
        modules_to_not_convert: Sequence[str] | str | None = None,
    ) -> None:
        check_options(block, dtype, scale, rounding)
        check_activations(activations, scale, rounding, calibrate)
        if calibrate is not None and scale == "mse" and rounding != "gptq":
            raise ValueError(
                'calibrating scale="mse" needs the model in high precision; load it so, then call '
                "f8.quantize_"
            )
        skipped = modules_to_not_convert or []
        skipped = [skipped] if isinstance(skipped, str) else list(skipped)
        if not all(isinstance(name, str) for name in skipped):
            raise TypeError(f"modules_to_not_convert is {skipped!r}; accepted is a list of names")
        self.quant_method: str = Method.FLOAT8
        self.block, self.dtype, self.scale = check_block(block), dtype, scale
        self.activations, self.rounding, self.calibrate = activations, rounding, calibrate
        self.filter, self.modules_to_not_convert = filter, skipped

    def to_dict(self) -> Json:
        """For config.json. The weights' files show what the functions and `rounding` chose."""
        return {
            "quant_method": METHOD,
            "version": VERSION,
            "block": self.block and list(self.block),
            "activations": self.activations,
            "dtype": dtype_name(self.dtype),
            "scale": self.scale,
            "modules_to_not_convert": list(self.modules_to_not_convert),
        }

    to_diff_dict = to_dict

    @classmethod
    def from_dict(
        cls, config_dict: Json, return_unused_kwargs: bool = False, **kwargs: object
    ) -> Self | tuple[Self, dict[str, object]]:
        """The inverse of `to_dict`. Raises ValueError for what a later release wrote."""
        saved = {key: value for key, value in config_dict.items() if key != "quant_method"}
        if (version := saved.pop("version", VERSION)) != VERSION:
            raise ValueError(
                f"this quantization_config has version {version!r}, and this release reads "
                f"version {VERSION}; upgrade float8-scalar"
            )
        restoring = saved.pop("restoring", None)  # of our own `from_pretrained`, for the quantizer
        if isinstance(name := saved.get("dtype"), str):
            saved["dtype"] = getattr(torch, name.removeprefix("torch."), name)
        is_static = saved.get("activations") == "static"  # its scales are stored with the weights
        if is_static:
            saved["activations"] = True
        config = cls(**saved)
        config.activations = "static" if is_static else config.activations
        if restoring is not None:
            vars(config)["restoring"] = restoring
        return (config, kwargs) if return_unused_kwargs else config

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)
