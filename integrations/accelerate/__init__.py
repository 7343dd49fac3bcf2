"""Float8 for accelerate."""

from float8_scalar.integrations.optional import require

require("accelerate", "accelerate")

from float8_scalar.integrations.accelerate.preparing import enable_float8  # noqa: E402

__all__ = ["enable_float8"]
