"""The layers, the public names, and what importing the package does."""

import ast
import importlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import float8_scalar as f8

ROOT = Path(__file__).parents[1]
FOLDERS = ["float8_scalar", "ops", "passes", "integrations"]

# The manual's table of layers. Each may import from those above it.
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()
LAYERS = [Path(path).stem for path in re.findall(r"^\| `(\S+)` \| [^|]* \|$", ARCHITECTURE, re.M)]

PUBLIC = {
    "float8_scalar": "Cast Float8Tensor Recipe compile convert describe fuse large_enough linear "
    "load nn optim passes quantize quantize_ revert save strict use_kernels watch",
    "float8_scalar.integrations.thunder": "executor flatten import_thunder jit to_fx trace_to_fx",
    "float8_scalar.integrations.torchao": "CastConfig Float8GemmConfig Float8LinearConfig "
    "Float8LinearRecipeName ScalingGranularity ScalingType _auto_filter_for_recipe from_torchao "
    "convert_to_float8_training precompute_float8_dynamic_scale_for_fsdp to_torchao",
    "float8_scalar.integrations.diffusers": "Float8Config",
    "float8_scalar.integrations.transformers": "Float8Cache Float8Config from_pretrained",
    "float8_scalar.nn": "GatedMLP Linear grouped_mm",
    "float8_scalar.optim": "AdamW",
    "float8_scalar.passes": "explain tensorify_python_scalars",
    "float8_scalar.integrations.distributed": "Float8ColwiseParallel enable_float8_all_gather",
}


def sources():
    for folder in FOLDERS:
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            yield path, parts[1:] if folder == "float8_scalar" else parts


def imported(path, parts):
    """The first name under float8_scalar of everything that a file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = getattr(node, "module", None) or ""
            if getattr(node, "level", 0):
                prefix = ".".join(["float8_scalar", *parts[: -node.level], prefix])
            for alias in node.names:
                names = [name for name in f"{prefix}.{alias.name}".split(".") if name]
                if names[0] == "float8_scalar" and len(names) > 1:
                    yield names[1]


def test_every_module_has_a_layer():
    assert sorted(LAYERS) == sorted({parts[0] for _, parts in sources()} - {"__init__"})


def test_each_layer_imports_only_from_those_above():
    for path, parts in sources():
        if parts != ("__init__",):
            for name in imported(path, parts):
                assert LAYERS.index(name) <= LAYERS.index(parts[0]), f"{path} imports {name}"
                assert parts[0] != "passes" or name == "passes", f"{path} imports {name}"


def test_every_package_is_installed():
    found = {".".join(["float8_scalar", *p[:-1]]) for _, p in sources() if p[-1] == "__init__"}
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert set(config["tool"]["setuptools"]["packages"]) == found


@pytest.mark.parametrize("module", PUBLIC)
def test_the_public_names_are_these(module):
    loaded = importlib.import_module(module)
    assert sorted(loaded.__all__) == sorted(PUBLIC[module].split())
    for name in loaded.__all__:
        assert getattr(loaded, name) is not None


def test_importing_and_eager_use_load_nothing_heavy():
    program = """
import sys, torch
before, methods = set(sys.modules), dict(vars(torch.Tensor))
import float8_scalar as f8
f8.nn.Linear(4, 4)(torch.ones(2, 4)).sum().backward()
assert methods == dict(vars(torch.Tensor))
print(*(set(sys.modules) - before))
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    heavy = {
        "torch._dynamo",
        "sympy",
        "triton",
        "torch.distributed.tensor",
        "safetensors",
        "matplotlib",
    }
    assert f8.__name__ in result.stdout.split() and not heavy & set(result.stdout.split())
