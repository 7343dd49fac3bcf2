"""Exporting a quantized model, and training under the rounding that it will be served with."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import float8_scalar as f8
from tests.integrations.huggingface.families import qwen3_moe
from tests.models import TOKENS, llama, logits
from tests.support import assert_close, relative_error

RUN = """
import sys, torch
sys.modules["float8_scalar"] = None
tokens, folder = torch.load(sys.argv[1] + "/tokens.pt"), sys.argv[1]
torch.save(torch._inductor.aoti_load_package(folder + "/model.pt2")(tokens), folder + "/out.pt")
"""


def build():
    return nn.Sequential(nn.Embedding(50, 256), nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))


def exported(model):
    batch = {0: torch.export.Dim("batch", min=1, max=64)}
    return torch.export.export(model, (TOKENS,), dynamic_shapes=(batch,))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activations": True, "block": (128, 128)},
        {"activations": True, "block": (1, 32), "scale": "mx"},
        {"activations": "static", "block": None, "calibrate": lambda model: model(TOKENS)},
    ],
)
def test_an_exported_graph_holds_only_torchs_ops(options):
    model = f8.quantize_(build(), **options)
    program = exported(model).run_decompositions()
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} <= {
        "aten",
        "prims",
    }
    assert relative_error(program.module()(TOKENS[:1]), model(TOKENS[:1])) < 2e-3


def test_a_package_runs_without_this_library(tmp_path):
    model = f8.quantize_(build())
    f8.quantize_(model, activations=True, filter=lambda _, name: name == "1")
    header = " -include c10/util/Float8_e4m3fn.h" if torch.__version__ < "2.13" else ""
    quick = {"aot_inductor.compile_wrapper_opt_level": "O0" + header}  # see docs/inference.md
    package = str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(
        exported(model), package_path=package, inductor_configs=quick
    )
    torch.save(tokens := TOKENS.repeat(2, 1), tmp_path / "tokens.pt")
    subprocess.run([sys.executable, "-c", RUN, tmp_path], check=True, cwd=tmp_path)
    assert_close(torch.load(tmp_path / "out.pt"), model(tokens), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("block", [None, (1, None), (16, 16)])
def test_training_under_the_rounding_that_is_served(block, activations):
    inputs = f8.Cast(block=block and (1, block[1])) if activations else None
    recipe = f8.Recipe((inputs, f8.Cast(block=block)), None, None, fast_accum=False)
    model = f8.convert(llama(tied=False), recipe)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(3):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    trained = logits(model)
    assert relative_error(logits(f8.revert(model)), trained) > 0.01
    f8.quantize_(model, block, activations, lambda module, _: isinstance(module, nn.Linear))
    assert_close(logits(model), trained)


def test_a_mixture_trained_blockwise_is_served_with_tiles():
    model = f8.convert(qwen3_moe(hidden_size=256), "blockwise")
    trained = logits(model)
    assert relative_error(logits(f8.revert(model)), trained) > 0.01
    f8.quantize_(model, (128, 128), True, lambda module, _: not isinstance(module, nn.Embedding))
    assert_close(logits(model), trained)
