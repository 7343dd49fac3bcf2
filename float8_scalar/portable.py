"""An exported graph must run without this library, so it gets kernels made of torch's own ops."""

from collections.abc import Callable
from typing import Any

from float8_scalar.kernels import restriction


def run_portably(function: Callable[..., Any], *args: Any) -> Any:
    from float8_scalar.kernels.table import KERNELS

    names = (k.name for k in KERNELS if k.traceable and restriction.allows(k.name))
    with restriction.use_kernels(*dict.fromkeys(names)):
        return function(*args)
