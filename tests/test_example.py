import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

EXAMPLE = str(Path(__file__).parents[1] / "examples/train_lm.py")
TINY = ["--width=32", "--layers=1", "--context=16", "--batch=64", "--device=cpu"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
TORCHRUN += ["--local-addr=127.0.0.1"]


def run(command, folder):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)


def numbers(output, label):
    line = re.search(rf"^{label}[^:\n]*  .*$", output, re.M)[0]
    return [float(cell.replace(",", "")) for cell in re.split(r"\s{2,}", line)[1:]]


def test_it_trains_without_recompiling(tmp_path):
    result = run([sys.executable, EXAMPLE, *TINY, "--steps=60", "--backend=aot_eager"], tmp_path)
    assert result.returncode == 0, result.stderr
    ours, twin = (numbers(result.stdout, name)[0] for name in ("float8", "high precision"))
    assert twin < 3.3 and abs(ours / twin - 1) < 0.01
    assert (
        max(numbers(result.stdout, "f8.compile"))
        <= 2
        < max(numbers(result.stdout, "torch.compile"))
    )
    assert re.search(r"cast +cpu_cast\n", result.stdout) and "cpu_adamw" in result.stdout
    assert (tmp_path / "out/loss.png").stat().st_size > 0


def test_a_short_text_is_refused(tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    result = run([sys.executable, EXAMPLE, "short.txt"], tmp_path)
    assert result.returncode == 1 and "short.txt has 9 bytes" in result.stderr


def test_torchrun_resumes_after_a_kill_in_the_middle_of_a_save(tmp_path):
    def command(folder):
        options = ["--steps=12", "--save-every=1", "--backend=none", "--no-compare", "--batch=512"]
        options += ["--recipe=delayed", "--float8-optimizer", f"--checkpoint={folder}"]
        return [*TORCHRUN, EXAMPLE, *TINY, *options]

    folder = tmp_path / "killed/float8-delayed"
    launcher = subprocess.Popen(command("killed"), cwd=tmp_path, stdout=subprocess.DEVNULL)
    while not (list(folder.glob("step-*")) and list(folder.glob("partial/*"))):
        assert launcher.poll() is None, "the run ended before a save could be interrupted"
        time.sleep(0.0005)
    for worker in psutil.Process(launcher.pid).children(recursive=True):
        os.kill(worker.pid, signal.SIGKILL)
    launcher.wait()

    resumed, straight = run(command("killed"), tmp_path), run(command("straight"), tmp_path)
    assert resumed.returncode == straight.returncode == 0, resumed.stderr
    assert "resumed from step" in resumed.stdout
    last = [re.search(r"step +12/12.*", result.stdout)[0] for result in (resumed, straight)]
    assert last[0] == last[1]
    assert numbers(resumed.stdout, "float8")[0] == numbers(straight.stdout, "float8")[0]
