"""The benchmark scripts run to the end at toy sizes. Their figures are not judged."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    for module in ("timing", "benchmarks.timing"):
        monkeypatch.setattr(f"{module}.SPAN", 1e-9)

    def script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(f"benchmarks/{name}", run_name="__main__")
        return capsys.readouterr().out

    return script


@pytest.mark.parametrize(
    ("command", "tables"), [("cpu.py --size=32", 7), ("host.py", 3), ("gpu.py --jobs=0", 24)]
)
def test_prints_its_tables(command, tables, run):
    assert run(*command.split()).count("\n| ---") == tables


def test_a_failure_costs_the_gpu_benchmark_only_its_own_rows(run, monkeypatch, capsys):
    monkeypatch.setattr("float8_scalar.kernels.prepare", None)
    with pytest.raises(SystemExit, match="casts"):
        run("gpu.py", "--jobs=0", "--only", "casts", "products")
    assert "\n| rowwise |" in capsys.readouterr().out


def test_the_gpu_benchmark_runs_its_parts_in_processes_and_keeps_to_its_time(run):
    assert "\n| rowwise |" in run("gpu.py", "--only", "products")
    with pytest.raises(SystemExit, match="block\nlinear: no time was left"):
        run("gpu.py", "--only", "block", "linear", "--jobs=1", "--minutes=0.005")
