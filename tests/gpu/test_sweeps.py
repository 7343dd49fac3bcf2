"""Breadth on the device under test: the catalogue of Python floats, and torch's own operators."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

import float8_scalar as f8
from tests.gpu.test_models import no_sync
from tests.passes import programs

pytestmark = pytest.mark.gpu
PARTS = range(8)


def share(names, part, device):
    """A rehearsal takes one of each part."""
    names = sorted(names)[part :: len(PARTS)]
    return names if device.type == "cuda" else names[:1]


def compiled(function, device, **options):
    torch.compiler.reset(), counters.clear()
    mode = {"mode": "reduce-overhead"} if device.type == "cuda" else {"backend": "aot_eager"}
    return f8.compile(function, **mode, **options)


def check_program(name, device):
    function = programs.CASES[name]
    fast = compiled(function, device, fullgraph=True)
    for call, s in enumerate(programs.VALUES):
        x = programs.make_input(device=device)
        torch.compiler.cudagraph_mark_step_begin()
        with no_sync(device if call > 5 else torch.device("cpu")):
            actual = fast(x, s)
        if name not in programs.RANDOM:
            torch.testing.assert_close(actual, function(x, s))
    assert counters["stats"]["unique_graphs"] <= 2
    assert name == "in_cond" or not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("part", PARTS)
def test_changing_floats_cost_no_graph_and_no_sync(device, part):
    faults = {}
    for name in share(programs.CASES.keys() - programs.MUST_SPECIALISE, part, device):
        try:
            check_program(name, device)
        except Exception as error:
            faults[name] = repr(error)[:300]
    assert not faults


@pytest.mark.parametrize("name", programs.OPTIMISERS)
def test_scheduled_optimizers(device, name):
    ours, twin = (programs.OPTIMISERS[name](programs.make_input(device=device)) for _ in range(2))
    ours[1].step(), twin[1].step()
    step = compiled(lambda: ours[1].step(), device)
    for _ in programs.VALUES:
        step(), ours[2].step(), twin[1].step(), twin[2].step()
        torch.testing.assert_close(ours[0], twin[0], atol=1e-5, rtol=1e-4)
    assert counters["stats"]["unique_graphs"] <= 2


def test_operators_of_op_db(device, tmp_path):
    pytest.importorskip("expecttest")
    result, every = tmp_path / "result.json", 1 if device.type == "cuda" else 100
    command = [sys.executable, "-m", "tests.gpu.op_db_sweep", str(device), str(every), result]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=400)
    passed, faults = json.loads(result.read_text())
    assert passed and not faults
