"""The work behind `from_pretrained` and `save_pretrained`, for transformers and for diffusers."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from float8_scalar.checkpoint import layouts
from float8_scalar.checkpoint.entries import Entries, Entry, layer_of
from float8_scalar.checkpoint.layouts import native
from float8_scalar.checkpoint.source import Source
from float8_scalar.integrations.options import Options
from float8_scalar.nn.walk.choosing import (
    Notes,
    chosen_weights,
    is_transposed,
    names_part,
    warn_of,
)
from float8_scalar.nn.walk.installing import make_quantized
from float8_scalar.nn.walk.quantizing import quantize_
from float8_scalar.ptq.weights import quantize_weight
from float8_scalar.tensor import Float8Tensor

KEY_SUFFIXES = (":qdata", ":scale", ":input_scale")  # how the native layout ends a weight's keys


class Quantizing:
    """Rounds the weights of an empty `model` as they arrive. `ties` are not made yet."""

    def __init__(self, options: Options, model: Module, ties: Mapping[str, str]) -> None:
        self.options, notes = options, Notes()
        skipped = options.modules_to_not_convert
        for pattern in skipped:
            if not any(names_part(pattern, name) for name in model.state_dict()):
                raise ValueError(
                    f"modules_to_not_convert has {pattern!r}, which names no part of the "
                    f"{type(model).__name__}; its named_modules() lists them"
                )
        places = (
            place for group in chosen_weights(model, options.filter, notes)[0] for place in group
        )
        named = {f"{place[0]}.{place[2]}".lstrip("."): place for place in places}
        left = {layer_of(n) for n in named if any(names_part(each, n) for each in skipped)}
        self.places = {name: place for name, place in named.items() if place[0] not in left}
        for source in set(ties.values()):
            group = {source, *(name for name in ties if ties[name] == source)}
            if outside := group - self.places.keys():
                why = f"its weight is tied to {layer_of(min(outside))}, which is not chosen"
                for name in sorted(group - outside):
                    told = notes.setdefault(f"left in high precision ({why})", [])
                    told.append(self.places.pop(name)[0])
        warn_of(notes)

    def rounded(self, name: str, weight: Tensor) -> Parameter:
        options, transposed = self.options, is_transposed(self.places[name])
        t = quantize_weight(weight, options.block, options.dtype, options.scale, transposed)
        return Parameter(t, requires_grad=False)

    def finish(self, model: Module, keep_unloaded: bool) -> None:
        """With `keep_unloaded`, a weight that never came, such as a new head, stays trainable."""
        weights = ((layer, getattr(layer, key)) for _, layer, key in self.places.values())
        layers = {
            m for m, w in weights if isinstance(w, Float8Tensor) or w.is_meta or not keep_unloaded
        }
        options = self.options
        quantize_(
            model,
            options.block,
            options.activations,
            lambda module, _: module in layers,
            dtype=options.dtype,
            scale=options.scale,
            calibrate=options.calibrate,
        )


class Restoring:
    """Reads the float8 weights that `stored` wrote."""

    def __init__(self, files: Sequence[str]) -> None:
        source = Source(files[0], files)
        self.entries = {n: e for n, e in layouts.read(source)[1].items() if e.format}
        if not native.matches(source):
            raise source.fault(None, "the config says float8_scalar, but these are other weights")

    def entry(self, model: Module, name: str) -> Entry | None:
        """A model may have been saved with another head, or with none."""
        prefix = getattr(model, "base_model_prefix", "") + "."
        names = (name, prefix + name, name.removeprefix(prefix))
        return next((self.entries[each] for each in names if each in self.entries), None)

    def finish(self, model: Module) -> None:
        for name, p in list(model.named_parameters(remove_duplicate=False)):
            path, _, attribute = name.rpartition(".")
            entry, layer = self.entry(model, name), model.get_submodule(path)
            if entry is not None:
                if not isinstance(p, Float8Tensor) and not p.is_meta:  # it came by way of the disk
                    setattr(layer, attribute, p := Parameter(entry.load_as(p.device, p.dtype)))
                p.requires_grad_(False)
                inputs = entry.activations, entry.input_scale() if entry.input_scale else None
                make_quantized((path, layer, attribute), entry.format, entry.block, *inputs)
            elif isinstance(p, Float8Tensor):  # tied to a float8 weight by this model's class only
                make_quantized((path, layer, attribute), p.qdata.dtype, p.block)


class _Collected:
    def __init__(self) -> None:
        self.header: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}

    def add(self, tensors: dict[str, Tensor]) -> None:
        self.tensors |= tensors


def stored(entries: Entries) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and metadata of the native layout, for the library's own writer.

    Under each float8 weight's own name goes one element. A loader that has our quantizer replaces
    it. One that has not stops at its shape, where it would have left a missing weight random.
    """
    sink: Any = _Collected()
    native.write(entries, sink)
    marks = {name: torch.zeros(1) for name, e in entries.items() if e.format and not e.same_as}
    return sink.tensors | marks, {key: json.dumps(value) for key, value in sink.header.items()}
