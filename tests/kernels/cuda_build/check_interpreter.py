"""Runs every Triton kernel on the CPU. `make test-cuda-build` sets TRITON_INTERPRET=1 for it.

`interpreting.py` mends the interpreter's arithmetic where it is not the hardware's.
"""

import pytest
import torch
from triton.runtime import interpreter

import float8_scalar as f8
from float8_scalar import kernels
from float8_scalar.blocks import grid_of
from float8_scalar.cast import cast_on, for_transpose, with_scale
from float8_scalar.formats import FORMATS
from float8_scalar.kernels import CastState, Computed, Scaled, computed, ids, reference, selection
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.computed import ACTIVATIONS, COMPACT_GRID
from float8_scalar.kernels.cuda import gpus, launching
from float8_scalar.kernels.entries import KERNELS
from float8_scalar.kernels.works import adamw
from tests.kernels import contract, cuda_rules
from tests.kernels.contract import BLOCKS, E4M3, E5M2, RECIPES, assert_identical, assert_product
from tests.kernels.cuda_build.interpreting import *  # noqa: F403

pytestmark = pytest.mark.filterwarnings(
    "error:float8_scalar's", "ignore:(invalid|overflow|divide).* encountered"
)
EXACT = (torch.float32, torch.float16)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.usefixtures("each_gpu")
def test_casts_match_ml_dtypes(dtype):
    for wide in EXACT:
        contract.check_every_code(kernels.dequantize, dtype, wide)
        contract.check_every_input(kernels.quantize, dtype, wide)


def test_any_shape_strides_and_grid_match_the_reference(monkeypatch):
    cuda_rules.assume_sound(monkeypatch)  # a probe of each would double the time
    for seed in range(120):
        x, cast = contract.random_cast(seed, EXACT)
        contract.check_cast(kernels.quantize, kernels.dequantize, x, cast)
        assert_identical(kernels.amax(x, cast.grid), reference.amax(x, cast.grid))


@pytest.mark.parametrize("block", [*BLOCKS, (256,), (256, 256)], ids=str)
def test_each_granularity_takes_the_fewest_passes(block, launches):
    x, cast = probes.values((300, 520), torch.float32), cast_on(E4M3, grid_of(block, 2))
    for view in (x, x.t(), x[:256, :512].contiguous()):
        contract.check_cast(kernels.quantize, kernels.dequantize, view, cast)
    launches.clear()
    kernels.dequantize(kernels.quantize(x, cast), x.dtype)
    measured = ["measure_blocks"] if block in (None, (None, 1), (256, 256)) else []
    assert launches == [*measured, "cast_blocks", "dequantize_blocks"]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.usefixtures("each_gpu")
def test_prepare_writes_both_padded_layouts_at_once(recipe, launches):
    x = probes.values((135, 250), torch.float32)
    for cast in dict.fromkeys(RECIPES[recipe]):
        given = with_scale(cast, probes.scales(x.shape, cast.grid))
        for pair in ((given, given), (given, cast), (cast, for_transpose(cast))):
            for view in (x.t().contiguous().t(), x):
                made = kernels.prepare(view, *pair)[:2]
                assert [each.qdata.stride() for each in made] == [(256, 1), (1, 144)]
                assert all(map(probes.identical, made, by_reference(x, *pair)))
        launches.clear()
        kernels.prepare(x, *pair)
        two_passes = {
            "tensorwise": ["cast_tensor"] * 2,
            "rowwise": ["measure_blocks", "cast_blocks"],
        }
        assert launches == two_passes.get(recipe, ["cast_blocks"])


def layouts_of(*arguments):
    return [layout for each in kernels.prepare_each(*arguments) for layout in each[:2]]


def by_reference(*arguments):
    with f8.use_kernels("reference"):
        return kernels.prepare(*arguments)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.usefixtures("each_gpu")
def test_the_corrected_reciprocal_gives_the_bytes_of_a_division(dtype):
    """Each value lies within two ulps of a tie, under scales from subnormal to huge."""
    codes = torch.arange(127, dtype=torch.uint8).view(dtype).float().nan_to_num(0, 0)
    ties = torch.cat([(codes[1:] + codes[:-1]) / 2, torch.tensor([0, 1e6])]).double()
    scale = (
        probes.normal((100, 1)).double() * 2 ** torch.linspace(-146, 126, 100)[:, None]
    ).float()
    scale[:3, 0] = torch.tensor([torch.nan, -torch.inf, 0.0])
    near = (ties * scale.nan_to_num(1, 1, 1)).float().view(torch.int32)
    x = torch.cat([near + ulps for ulps in range(-2, 3)], 1).view(torch.float32)
    for rule in (scale, "amax"):
        cast = cast_on(dtype, grid_of((1, None), 2), rule)
        contract.check_cast(kernels.quantize, kernels.dequantize, x, cast)


@pytest.fixture
def reads(monkeypatch):
    """Gives a function that counts the passes over its input that a cast makes."""
    loaded, load = [], interpreter.InterpreterBuilder.create_masked_load

    def counting(self, pointers, mask, *rest):
        loaded.append(mask.data.sum() if mask.data.size > 1 else 0)
        return load(self, pointers, mask, *rest)

    def passes(x, *arguments):
        loaded.clear()
        return kernels.prepare(x, *arguments), sum(loaded) / x.numel()

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", counting)
    return passes


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_a_speculative_cast_reads_once_if_its_guess_is_right(dtype, reads):
    x, cast = probes.values((135, 250), torch.float32), cast_on(dtype, None, "speculative")
    kernels.prepare(x, cast, cast, CastState(kernels.new_guesses(1, "cpu")[0]))
    state = CastState(kernels.new_guesses(1, "cpu")[0])
    for size, passes in ((1, 2), (1.001, 1), (300, 2), (300, 1), (1e-9, 2), (0, 2), (0, 1)):
        made, count = reads(x * size, cast, cast, state)
        assert all(map(probes.identical, made[:2], by_reference(x * size, cast, cast)))
        assert count == passes


@pytest.mark.parametrize("finite", [False, True])
@pytest.mark.usefixtures("each_gpu")
def test_a_delayed_cast_reads_once_if_it_has_a_history(finite, reads):
    x, cast = probes.values((135, 250), torch.float32), cast_on(E5M2, None, "delayed")
    x = x.nan_to_num(0, 0, 0) if finite else x
    kernels.prepare(x, cast, cast, CastState(margin=1))
    for past, passes in ((0.0, 2), (3.0, 1), (3e38, 1)):
        state = CastState(None, torch.tensor(past), 1)
        made, count = reads(x, cast, cast, state)
        assert all(map(probes.identical, made, by_reference(x, cast, cast, state)))
        assert count == passes and made.amax == (x.abs().max() if finite else torch.inf)


@pytest.mark.parametrize(
    ("recipe", "activation"), list(zip([*RECIPES, "speculative"], ACTIVATIONS * 2, strict=False))
)
def test_fused_casts_are_within_one_code(recipe, activation, monkeypatch):
    def in_float64(function):
        return lambda *each: function(*(x.double() for x in each[:-1]), each[-1]).float()

    # torch's float32 erf depends on the processor, and e5m2 resolves its error in GELU's tail.
    for name in ("activate", "activation_backward"):
        monkeypatch.setattr(computed, name, in_float64(getattr(computed, name)))
    cast = RECIPES.get(recipe, [cast_on(E5M2, None, "speculative")])[0]
    both, grad = 3 * probes.normal((20, 512)), probes.normal((20, 256), 1)
    both[3, 5] = torch.nan
    gate, up = both.chunk(2, 1)
    small = [reference.quantize(each, cast_on(E4M3, COMPACT_GRID)) for each in (gate, up)]
    for x in (
        Computed(gate[:, :200], up[:, :200], activation),
        Computed(gate, up, activation, grad),
        Computed(*small, activation, grad),
    ):
        if recipe == "blockwise" and x.grad is not None:  # its tiles fit only on SM 9.0
            cast = cast_on(E4M3, grid_of((1, 64), 2))
        states = map(CastState, torch.zeros(1 if x.grad is None else 2, 4))
        arguments = x, cast, for_transpose(cast), *states
        layouts_of(*arguments)
        with f8.use_kernels() as ran:
            made = layouts_of(*arguments)
        with f8.use_kernels("reference"):
            wanted = layouts_of(*arguments)
        assert len(ran) == 1 and ran["operand cast"].pop().startswith("triton")
        for actual, expected in zip(made, wanted, strict=True):
            assert probes.within_one_code(actual, expected)
            flipped = actual.qdata.float().nan_to_num() != expected.qdata.float().nan_to_num()
            assert flipped.float().mean() < 1e-3


@pytest.mark.parametrize("dtype", EXACT, ids=str)
@pytest.mark.usefixtures("each_gpu")
def test_adamw_follows_the_reference_over_many_tensors_in_a_launch(dtype, launches):
    shapes = [(3 + i, 256 + 16 * i) for i in range(10)] + [(0, 4), (), (3, 200), (8, 20, 3, 3)]

    def stepped(kernel):
        params = [torch.nn.Parameter(probes.normal(shape).to(dtype)) for shape in shapes]
        optimizer = f8.optim.AdamW(params, lr=0.01)
        for step, name in enumerate(("reference", kernel)):
            for i, param in enumerate(params):
                param.grad = probes.normal(param.shape, i + step).to(dtype) if i or step else None
            for param in params[1:4]:  # wide blocks, and subnormal numbers of float16
                param.grad[1:] *= 2.0**-10
                param.grad[1, 5 + step] = 2.0**15
                param.data[0] *= 2.0**-20
            if dtype == torch.float32:  # their squares vanish, or overflow
                params[5].grad[0], params[6].grad[0] = params[5].grad[0] * 1e-25, 1e25
            with f8.use_kernels(name):
                optimizer.step()
        moments = [[optimizer.state[p][n] for n in ("exp_avg", "exp_avg_rms")] for p in params]
        parts = [[x for t in pair for x in (t.qdata, t.scale)] for pair in moments]
        slots = [adamw.Slot(p.detach(), p.grad, *x) for p, x in zip(params, parts, strict=True)]
        return [slot for slot in slots if slot.param.numel()]

    stepped("triton_adamw")
    launches.clear()
    signature = adamw.AdamWSignature(None, None, None, dtype, dtype, True)
    assert adamw.ADAMW.agree(signature, stepped("triton_adamw"), stepped("reference"))
    assert launches == ["adamw_blocks"] * 3


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("sizes", [(7, 40, 50), (150, 200, 130)], ids=str)
def test_the_three_products_of_a_linear_layer(recipe, sizes, launches):
    contract.check_linear(kernels, recipe, sizes, torch.float32)
    assert launches.count("product_tiles" if min(sizes) > 128 else "split_k") >= 3


def test_float8_operands_on_tensor_cores(monkeypatch):
    cuda_rules.pretend(monkeypatch, gpus.nvidia(89))
    a = probes.quantized((1200, 100), E5M2, grid_of((1, 32), 2), 1)
    b = probes.quantized((140, 100), E4M3, grid_of((128, 128), 2), 2).t()
    assert_product(kernels.matmul(a, b, torch.float32), a, b, torch.float32)


@pytest.mark.parametrize(
    "blocks",
    [((1, 128), (128, 128)), ((1, 128),) * 2, ((1, 32),) * 2, (None, (1, None)), ((5, 64), None)],
    ids=str,
)
def test_products_whose_tiles_are_copied_by_tma(blocks, monkeypatch):
    cuda_rules.pretend(monkeypatch, gpus.nvidia(90))
    if blocks[0] == blocks[1]:  # these take the other tile
        monkeypatch.setattr(launching, "LARGE", 0)
    a, b = (
        probes.quantized((n, 272), E4M3, grid_of(x, 2), n)
        for n, x in zip((300, 200), blocks, strict=True)
    )
    with f8.use_kernels("triton"):
        assert_product(kernels.matmul(a, b.t(), torch.float32), a, b.t(), torch.float32)


def test_the_scale_is_that_of_a_division_for_mantissas_of_every_kind():
    """Those of the lowest octaves too, where the quotient is subnormal."""
    for dtype, exponent in ((E4M3, 127), (E5M2, 9), (torch.float8_e4m3fnuz, 254), (E4M3, 9)):
        x = (torch.arange(0, 2**23, 523, dtype=torch.int32) + (exponent << 23)).view(torch.float32)
        cast = cast_on(dtype, grid_of((1,), 1))
        assert_identical(kernels.quantize(x, cast).scale, reference.quantize(x, cast).scale)


def test_strides_beyond_32_bits():
    storage = torch.empty(2**31 + 64, dtype=torch.uint8).view(E4M3)
    qdata = storage.as_strided((3, 64), (2**30, 1)).copy_(probes.normal((3, 64)))
    scaled = Scaled(qdata, torch.tensor(2.0), None)
    assert_identical(kernels.dequantize(scaled, torch.float32), qdata.float() * 2)


def test_a_wrong_kernel_warns_and_the_reference_stands_in(monkeypatch):
    x, cast = probes.normal((5, 64)), RECIPES["mxfp8"][0]
    with monkeypatch.context() as patch:
        cuda_rules.forget(patch)
        patch.setitem(ids.RULE_IDS, "mx", 0)
        with pytest.warns(RuntimeWarning, match="does not match the reference"):
            actual = kernels.quantize(x, cast)
    assert probes.identical(actual, reference.quantize(x, cast))


@pytest.mark.parametrize("is_regular", [True, False])
@pytest.mark.parametrize("width", [0, 32, 128])
@pytest.mark.usefixtures("each_gpu")
def test_adamw_on_float8_weights(is_regular, width):
    cpu = torch.device("cpu")
    kinds = torch.float8_e4m3fn, torch.bfloat16, is_regular, width
    signature = adamw.AdamWSignature(cpu, gpus.gpu_at(cpu), None, *kinds)
    kernel = next(each for each in KERNELS if each.name == "triton_adamw")
    assert selection._matches(adamw.ADAMW, kernel, signature)
