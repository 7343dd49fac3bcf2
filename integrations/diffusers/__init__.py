"""Importing this lets diffusers' `from_pretrained` quantize, and read what it saved."""

from float8_scalar.integrations.optional import require

require("diffusers", "diffusers")

from float8_scalar.integrations.diffusers.quantizer import Float8Config  # noqa: E402

__all__ = ["Float8Config"]
