"""The extension is built from an sdist, and is optional."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def build(kind, folder, **environment):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    options = {"cwd": folder, "env": os.environ | environment, "capture_output": True}
    shutil.rmtree(folder / "dist", ignore_errors=True)
    done = subprocess.run([sys.executable, "-c", code], text=True, **options)
    assert done.returncode == 0, done.stderr
    (made,) = (folder / "dist").iterdir()
    return made


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("float8_scalar", "ops", "passes", "integrations"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    return build("sdist", source)


@pytest.mark.parametrize("has_compiler", [True, False])
def test_a_wheel_builds_from_the_sdist(sdist, has_compiler, tmp_path):
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path, filter="data")
    (unpacked,) = tmp_path.iterdir()
    wheel = build("wheel", unpacked, **({} if has_compiler else {"CC": str(tmp_path / "no-cc")}))
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert "abi3" in wheel.name and "float8_scalar/kernels/cuda/triton_block_casts.py" in names
    assert ("float8_scalar/kernels/cpu/_native.abi3.so" in names) == has_compiler
