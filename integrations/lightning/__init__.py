"""Float8 for Lightning's Trainer and Fabric."""

from float8_scalar.integrations.optional import require

require("lightning", "lightning")

from float8_scalar.integrations.lightning.precision import Float8Precision  # noqa: E402

__all__ = ["Float8Precision"]
