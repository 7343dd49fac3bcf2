"""Each module here defines one `LAYOUT`, and is found by being here."""

import importlib
import pkgutil
from functools import cache

from float8_scalar.checkpoint.entries import Entries, layer_of
from float8_scalar.checkpoint.layout import BY_CONFIG, BY_HEADER, BY_NAMES, Layout
from float8_scalar.checkpoint.source import Source
from float8_scalar.formats import FORMATS

__all__ = ["BY_CONFIG", "BY_HEADER", "BY_NAMES", "Layout", "layouts", "read", "writable"]


@cache
def layouts() -> list[Layout]:
    names = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    found = (importlib.import_module(name).LAYOUT for name in names)
    return sorted(found, key=lambda layout: (layout.evidence, layout.name))


def writable() -> dict[str, Layout]:
    return {layout.name: layout for layout in layouts() if layout.write is not None}


def read(source: Source) -> tuple[Layout, Entries]:
    """Checks all that the headers and the config tell, and loads no weight that has a scale."""
    layout = next((layout for layout in layouts() if layout.matches(source)), None)
    if layout is None:
        known = f"known layouts are {', '.join(sorted(each.name for each in layouts()))}"
        if source.method is not None:
            method = source.quantization.get("quant_method")
            raise source.config_fault(f"unknown layout: quant_method is {method!r}; {known}")
        key = next(key for key, stored in source.tensors.items() if stored.dtype in FORMATS)
        beside = [k for k in source.tensors if k != key and layer_of(k) == layer_of(key)][:4]
        found = f"such as {key!r}, which is stored beside {beside or 'nothing'}"
        raise source.fault(
            key, f"unknown layout: float8 tensors with no known scales, {found}; {known}"
        )
    try:
        return layout, layout.read(source)
    except (
        AttributeError,
        IndexError,
        KeyError,
        TypeError,
        OverflowError,
        RecursionError,
    ) as error:
        cause = f"its description of the {layout.name} layout is malformed ({error!r})"
        raise source.fault(None, cause) from error
