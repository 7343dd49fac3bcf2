"""The worked examples of CONTRIBUTING.md, applied to a copy of the project."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ["float8_scalar", "ops", "passes", "integrations", "tests", "docs"]
_, _, WORKED = (ROOT / "CONTRIBUTING.md").read_text().partition("\n## Worked examples")
EXAMPLES = {text.partition("\n")[0]: text for text in WORKED.split("\n### ")[1:]}
STEP = re.compile(r"^(?:Append to|Create|Edit) `(.+?)`|^```(\w+)\n(.*?)^```", re.M | re.S)


def follow(example, project, touches=lambda path: True):
    """Make the example's edits, and return its commands."""
    commands = []
    for named, language, block in STEP.findall(example):
        if named:
            path = project / named
        elif language == "sh":
            commands += block.splitlines()
        elif language == "py" and touches(path):
            path.write_text(f"{path.read_text()}\n\n{block}" if path.exists() else block)
        elif touches(path):
            lines = block.splitlines(keepends=True)
            before = "".join(line[1:] for line in lines if line[0] != "+")
            assert path.read_text().count(f"\n{before}") == 1
            after = "".join(line[1:] for line in lines if line[0] != "-")
            path.write_text(path.read_text().replace(f"\n{before}", f"\n{after}"))
    return commands


def run(command, project):
    arguments = [sys.executable, *command.split()[1:]]
    environment = os.environ | {"PYTHONPATH": str(project)}
    return subprocess.run(arguments, cwd=project, env=environment, capture_output=True, text=True)


def test_there_is_an_example_of_each_kind():
    assert list(EXAMPLES) == ["An op rule", "A scalar rule", "A kernel", "A checkpoint layout"]


@pytest.mark.parametrize("title", EXAMPLES)
def test_an_example_makes_its_test_pass(title, tmp_path):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)

    def is_test(path):
        return path.is_relative_to(tmp_path / "tests")

    *_, test = follow(EXAMPLES[title], tmp_path, is_test)
    assert run(test, tmp_path).returncode == pytest.ExitCode.TESTS_FAILED
    for command in follow(EXAMPLES[title], tmp_path, lambda path: not is_test(path)):
        done = run(command, tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
