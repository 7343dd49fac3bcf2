import sys

import pytest
import torch

import float8_scalar as f8
from float8_scalar.checkpoint import layouts
from tests.support import assert_same

ADDED = """
from float8_scalar.checkpoint.exporting import exported, write_pairs
from float8_scalar.checkpoint.layouts import BY_CONFIG, Layout
from float8_scalar.checkpoint.pairs import pair, read_pairs

def read(source):
    return read_pairs(source, lambda key: [key + "_step"], lambda *keys: pair(source, *keys))

def write(entries, shards):
    kept, _ = exported(entries, "steps")
    write_pairs(entries, kept, shards, lambda name, t, entry: {name + "_step": t.scale})
    return {"quant_method": "steps"}

LAYOUT = Layout("steps", BY_CONFIG, lambda source: source.method == "steps", read, write)
"""


@pytest.fixture
def added(tmp_path, monkeypatch):
    (tmp_path / "steps.py").write_text(ADDED)
    monkeypatch.setattr(layouts, "__path__", [*layouts.__path__, str(tmp_path)])
    layouts.layouts.cache_clear()
    yield
    layouts.layouts.cache_clear()
    del sys.modules[f"{layouts.__name__}.steps"]


def test_one_new_file_adds_a_layout(tmp_path, added):
    model = f8.quantize_(torch.nn.Sequential(torch.nn.Linear(8, 6)))
    f8.save(model, tmp_path / "model", "steps")
    state = f8.load(tmp_path / "model")
    assert isinstance(state["0.weight"], f8.Float8Tensor)
    assert_same(state["0.weight"], model[0].weight.dequantize())
