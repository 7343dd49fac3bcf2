"""Merging PEFT's adapters into float8 weights."""

from float8_scalar.integrations.optional import require

require("peft", "peft")

from float8_scalar.integrations.peft.merging import merge  # noqa: E402

__all__ = ["merge"]
