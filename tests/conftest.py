import sys

import pytest
import torch

from float8_scalar.kernels import selection


@pytest.fixture(autouse=True)
def fresh_state():
    """Each test gets the same random numbers, and no graphs or kernels from those before it."""
    torch.manual_seed(0)
    selection.chosen.clear()
    yield
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()
