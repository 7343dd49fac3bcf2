import warnings

import pytest
import torch

from float8_scalar import passes
from float8_scalar.passes.backend import backend
from float8_scalar.passes.compat import private
from tests.passes.programs import CASES, make_input
from tests.passes.support import Graphs


def test_this_torch_has_every_private_name():
    assert private.missing() == []


@pytest.fixture(params=["name", "signature", "attribute"])
def moved(request, monkeypatch):
    if request.param == "name":
        monkeypatch.setitem(private.NAMES, "torch._dynamo.gone", "Gone")
    elif request.param == "attribute":
        monkeypatch.setitem(private.ATTRIBUTES, "torch._dynamo.output_graph:OutputGraph", "gone")
    else:
        monkeypatch.setitem(private.SIGNATURES, "torch._dynamo:utils.run_node", "other")
    private.usable.cache_clear()
    yield
    private.usable.cache_clear()


def test_a_moved_name_warns_once_and_hands_over_to_stock(moved):
    graphs, x = Graphs(), make_input()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for s in (0.1, 0.2, 0.3):
            compiled = passes.compile(CASES["math_exp"], backend=graphs)
            torch.testing.assert_close(compiled(x, s), CASES["math_exp"](x, s))
        by_name = torch.compile(CASES["mul"], backend=backend)
        torch.testing.assert_close(by_name(x, 0.5), x * 0.5)
    (ours,) = [str(w.message) for w in caught if "float8_scalar" in str(w.message)]
    assert "stock torch.compile" in ours
    assert len(graphs) == 3
