"""Float8 for `from_pretrained` and `Trainer`, and a float8 key-value cache for `generate`.

Importing this also lets `from_pretrained` read the float8 models that it saved.
"""

from float8_scalar.integrations.optional import require

require("transformers", "transformers")

from float8_scalar.integrations.transformers.cache import Float8Cache  # noqa: E402
from float8_scalar.integrations.transformers.callback import Float8Callback  # noqa: E402
from float8_scalar.integrations.transformers.loading import from_pretrained  # noqa: E402
from float8_scalar.integrations.transformers.quantizer import Float8Config  # noqa: E402

__all__ = ["Float8Cache", "Float8Callback", "Float8Config", "from_pretrained"]
