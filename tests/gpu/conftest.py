import pytest
import torch

from float8_scalar.kernels import verdicts


def pytest_addoption(parser):
    parser.addoption("--device", default=None, help="rehearse the GPU tests on this device")


def pytest_report_header():
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "no card"
    return f"torch {torch.__version__}, {card}"


@pytest.fixture
def device(request):
    """A fall-back fails the test after it has run, so that one run shows each fault and whether
    the stand-in was right."""
    chosen = request.config.getoption("--device", None)
    if chosen is None and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")
    yield torch.device(chosen or "cuda")
    refused = {variant: why for variant, why in verdicts.faults.items() if why is not None}
    for variant in refused:
        del verdicts.faults[variant]
    assert not refused
