"""What a module of stacked experts gains by conversion: its products go through `grouped_mm`."""

import dataclasses
import itertools
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar.nn.functional import linear
from float8_scalar.nn.grouped import grouped_mm
from float8_scalar.nn.pickling import reduced
from float8_scalar.nn.recipes import Recipe, as_recipe


def scaling_for(recipe: Recipe) -> str:
    """Experts see few tokens each, so a scale for a whole tensor would save nothing. A recipe with
    blocks along the sum gives them "blockwise", and any other "rowwise"."""
    blocks = [cast.block for cast in recipe.casts if cast is not None and cast.block is not None]
    return "blockwise" if any(block[1] is not None for block in blocks) else "rowwise"


class Float8Experts(Module):
    """It adds no parameter. Each subclass has the forward of one kind of module."""

    original_class: type  # what the module was
    _scaling: str
    _fast_accum = True

    @property
    def recipe(self) -> Recipe:
        recipe = Recipe.named(self._scaling)
        return recipe if self._fast_accum else dataclasses.replace(recipe, fast_accum=False)

    @recipe.setter
    def recipe(self, recipe: Recipe | str) -> None:
        recipe = as_recipe(recipe)
        self._scaling, self._fast_accum = scaling_for(recipe), recipe.fast_accum

    def _grouped_mm(self, x: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        return grouped_mm(x, weights, offsets, self._scaling, fast_accum=self._fast_accum)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"recipe={self._scaling}"]))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return reduced(self, experts_class, self.__getstate__())


class _Routed(Float8Experts):
    """Any family that has transformers' interface for experts. No size depends on the routing."""

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        count, (tokens, top_k) = self.down_proj.shape[0], top_k_index.shape
        experts, order = top_k_index.reshape(-1).sort(stable=True)
        # Under expert parallelism an index past the last expert marks another rank's token.
        offsets = torch.searchsorted(
            experts, torch.arange(count, device=experts.device), right=True
        )
        is_here, experts = (experts < count)[:, None], experts.clamp(max=count - 1)

        def project(x: Tensor, name: str) -> Tensor:
            weights = getattr(self, name)
            y = self._grouped_mm(x, weights.mT if self.is_transposed else weights, offsets)
            return y + getattr(self, f"{name}_bias")[experts].to(y.dtype) if self.has_bias else y

        rows = hidden_states[order // top_k]
        if getattr(self, "has_gate", True):
            rows = self._apply_gate(project(rows, "gate_up_proj"))
        else:
            rows = self.act_fn(project(rows, "up_proj"))
        rows = project(rows, "down_proj")
        if getattr(self, "has_post_expert_norm", False):
            rows = self._apply_post_expert_norm(rows, experts)
        rows = torch.empty_like(rows).index_copy(0, order, torch.where(is_here, rows, 0))
        weighted = rows.unflatten(0, (tokens, top_k)) * top_k_weights.reshape(tokens, top_k, 1)
        return weighted.sum(1).to(hidden_states.dtype)


class _EqualShares(Float8Experts):
    """Llama 4's, whose input holds as many rows for each expert."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        rows, count = hidden_states.reshape(-1, self.hidden_size), self.down_proj.shape[0]
        offsets = torch.arange(1, count + 1, device=rows.device) * (rows.shape[0] // count)
        gate, up = self._grouped_mm(rows, self.gate_up_proj.mT, offsets).chunk(2, -1)
        return self._grouped_mm(up * self.act_fn(gate), self.down_proj.mT, offsets)


class _OneProjection(Float8Experts):
    """JetMoE's, which is told how many rows each expert has."""

    def forward(self: Any, inputs: Tensor, expert_size: list[int]) -> Tensor:
        offsets = torch.tensor([*itertools.accumulate(expert_size)], device=inputs.device)
        return self._grouped_mm(inputs, self.weight, offsets)


class _OneExpert(Float8Experts):
    """DBRX's, which its parent calls with one expert's weights at a time."""

    def forward(
        self: Any, x: Tensor, expert_w1: Tensor, expert_v1: Tensor, expert_w2: Tensor
    ) -> Tensor:
        gate, up = (linear(x, weight, None, self._scaling) for weight in (expert_w1, expert_v1))
        return linear(self.activation_fn(gate) * up, expert_w2.t(), None, self._scaling)


_BY_NAME = {"Llama4TextExperts": _EqualShares, "DbrxExpertGLU": _OneExpert}


def _kind(original: type) -> type | None:
    owner = next(each for each in original.__mro__ if "forward" in vars(each))
    forward = vars(owner)["forward"]
    if "experts_interface" in getattr(getattr(forward, "__code__", None), "co_freevars", ()):
        return _Routed
    if not owner.__module__.startswith("transformers."):
        return None
    return (
        _OneProjection
        if owner.__name__.endswith("ParallelExperts")
        else _BY_NAME.get(owner.__name__)
    )


def experts_obstacle(module: Module) -> str | None:
    """Why a module of stacked experts cannot be converted, if it cannot."""
    if isinstance(module, Float8Experts):
        return None
    if hasattr(module, "original_class"):
        return "its weights are float8 already, and frozen; convert the unquantised model"
    if _kind(type(module)) is None:
        return "it has a forward of its own; call f8.nn.grouped_mm there"
    return None


@cache
def experts_class(original: type) -> type:
    """A subclass of `original`, so that `isinstance` checks on the module keep holding."""
    bases: Any = _kind(original), original
    return type(f"Float8{original.__name__}", bases, {"original_class": original})
