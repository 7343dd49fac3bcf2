"""With no GPU these tests are rehearsed on the CPU, so that a visit to one finds them working."""

import pytest
import torch

from float8_scalar.kernels import selection
from float8_scalar.kernels.checks import self_check


def pytest_addoption(parser):
    parser.addoption("--device", default=None, help="run the GPU tests on this device")


def pytest_report_header():
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"torch {torch.__version__}, {gpu}"


@pytest.fixture
def device(request):
    """A fall-back fails the test after it has run, so that one run shows each fault and whether
    the stand-in was right."""
    yield torch.device(request.config.getoption("--device", None) or "cpu")
    refused = {variant: why for variant, why in self_check.faults.items() if why is not None}
    for variant in refused:
        del self_check.faults[variant]
    selection.chosen.clear()
    assert not refused


@pytest.fixture
def backend(device):
    return "inductor" if device.type == "cuda" else "aot_eager"
