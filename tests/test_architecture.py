"""The layers, the public names, and what importing the package does."""

import ast
import graphlib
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
    "float8_scalar": "Cast Float8Tensor Recipe autocast compare compile convert describe fuse "
    "large_enough linear load nn optim passes quantize quantize_ revert save strict use_kernels "
    "watch",
    "float8_scalar.integrations.accelerate": "enable_float8",
    "float8_scalar.integrations.lightning": "Float8Precision",
    "float8_scalar.integrations.peft": "merge",
    "float8_scalar.integrations.thunder": "executor flatten import_thunder jit to_fx trace_to_fx",
    "float8_scalar.integrations.torchao": "CastConfig Float8GemmConfig Float8LinearConfig "
    "Float8Linear Float8LinearRecipeName ScalingGranularity ScalingType _auto_filter_for_recipe "
    "from_torchao convert_to_float8_training precompute_float8_dynamic_scale_for_fsdp to_torchao",
    "float8_scalar.integrations.diffusers": "Float8Config",
    "float8_scalar.integrations.transformers": "Float8Cache Float8Callback Float8Config "
    "from_pretrained",
    "float8_scalar.nn": "GatedMLP Linear grouped_mm linear_cross_entropy",
    "float8_scalar.optim": "AdamW",
    "float8_scalar.passes": "explain tensorify_python_scalars",
    "float8_scalar.integrations.distributed": "Float8ColwiseParallel enable_float8_all_gather "
    "enable_float8_reduce_scatter",
}


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    parts = parts if parts[0] == "float8_scalar" else ("float8_scalar", *parts)
    return ".".join(parts).removesuffix(".__init__")


SOURCES = {module_name(p): p for folder in FOLDERS for p in (ROOT / folder).rglob("*.py")}


def imports_of(source, package):
    """The package's modules that `source` imports anywhere, even in a function or for types."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in SOURCES)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{module}.{alias.name}" for alias in node.names if module in SOURCES)
            yield from (name if name in SOURCES else module for name in names)


IMPORTS = {
    name: set(imports_of(path.read_text(), module_name(path.parent / "__init__.py")))
    for name, path in SOURCES.items()
}


def layer_of(module):
    return module.split(".")[1]


def test_an_import_is_found_however_it_is_written():
    source = """
import float8_scalar.cast, torch
from .. import compat
def later():
    from float8_scalar.kernels import Scaled, table
"""
    names = {f"float8_scalar.{n}" for n in ("cast", "compat", "kernels", "kernels.table")}
    assert set(imports_of(source, "float8_scalar.nn")) == names


def test_every_module_has_a_layer():
    assert sorted(LAYERS) == sorted({layer_of(name) for name in SOURCES if "." in name})


def test_each_layer_imports_only_from_those_above():
    for name in SOURCES.keys() - {"float8_scalar"}:
        allowed = LAYERS[: LAYERS.index(layer_of(name)) + 1]
        allowed = ["passes"] if layer_of(name) == "passes" else allowed
        assert [x for x in IMPORTS[name] if "." not in x or layer_of(x) not in allowed] == [], name


def test_no_files_import_each_other_in_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(SOURCES)


def test_products_know_no_module():
    for name, path in SOURCES.items():
        if name.startswith("float8_scalar.products"):
            assert not re.search(r"\bModule\b[^`]", path.read_text()), name


def test_the_tests_mirror_the_source():
    folders = {p.name for p in (ROOT / "tests").iterdir() if any(p.glob("test_*.py"))}
    packages = {layer_of(name) for name in SOURCES if name.count(".") > 1}
    assert folders - {"fuzz", "gpu", "readers"} == packages


def test_every_package_is_installed():
    found = {name for name, path in SOURCES.items() if path.stem == "__init__"}
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert set(config["tool"]["setuptools"]["packages"]) == found


@pytest.mark.parametrize("module", PUBLIC)
def test_the_public_names_are_these(module):
    loaded = importlib.import_module(module)
    assert sorted(loaded.__all__) == sorted(PUBLIC[module].split())
    for name in loaded.__all__:
        assert getattr(loaded, name).__doc__, name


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
