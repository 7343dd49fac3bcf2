"""Float8 for torchtitan 0.2.2. Name this module as a job's `custom_config_module`."""

from float8_scalar.integrations.optional import require

require("torchtitan", "torchtitan")

from float8_scalar.integrations.torchtitan.converter import JobConfig  # noqa: E402, F401
