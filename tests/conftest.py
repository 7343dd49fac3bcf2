import math
import sys

import pytest
import torch

from float8_scalar.kernels import selection
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.generic import bfloat16_product
from tests.kernels import cuda_rules


@pytest.fixture(autouse=True)
def fresh_state():
    """Each test gets the same random numbers, and no graphs or kernels from those before it."""
    torch.manual_seed(0)
    selection.chosen.clear()
    yield
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()


@pytest.fixture(autouse=True)
def same_on_each_processor(request, monkeypatch):
    """Only their own tests reach the kernels that need a CPU's bfloat16 instructions."""
    if request.path.name != "test_bfloat16_products.py":
        monkeypatch.setattr(bfloat16_product, "MIN_WEIGHTS", math.inf)


@pytest.fixture(params=["cpu", "h100"])
def on_each_path(request, monkeypatch):
    """Runs a test again on an H100's path, with torch's CUDA products under their checker."""
    if request.param == "h100":
        cuda_rules.pretend(monkeypatch, gpus.nvidia(90, triton=False))
        monkeypatch.setattr(selection, "_matches", lambda *_: True)  # tests/kernels compares them
    return request.param
