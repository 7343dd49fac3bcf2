import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_state():
    """Each test gets the same random numbers, and no graphs from the tests before it."""
    torch.manual_seed(0)
    yield
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()
