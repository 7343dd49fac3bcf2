"""Optional packages, what importing thunder leaves behind, and the examples."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

IMPORTS = """
import sys
import pytest, torch, torch._dynamo
import float8_scalar as f8
from float8_scalar.integrations import thunder, torchao

assert not {"thunder", "torchao"} & set(sys.modules)
owners = torch.Tensor, torch.autograd.Function, torch.nn.functional, torch.nn.Module
snapshot = lambda: [dict(vars(o)) for o in owners] + [torch._dynamo.config.get_config_copy()]
before = snapshot()

sys.modules.update(thunder=None, torchao=None)
with pytest.raises(ImportError, match=r'pip install "float8-scalar.thunder."'):
    thunder.jit(torch.nn.Linear(2, 2))
with pytest.raises(ImportError, match=r'pip install "float8-scalar.torchao."'):
    torchao.to_torchao(f8.quantize(torch.ones(2)))
config = torchao.Float8LinearConfig.from_recipe_name("rowwise")
layer = torchao.convert_to_float8_training(torch.nn.Linear(2, 2), config=config)
assert isinstance(layer, f8.nn.Linear)
del sys.modules["thunder"], sys.modules["torchao"]

assert thunder.import_thunder() is sys.modules["thunder"]
for old, new in zip(before, snapshot()):
    changed = [name for name in {*old, *new} if old.get(name, 0) != new.get(name, 1)]
    assert not changed, changed
"""


def test_missing_packages_are_named_and_torch_is_left_as_it_was():
    done = subprocess.run([sys.executable, "-c", IMPORTS], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("thunder_train", "4 of 4 linears in float8, 1 compile(s)"),
        ("torchao_train", "recipe=rowwise"),
    ],
)
def test_example(name, expected, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert expected in printed
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 5
