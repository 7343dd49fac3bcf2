import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default=None, help="rehearse the GPU tests on this device")


@pytest.fixture
def device(request):
    chosen = request.config.getoption("--device", None)
    if chosen is None and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")
    return torch.device(chosen or "cuda")
