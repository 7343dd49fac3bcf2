"""Finding stacked experts and routers, and the warning about large weights."""

import pytest
import torch
from torch import nn

from float8_scalar.nn.walk.coverage import warn_of_large_weights
from float8_scalar.nn.walk.stacks import Stack, accepts, routers, stacked_experts


def holder(name, **shapes):
    module = type(name, (nn.Module,), {})()
    for key, shape in shapes.items():
        module.register_parameter(key, nn.Parameter(torch.zeros(shape)))
    return module


@pytest.mark.parametrize("hidden, inner", [(8, 8), (8, 4), (8, 16)])
def test_shapes_tell_the_orientation(hidden, inner):
    usual = holder("Experts", gate_up_proj=(3, 2 * inner, hidden), down_proj=(3, hidden, inner))
    turned = holder("Experts", gate_up_proj=(3, hidden, 2 * inner), down_proj=(3, inner, hidden))
    turned.down_proj_bias = nn.Parameter(torch.zeros(3, hidden))
    assert [stacks for _, _, stacks in stacked_experts(nn.Sequential(usual, turned))] == [
        [Stack("gate_up_proj", None, False), Stack("down_proj", None, False)],
        [Stack("gate_up_proj", None, True), Stack("down_proj", "down_proj_bias", True)],
    ]


def test_convolutions_and_position_tables_are_no_experts():
    parts = {"expert": nn.Conv1d(4, 4, 3), "moe": holder("MoeTable", positions=(1, 1, 8))}
    assert not stacked_experts(nn.ModuleDict(parts | {"other": holder("Table", t=(2, 4, 8))}))


def test_a_gate_is_a_router_only_beside_experts():
    mixture = nn.ModuleDict({"gate": nn.Linear(8, 3), "experts": holder("Stack", w=(3, 8, 8))})
    dense = nn.ModuleDict({"gate": nn.Linear(8, 8), "up": nn.Linear(8, 8)})
    assert routers(nn.Sequential(mixture, dense)) == {mixture["gate"]}


def test_a_filter_for_linear_layers_declines_experts_but_its_own_faults_show():
    experts = holder("Experts", w=(3, 8, 8))
    assert not accepts(lambda module, _: module.in_features > 4, experts, "experts")
    with pytest.raises(AttributeError, match="ends_with"):
        accepts(lambda _, name: name.ends_with("s"), experts, "experts")


def test_a_weight_is_large_by_its_sum_over_the_blocks():
    blocks = [nn.ModuleDict({"a": nn.Linear(8, 8), "b": holder("B", t=(8, 24))}) for _ in range(40)]
    model = nn.Sequential(*blocks)
    with pytest.warns(UserWarning, match=r"reached 25% .* \*\.b\.t \(75%"):
        warn_of_large_weights(model, [block["a"].weight for block in blocks])
