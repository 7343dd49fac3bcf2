"""The benchmark scripts run to the end at toy sizes. Their figures are not judged."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize(
    ("script", "arguments", "tables"), [("cpu.py", ["--size", "32"], 4), ("gpu.py", [], 5)]
)
def test_prints_its_tables(script, arguments, tables, monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    monkeypatch.setattr("timing.SPAN", 1e-9)
    runpy.run_path(str(BENCHMARKS / script), run_name="__main__")
    assert capsys.readouterr().out.count("\n| ---") == tables


def test_a_failure_costs_the_gpu_benchmark_only_its_own_rows(monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--only", "casts", "weight_only"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("timing.SPAN", 1e-9)
    monkeypatch.setattr("float8_scalar.kernels.prepare", None)
    with pytest.raises(SystemExit, match="casts"):
        runpy.run_path(str(BENCHMARKS / "gpu.py"), run_name="__main__")
    assert "\n| 1024 |" in capsys.readouterr().out
