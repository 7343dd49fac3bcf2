"""The work behind `from_pretrained` and `save_pretrained`, for transformers and for diffusers."""

import json
from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from float8_scalar.checkpoint import cache_scales, layouts
from float8_scalar.checkpoint.entries import Entries, Entry, layer_of
from float8_scalar.checkpoint.file_names import SUFFIX
from float8_scalar.checkpoint.json_files import Json
from float8_scalar.checkpoint.layer_inputs import install
from float8_scalar.checkpoint.layouts import native, unscaled
from float8_scalar.checkpoint.source import Source
from float8_scalar.formats import FORMATS
from float8_scalar.integrations.options import Options
from float8_scalar.nn.quantized import quantize_for
from float8_scalar.nn.walk.choosing import (
    Notes,
    chosen_weights,
    is_transposed,
    names_part,
    spared_by,
    warn_of,
)
from float8_scalar.nn.walk.installing import follow_layers, make_quantized
from float8_scalar.nn.walk.pretrained import support_save_pretrained
from float8_scalar.nn.walk.quantizing import quantize_
from float8_scalar.tensor import Float8Tensor

# How the native layout ends the keys that are no names of a model.
KEY_SUFFIXES = (":qdata", ":scale", ":input_scale", ":cache_scale")


def check_holds_values(files: Sequence[str] | None) -> None:
    """A loader that does not know a layout drops its scales, and takes the bytes for values."""
    if not files or not str(files[0]).endswith(SUFFIX):
        return
    source = Source(files[0], files)
    if any(stored.dtype in FORMATS for stored in source.tensors.values()):
        if not unscaled.matches(source):
            raise source.fault(
                None,
                "it is float8 already, and Float8Config quantizes high-precision weights; load it "
                "with float8_scalar.integrations.transformers.from_pretrained, or with f8.load",
            )
        unscaled.read(source)


class Quantizing:
    """Rounds the weights of an empty `model` as they arrive. `ties` are not made yet."""

    def __init__(self, options: Options, model: Module, ties: Mapping[str, str]) -> None:
        self.options, notes = options, Notes()
        self.waiting: set[Module] = set()  # layers that GPTQ will round once the model can run
        skipped = options.modules_to_not_convert
        for pattern in skipped:
            if not any(names_part(pattern, name) for name in model.state_dict()):
                raise ValueError(
                    f"modules_to_not_convert has {pattern!r}, which names no part of the "
                    f"{type(model).__name__}; its named_modules() lists them"
                )
        groups, _ = chosen_weights(model, options.filter, spared_by(model, options.filter), notes)
        places = (place for group in groups for place in group)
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
        layer = self.places[name][1]
        if options.rounding == "gptq":
            self.waiting.add(layer)
            return Parameter(weight, requires_grad=False)
        t = quantize_for(layer, weight, options.block, options.dtype, options.scale, transposed)
        return Parameter(t, requires_grad=False)

    def finish(self, model: Module, keep_unloaded: bool) -> None:
        """With `keep_unloaded`, a weight that never came, such as a new head, stays trainable."""
        weights = ((layer, getattr(layer, key)) for _, layer, key in self.places.values())
        layers = {
            m for m, w in weights if isinstance(w, Float8Tensor) or w.is_meta or not keep_unloaded
        }
        waiting = {id(p) for layer in self.waiting for p in layer.parameters(False)}
        layers |= {m for _, m, key in self.places.values() if id(getattr(m, key)) in waiting}
        options = self.options
        quantize_(
            model,
            options.block,
            options.activations,
            lambda module, _: module in layers,
            dtype=options.dtype,
            scale=options.scale,
            rounding=options.rounding,
            calibrate=options.calibrate,
        )


class Restoring:
    """Gives a model `entries`, each in place of the mark that its loader has found by that name."""

    def __init__(self, entries: Entries, of_cache: Entries) -> None:
        self.entries, self._of_cache = entries, of_cache

    @classmethod
    def of_files(cls, files: Sequence[str]) -> Self:
        """For what `stored` wrote. The loader reads the plain tensors itself."""
        source = Source(files[0], files)
        entries = layouts.read(source)[1].items()
        if not native.matches(source):
            raise source.fault(None, "the config says float8_scalar, but these are other weights")
        of_cache = {name: entry for name, entry in entries if entry.role == "cache_scale"}
        return cls({name: entry for name, entry in entries if entry.format}, of_cache)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # transformers copies the config that carries this

    def marks(self) -> dict[str, Tensor]:
        untied = (name for name, entry in self.entries.items() if entry.same_as is None)
        return {
            name: torch.zeros(1, dtype=self.entries[name].dtype, device="cpu") for name in untied
        }

    def entry(self, model: Module, name: str) -> Entry | None:
        """A model may have been saved with another head, or with none."""
        prefix = getattr(model, "base_model_prefix", "") + "."
        names = (name, prefix + name, name.removeprefix(prefix))
        return next((self.entries[each] for each in names if each in self.entries), None)

    def finish(self, model: Module) -> None:
        for name, p in list(model.named_parameters(remove_duplicate=False)):
            path, _, attribute = name.rpartition(".")
            entry, layer = self.entry(model, name), model.get_submodule(path)
            if entry is not None and entry.format:
                if not isinstance(p, Float8Tensor) and not p.is_meta:  # it came by way of the disk
                    setattr(layer, attribute, p := Parameter(entry.load_as(p.device, p.dtype)))
                p.requires_grad_(False)
                scale = entry.input_scale() if entry.input_scale else None
                install((path, layer, attribute), p, entry, scale)
            elif isinstance(p, Float8Tensor):  # tied to a float8 weight by this model's class only
                make_quantized((path, layer, attribute), p.qdata.dtype, p.block)
        cache_scales.carry(model, {name: entry.load() for name, entry in self._of_cache.items()})
        follow_layers(model)
        support_save_pretrained(model)


class _Collected:
    def __init__(self) -> None:
        self.header: Json = {}
        self.tensors: dict[str, Tensor] = {}

    def add(self, tensors: dict[str, Tensor]) -> None:
        self.tensors |= tensors


def stored(entries: Entries) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and metadata of the native layout, for the library's own writer.

    Under each float8 weight's own name goes one element. A loader that has our quantizer replaces
    it. One that has not stops at its shape, where it would have left a missing weight random.
    """
    sink = _Collected()
    native.write(entries, sink)
    marks = {name: torch.zeros(1) for name, e in entries.items() if e.format and not e.same_as}
    return sink.tensors | marks, {key: json.dumps(value) for key, value in sink.header.items()}
