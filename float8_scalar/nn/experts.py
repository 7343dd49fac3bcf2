"""What a module of stacked experts gains by conversion: its products are grouped ones."""

import itertools
from functools import cache
from typing import Any

import torch
from torch import Tensor

from float8_scalar.nn.classes import derived, forward_owner
from float8_scalar.nn.trained_weights import Converted, share_residuals
from float8_scalar.products.checks import check_experts_recipe
from float8_scalar.products.product import Projection, product
from float8_scalar.recipe import Recipe
from float8_scalar.tensor import Float8Tensor

Family = Any  # the module as transformers has it, with attributes that differ by family


class Float8Experts(Converted):
    """It adds no parameter. Each subclass has the forward of one kind of module."""

    def _take_recipe(self, recipe: Recipe) -> None:
        check_experts_recipe(recipe)
        super()._take_recipe(recipe)

    def _product(self, x: Tensor, weights: Tensor, offsets: Tensor | None = None) -> Tensor:
        if type(weights) is Float8Tensor:
            share_residuals()
        return product(x, Projection(weights), self._recipe, offsets)


class _Routed(Float8Experts):
    """Any family that has transformers' interface for experts. No size depends on the routing."""

    def forward(
        self: Family, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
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
            y = self._product(x, weights.mT if self.is_transposed else weights, offsets)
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

    def forward(self: Family, hidden_states: Tensor) -> Tensor:
        rows, count = hidden_states.reshape(-1, self.hidden_size), self.down_proj.shape[0]
        offsets = torch.arange(1, count + 1, device=rows.device) * (rows.shape[0] // count)
        gate, up = self._product(rows, self.gate_up_proj.mT, offsets).chunk(2, -1)
        return self._product(up * self.act_fn(gate), self.down_proj.mT, offsets)


class _OneProjection(Float8Experts):
    """JetMoE's, which is told how many rows each expert has."""

    def forward(self: Family, inputs: Tensor, expert_size: list[int]) -> Tensor:
        offsets = torch.tensor([*itertools.accumulate(expert_size)], device=inputs.device)
        return self._product(inputs, self.weight, offsets)


class _OneExpert(Float8Experts):
    """DBRX's, which its parent calls with one expert's weights at a time."""

    def forward(
        self: Family, x: Tensor, expert_w1: Tensor, expert_v1: Tensor, expert_w2: Tensor
    ) -> Tensor:
        gate, up = (self._product(x, weight) for weight in (expert_w1, expert_v1))
        return self._product(self.activation_fn(gate) * up, expert_w2.t())


_BY_NAME: dict[str, type[Float8Experts]] = {
    "Llama4TextExperts": _EqualShares,
    "DbrxExpertGLU": _OneExpert,
}


def kind_of(original: type) -> type[Float8Experts] | None:
    owner = forward_owner(original)
    code = getattr(vars(owner)["forward"], "__code__", None)
    if "experts_interface" in getattr(code, "co_freevars", ()):
        return _Routed
    if not owner.__module__.startswith("transformers."):
        return None
    is_one = owner.__name__.endswith("ParallelExperts")
    return _OneProjection if is_one else _BY_NAME.get(owner.__name__)


@cache
def experts_class(original: type) -> type[Float8Experts]:
    base = kind_of(original)
    assert base is not None
    return derived("Float8", base, original, experts_class)
