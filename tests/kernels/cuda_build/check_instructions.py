"""Holds the kernels' machine code to what a card can issue."""

import pytest
import torch

from tests.kernels.cuda_build.check_compile import ROW, STRIP, TILE
from tests.kernels.cuda_build.machine_code import RECIPES, adamw_load, cast_loads, product_loops

SHARE = 0.85  # of an H100's budget


@pytest.mark.parametrize("of_gradient", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_cast_is_bound_by_memory(recipe, of_gradient):
    shares = [load.instructions / load.budget for load in cast_loads(90, recipe, of_gradient)]
    assert len(shares) >= 2 and max(shares) < SHARE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_adamw_is_bound_by_memory(dtype):
    load = adamw_load(90, dtype)
    assert load.instructions < SHARE * load.budget


@pytest.mark.parametrize("name", ["triton", "triton_grouped"])
@pytest.mark.parametrize("weights", [TILE, STRIP], ids=str)
def test_a_product_copies_by_tma_and_fetches_its_scales_ahead(name, weights):
    loops = list(product_loops(90, name, STRIP, weights))
    assert loops and all(
        (each.tma, each.scalar_loads, each.kernel.spilled) == (2, 0, 0) for each in loops
    )


@pytest.mark.parametrize(("name", "tokens"), [("triton_grouped", 2048), ("triton_split_k", 16)])
def test_sm_89_adds_each_steps_sum_in_float32(name, tokens):
    (loop,) = product_loops(89, name, ROW, ROW, tokens)
    constants = loop.kernel.constants
    assert loop.float_adds >= constants["TILE_M"] * constants["TILE_N"] / (
        32 * constants["num_warps"]
    )
