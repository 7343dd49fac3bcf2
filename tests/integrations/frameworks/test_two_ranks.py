"""accelerate and torchtitan, on two processes over gloo. The checks are in jobs.py."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("job", ["with_accelerate", "with_torchtitan"])
def test_it_trains_saves_and_resumes(job, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, "-m", "tests.integrations.frameworks.jobs", job, tmp_path]
    assert subprocess.run(command, cwd=Path(__file__).parents[3], timeout=500).returncode == 0
