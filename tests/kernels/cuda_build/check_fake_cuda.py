"""Traces the GPU paths on fake CUDA tensors, whose kernels enforce CUDA's layouts."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from float8_scalar.kernels.cuda import gpus
from tests.kernels import cuda_rules
from tests.kernels.contract import RECIPES
from tests.kernels.test_tracing import products_of, targets


@pytest.mark.parametrize("sm", [80, 89, 90, 100])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_step_stays_on_the_card(sm, recipe, dtype, monkeypatch):
    monkeypatch.setattr(gpus, "gpu_at", lambda device: gpus.nvidia(sm))
    cuda_rules.assume_sound(monkeypatch)
    with FakeTensorMode():
        shapes = ((135, 40), (150, 40), (135, 150))
        inputs = [torch.empty(shape, dtype=dtype, device="cuda:0") for shape in shapes]
    graph = make_fx(products_of(recipe), tracing_mode="fake")(*inputs)
    in_torch = sm >= 89 and recipe in ("tensorwise", "rowwise")
    product = "aten._scaled_mm.default" if in_torch else "float8_kernels.matmul.default"
    assert targets(graph).count(product) == 3
    assert "aten._local_scalar_dense.default" not in targets(graph)
    values = [node.meta.get("val") for node in graph.graph.nodes]
    assert all(value.is_cuda for value in values if isinstance(value, torch.Tensor))
