"""Importing this lets transformers' `from_pretrained` quantise, and read what it saved."""

from float8_scalar.integrations.optional import require

require("transformers", "transformers")

from float8_scalar.integrations.transformers.quantizer import Float8Config  # noqa: E402

__all__ = ["Float8Config"]
