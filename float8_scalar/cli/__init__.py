"""The `float8-scalar` command."""

from float8_scalar.cli.program import main

__all__ = ["main"]
