"""Importing a package that only one integration needs."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`. If its package is missing, the error gives the install command."""
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f"this needs the package {package!r}, which is not installed; run: "
            f'pip install "float8-scalar[{extra}]"',
            name=package,
        ) from None
    return importlib.import_module(module)
