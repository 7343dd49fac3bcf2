"""Each export is computed by vLLM as it is here, or was refused before anything was written.

transformers may skip the rounding of inputs or refuse a folder, but may not misread it.
`make test-readers` installs vLLM and runs this.
"""

import copy
import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn

import float8_scalar as f8
from float8_scalar.cli import main
from float8_scalar.integrations.transformers import from_pretrained
from tests.checkpoint.published import FP8, ROWS, TILE, pairs, published
from tests.checkpoint.wide_families import WIDE_FAMILIES, wide, wide_deepseek, wide_moe
from tests.integrations.huggingface.families import FAMILIES, IDS, output, typical_error
from tests.models import decoded
from tests.support import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CT = "compressed-tensors"
NOT_IN_VLLM = ("t5", "vit")  # it cannot run these in any precision
BLOCKS = {
    "tensor": None,
    "row": (1, None),
    "rows": (16, None),
    "column": (None, 1),
    "tile": TILE,
    "tall": (256, 128),
    "large": (256, 256),
    "small": (64, 64),
    "run": (1, 128),
    "mx": (1, 32),
}
INPUTS = {"plain": False, "dynamic": True, "static": "static"}
# What must be written of nn.Linear layers, of which GPT-2 has none. All else must be refused.
SERVED = {
    (CT, block, mode)
    for mode, blocks in {
        "plain": ("tensor", "row", "rows", "tile", "tall", "large"),
        "dynamic": ("row", "rows", "tile", "tall", "mx"),
        "static": ("tensor", "row", "rows"),
    }.items()
    for block in blocks
} | {("fp8", "tile", "dynamic"), ("fp8", "tall", "dynamic")}
# A last bit can flip the code of an input, and that flips more in each later layer, so the models
# are shallow. The smallest known misreading, of experts whose inputs only vLLM rounds, is 1e-2.
EXACT, ONE_CODE = 1e-5, 5e-3


@pytest.fixture(scope="module")
def vllm():
    command = [sys.executable, Path(__file__).with_name("run_vllm.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:

        def logits(folder):
            print(folder, file=run.stdin, flush=True)
            answer = json.loads(run.stdout.readline())
            assert "logits" in answer, answer["refused"]
            return torch.tensor([answer["logits"]])

        yield logits


@torch.no_grad()
def text_logits(model):
    return model(input_ids=IDS).logits


@cache
def plain_model(family):
    return WIDE_FAMILIES[family]()


def no_tables(module, name):
    is_head = name.endswith(("lm_head", "classifier")) or "predictions" in name
    return not isinstance(module, nn.Embedding) and not is_head


def linear_layers(module, name):
    return isinstance(module, nn.Linear) and no_tables(module, name)


FILTERS = {"linear": linear_layers, "experts": no_tables, "all": lambda *_: True}
MIXTURES = (
    "qwen3_moe",
    "mixtral",
    "deepseek_v3",
    "gpt_oss",
    "llama4",
    "granite_moe",
    "jetmoe",
    "dbrx",
)
CHOICES = [
    *((family, "linear", block) for family in WIDE_FAMILIES for block in BLOCKS),
    *((family, "experts", block) for family in MIXTURES for block in BLOCKS),
    *((family, "all", block) for family in WIDE_FAMILIES for block in ("row", "tile")),
]


def rounds_inputs(model):
    return any(getattr(module, "activations", False) for module in model.modules())


def check(vllm, family, plain, model, folder):
    limit = ONE_CODE if rounds_inputs(model) else EXACT
    if family not in NOT_IN_VLLM:
        assert relative_error(vllm(folder), text_logits(model)) < limit
    ours = from_pretrained(folder, dtype=torch.float32)
    assert relative_error(output(ours), output(model)) < limit
    try:
        theirs, found = type(plain).from_pretrained(folder, output_loading_info=True)
        got = output(theirs).float()
    except (RuntimeError, ValueError):
        assert rounds_inputs(model), "transformers reads every weight-only export"
        return
    assert not found["missing_keys"] and not found["unexpected_keys"]
    unrounded = output(decoded(plain, model))
    # It may round the inputs of some layers only, which is no further off than rounding none.
    slack = 1.5 * relative_error(unrounded, output(model))
    if theirs.dtype == torch.bfloat16:  # as it reads MX; that may send a token to another expert
        assert typical_error(got, unrounded) < 0.02 + slack
    else:
        assert relative_error(got, unrounded) < EXACT + slack


def test_every_family_is_here():
    assert WIDE_FAMILIES.keys() == FAMILIES.keys() - {"flux"}


@pytest.mark.parametrize("family", [f for f in WIDE_FAMILIES if f not in NOT_IN_VLLM])
def test_the_stand_ins_compute_a_plain_model(vllm, family, tmp_path):
    plain_model(family).save_pretrained(tmp_path)
    assert relative_error(vllm(tmp_path), text_logits(plain_model(family))) < EXACT


@pytest.mark.parametrize("mode", INPUTS)
@pytest.mark.parametrize("layout", [CT, "fp8"])
@pytest.mark.parametrize(("family", "filter", "block"), CHOICES)
def test_save(vllm, family, filter, layout, block, mode, tmp_path, record_property):
    plain, folder = plain_model(family), tmp_path / "out"
    model = copy.deepcopy(plain).to(torch.bfloat16 if block == "mx" else torch.float32)
    options = {"scale": "mx"} if block == "mx" else {}
    options |= {"calibrate": output} if mode == "static" else {}
    f8.quantize_(model, BLOCKS[block], INPUTS[mode], FILTERS[filter], **options)
    try:
        f8.save(model, folder, layout)
    except ValueError as error:
        record_property("outcome", "refused")
        assert '"native"' in str(error) and not any(tmp_path.iterdir())
        is_excused = filter != "linear" or family == "gpt2" or "fused layers again" in str(error)
        is_excused |= family == "llama4" and "reorders the scales" in str(error)
        assert is_excused or (layout, block, mode) not in SERVED, error
        return
    record_property("outcome", "served")
    assert (layout, block, mode) in SERVED
    if block == "mx":  # buffers such as rotary frequencies were rounded with the model
        f8.load(tmp_path / "out", into=(model := copy.deepcopy(plain)))
    check(vllm, family, plain, model, folder)


@pytest.mark.parametrize(
    "flags", ["", "--activations", "--format fp8", "--block 128x128", "--skip q_proj --activations"]
)
@pytest.mark.parametrize("family", [f for f in WIDE_FAMILIES if f != "gpt2"])
def test_the_command_line(vllm, family, flags, tmp_path):
    (plain := plain_model(family)).save_pretrained(tmp_path / "in")
    if not any("q_proj" in name for name in plain.state_dict()):
        flags = flags.replace("--skip q_proj", "--scale pow2")
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "out"), *flags.split()]) == 0
    f8.load(tmp_path / "out", into=(model := copy.deepcopy(plain)))
    assert 0 < relative_error(output(model), output(plain)) < 0.2
    check(vllm, family, plain, model, tmp_path / "out")


@pytest.mark.parametrize(
    "flags", ["--format fp8", "--block 128x128", "--block 128x128 --activations"]
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: wide(intermediate_size=192),
        lambda: wide(hidden_size=192),
        lambda: wide(num_attention_heads=4, num_key_value_heads=1),
        lambda: wide("Phi3", num_attention_heads=4, num_key_value_heads=1),
        lambda: wide("Phi3", num_attention_heads=4, num_key_value_heads=2),
        lambda: wide("Phi3", intermediate_size=192),
        lambda: wide_moe(moe_intermediate_size=192),
        lambda: wide_deepseek(qk_rope_head_dim=32),
    ],
)
def test_ragged_blocks(vllm, make, flags, tmp_path):
    (plain := make()).save_pretrained(tmp_path / "in")
    if main(["quantize", str(tmp_path / "in"), str(tmp_path / "out"), *flags.split()]):
        assert plain.config.hidden_size == 192 and not (tmp_path / "out").exists()
        return
    f8.load(tmp_path / "out", into=(model := copy.deepcopy(plain)))
    check(vllm, "", plain, model, tmp_path / "out")


@pytest.mark.parametrize("flags", ["", "--activations", "--format fp8"])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3", "llama4"])
def test_the_command_line_skips_experts(vllm, family, flags, tmp_path):
    (plain := plain_model(family)).save_pretrained(tmp_path / "in")
    paths = str(tmp_path / "in"), str(tmp_path / "out")
    assert main(["quantize", *paths, "--skip", "experts", *flags.split()]) == 0
    f8.load(tmp_path / "out", into=(model := copy.deepcopy(plain)))
    check(vllm, family, plain, model, tmp_path / "out")


@pytest.mark.parametrize("layout", [CT, "fp8"])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3"])
def test_the_experts_of_one_layer_are_left_out(vllm, family, layout, tmp_path):
    more = {"first_k_dense_replace": 0} if family == "deepseek_v3" else {}
    plain = WIDE_FAMILIES[family](num_hidden_layers=2, **more)
    model = copy.deepcopy(plain)
    f8.quantize_(model, TILE, True, lambda m, name: no_tables(m, name) and "0.mlp" not in name)
    f8.save(model, tmp_path, layout)
    check(vllm, family, plain, model, tmp_path)


def test_layers_with_different_schemes(vllm, tmp_path):
    model = f8.quantize_(wide_moe(), TILE, True, lambda _, name: name.endswith("experts"))
    f8.quantize_(model, filter=linear_layers)
    f8.save(model, tmp_path, CT)
    check(vllm, "", wide_moe(), model, tmp_path)


def test_ue8m0(vllm, tmp_path):
    plain = wide()
    tensors = pairs(plain.state_dict(), TILE, "_scale_inv", pow2=True)
    model = from_pretrained(
        published(tmp_path / "in", plain, tensors, FP8 | {"scale_fmt": "ue8m0"})
    )
    assert relative_error(vllm(tmp_path / "in"), text_logits(model)) < ONE_CODE
    f8.save(model, tmp_path / "out", "fp8")
    check(vllm, "", plain, model, tmp_path / "out")


def test_a_config_that_is_left_over_from_the_source(vllm, tmp_path):
    plain = wide()
    source = published(tmp_path / "in", plain, pairs(plain.state_dict(), (1, None)), ROWS)
    model = type(plain)(type(plain.config).from_pretrained(source)).eval()
    f8.load(source, into=model)
    model.save_pretrained(tmp_path / "out")
    assert relative_error(vllm(tmp_path / "out"), text_logits(plain)) < EXACT


@pytest.mark.parametrize(("family", "activations"), [("llama", False), ("qwen3_moe", True)])
def test_an_export_made_with_gptq(vllm, family, activations, tmp_path):
    model, nearest = (copy.deepcopy(plain_model(family)) for _ in range(2))
    text = torch.randint(int(IDS.max()), (32, 32), generator=torch.Generator().manual_seed(0))
    f8.quantize_(model, activations=activations, rounding="gptq", calibrate=lambda m: m(text))
    f8.save(model, tmp_path, CT)
    expected, apart = text_logits(model), ONE_CODE if activations else EXACT
    assert typical_error(vllm(tmp_path), expected) < apart
    assert (
        typical_error(text_logits(f8.quantize_(nearest, activations=activations)), expected) > apart
    )
