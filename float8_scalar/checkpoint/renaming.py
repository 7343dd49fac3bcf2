"""transformers names some tensors differently in a model and in its files, and stacks experts that
the files hold apart. This applies its own table of those changes to entries, in either direction.
"""

import copy
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar.blocks import Block, common_block, grid_of, scale_shape
from float8_scalar.checkpoint.entries import Entries, Entry, regridded
from float8_scalar.nn.walk.stacks import stacked_experts
from float8_scalar.tensor import Float8Tensor

if TYPE_CHECKING:
    from transformers.core_model_loading import WeightConverter, WeightTransform

# A new name, and the converter and its pattern if the values change too.
Route = tuple[str, "WeightConverter | None", str | None]
Routes = dict[str, Route]
Transforms = list["WeightTransform"]


def _is_of_transformers(model: Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def _transforms(model: Module, legacy: bool) -> Transforms:
    if not _is_of_transformers(model):
        return []
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model, add_legacy=legacy)


def _is_llama4(experts: Module) -> bool:
    return "Llama4TextExperts" in type(experts).__name__


def _experts_as_layers(model: Module) -> Transforms:
    """llm-compressor gives every family's experts the same names, as linear layers. Transposed
    stacks other than Llama 4's interleave gate and up, and have no such form."""
    found = stacked_experts(model) if _is_of_transformers(model) else []
    is_llama4 = any(_is_llama4(module) for _, module, _ in found)
    are_halves = all(
        getattr(module, "is_concatenated", True) and not stacks[0].transposed
        for _, module, stacks in found
    )
    if not found or not (is_llama4 or are_halves):
        return []
    from transformers import core_model_loading as core

    stack, join = core.MergeModulelist(0), core.Concatenate(1)
    turn = [core.Transpose(1, 2)] if is_llama4 else []
    gate, up, down = (f"experts.*.{part}_proj.weight" for part in ("gate", "up", "down"))
    return [
        core.WeightConverter([gate, up], "experts.gate_up_proj", [stack, join, *turn]),
        core.WeightConverter(down, "experts.down_proj", [stack, *turn]),
    ]


def _in_order(name: str) -> list[int | str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def _renamed(name: str, transforms: Transforms) -> str:
    for transform in transforms:
        if not hasattr(transform, "operations"):
            name = transform.rename_source_key(name)[0]
    return name


def _route(name: str, transforms: Transforms) -> Route:
    for transform in transforms:
        if hasattr(transform, "operations"):
            new, pattern = transform.rename_source_key(name)
            if pattern is not None:
                return new, transform, pattern
    return name, None, None


def routes_into(model: Module, own: Mapping[str, Tensor], entries: Entries) -> Routes:
    """Where each entry goes among `own`, the model's tensors."""
    if all(name in own and own[name].shape == e.shape for name, e in entries.items()):
        return {name: (name, None, None) for name in entries}
    transforms, routes = _transforms(model, legacy=True) + _experts_as_layers(model), {}
    prefix = getattr(model, "base_model_prefix", "") + "."  # GPT-2's files leave it out
    for name in sorted(entries, key=_in_order):
        new, converter, pattern = _route(_renamed(name, transforms), transforms)
        new = next((n for n in (new, prefix + new, new.removeprefix(prefix)) if n in own), new)
        routes[name] = (new, converter, pattern) if new in own else (name, None, None)
    return routes


def as_in_model(model: Module, own: Mapping[str, Tensor], entries: Entries) -> Entries:
    return _converted(model, entries, routes_into(model, own, entries), [])


def as_in_files(model: Module, entries: Entries, layout: str) -> Entries:
    """As `save_pretrained` would write them, which is how other readers know them."""
    entries = {name: entry._replace(alias=name) for name, entry in entries.items()}
    kept = [t for t in _transforms(model, legacy=False) if type(t).__name__ != "PrefixChange"]
    return as_in_layout(model, _undone(model, entries, kept), layout)


def as_in_layout(model: Module, entries: Entries, layout: str) -> Entries:
    """What `layout` changes in the names of a model's files."""
    # transformers builds Llama 4's experts as linear layers for compressed-tensors.
    is_apart = layout == "compressed-tensors" and any(map(_is_llama4, model.modules()))
    return _undone(model, entries, _experts_as_layers(model) if is_apart else [])


def _undone(model: Module, entries: Entries, kept: Transforms) -> Entries:
    transforms, routes = [each.reverse_transform() for each in reversed(kept)], {}
    for name in sorted(entries, key=_in_order):
        route = _route(name, transforms)
        routes[name] = route if route[1] else (_renamed(name, transforms), None, None)
    return _converted(model, entries, routes, transforms)


def _converted(model: Module, entries: Entries, routes: Routes, after: Transforms) -> Entries:
    groups: dict[str, _Conversion] = {}
    for name, (new, converter, pattern) in routes.items():
        if converter is not None:
            group = groups.setdefault(new, _Conversion(model, new, converter))
            group.sources.append((name, pattern, entries[name]))
    result: Entries = {}
    for name, entry in entries.items():
        new, converter, _ = routes[name]
        if converter is None:
            first = routes.get(entry.same_as or "", (None,))[0]
            made = {new: entry._replace(same_as=first if first in result else None)}
        elif new in groups:
            made = {_renamed(n, after): e for n, e in groups.pop(new).entries().items()}
        else:
            continue
        if twice := made.keys() & result.keys():
            raise ValueError(f"{name!r} and another tensor both stand for {min(twice)!r}; drop one")
        result |= made
    return result


class _Conversion:
    """One run of a converter. It only moves values, so float8 tensors stay as they are."""

    def __init__(self, model: Module, name: str, converter: "WeightConverter") -> None:
        self.model, self.name, self.converter = model, name, converter
        self.sources: list[tuple[str, str | None, Entry]] = []
        self.unread: dict[str, Tensor] = {}

    def _run(self, load: Callable[[Entry], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for name, pattern, entry in self.sources:
            converter.add_tensor(self.name, name, pattern, partial(load, entry))
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {n: _aligned(t[0] if isinstance(t, list) else t) for n, t in results.items()}

    def _load(self, name: str) -> Tensor:
        if name not in self.unread:
            self.unread = self._run(lambda entry: entry.load())
        return self.unread.pop(name)

    def entries(self) -> Entries:
        """Found by a run on the meta device."""
        sources = [entry for _, _, entry in self.sources]
        try:
            results = self._run(_placeholder)
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                f"the {len(sources)} tensor(s) such as {self.sources[0][0]!r} do not make "
                f"{self.name!r} ({error}); the checkpoint is incomplete, or another model's"
            ) from None
        first, size, made = sources[0], sum(entry.nbytes for entry in sources), {}
        obstacle = next((entry.obstacle for entry in sources if entry.obstacle), None)
        if len(sources) > 1 and any(entry.input_scale for entry in sources):
            obstacle = (
                "has a calibrated input scale for each part, and experts here scale on the fly"
            )
        elif len({(entry.activations, entry.input_rule) for entry in sources}) > 1:
            obstacle = "has parts that treat their inputs differently"
        for name, t in results.items():
            was_stack = first.role.endswith("experts") and t.ndim == 2
            made[name] = first._replace(
                shape=tuple(t.shape),
                load=partial(self._load, name),
                format=t.qdata.dtype if isinstance(t, Float8Tensor) else None,
                block=_block(t),
                pow2=all(entry.pow2 for entry in sources),
                input_scale=first.input_scale if len(sources) == 1 else None,
                obstacle=obstacle,
                same_as=None,
                nbytes=size // len(results),
                role="linear" if was_stack else first.role,
            )
        return made


def _block(t: Tensor) -> Block:
    return t.block if isinstance(t, Float8Tensor) and any(t.block or ()) else None


def _placeholder(entry: Entry) -> Tensor:
    t = torch.empty(entry.shape, dtype=entry.format or entry.dtype, device="meta")
    if entry.format is None:
        return t
    scale = torch.empty(scale_shape(t.shape, grid_of(entry.block, t.ndim)), device="meta")
    return Float8Tensor(t, scale, entry.dtype, entry.block)


def _aligned(t: Tensor) -> Tensor:
    """A half that starts inside a block gets smaller blocks, as no layout has offsets."""
    if not isinstance(t, Float8Tensor) or not any(t.block_offset):
        return t
    axes = zip(t.block or (), t.block_offset, strict=True)
    return regridded(t, tuple(extent and common_block(extent, at) for extent, at in axes))
