import random
from types import SimpleNamespace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from float8_scalar import kernels
from float8_scalar.blocks import grid_of
from float8_scalar.cast import cast_on
from float8_scalar.formats import FORMATS
from float8_scalar.kernels import Scaled, layout, reference
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.cpu import extension
from float8_scalar.kernels.works import casts
from tests.kernels import contract
from tests.kernels.contract import BLOCKS, DTYPES, E4M3, assert_identical

THROUGH_OPS = SimpleNamespace(
    amax=casts.AMAX.as_op, quantize=casts.CAST.as_op, dequantize=casts.DEQUANTIZE.as_op
)


@pytest.fixture(params=["reference", "vector", "portable", "custom ops", "custom ops unbuilt"])
def backend(request, monkeypatch):
    native = extension.native
    assert native is not None, "build the C extension first: pip install --editable ."
    if request.param in ("reference", "custom ops unbuilt"):
        monkeypatch.setattr(extension, "native", None)
    native.limit_instructions(0 if request.param == "portable" else 9)
    yield THROUGH_OPS if "custom" in request.param else kernels
    native.limit_instructions(9)


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_casts_match_ml_dtypes(backend, dtype):
    for wide in DTYPES:
        contract.check_every_code(backend.dequantize, dtype, wide)
        contract.check_every_input(backend.quantize, dtype, wide)


def test_any_shape_strides_and_grid_match_the_reference(backend):
    for seed in range(300):
        x, cast = contract.random_cast(seed)
        contract.check_cast(backend.quantize, backend.dequantize, x, cast)
        assert_identical(backend.amax(x, cast.grid), reference.amax(x, cast.grid))


def test_decoding_with_offsets_matches_the_reference(backend):
    for seed in range(300):
        rng = random.Random(seed)
        scaled, dtype = contract.random_scaled(rng, contract.random_shape(rng)), rng.choice(DTYPES)
        assert_identical(backend.dequantize(scaled, dtype), reference.dequantize(scaled, dtype))


@pytest.mark.parametrize("block", [*BLOCKS, (300, 9000), (2, 3)], ids=str)
def test_many_tiles_on_many_threads(block, three_threads):
    for shape in ((521, 301), (17, 17001)):
        x = probes.values(shape, torch.float32)
        contract.check_cast(
            kernels.quantize, kernels.dequantize, x, cast_on(E4M3, grid_of(block, 2))
        )


def test_the_scale_rules_have_their_stated_values(backend):
    x = torch.tensor([[1000.0, -3.0], [0.0, 0.0], [float("inf"), 448.0]])
    tiny = torch.finfo().tiny
    for rule, top in (("amax", 1000 / 448), ("pow2", 4.0), ("mx", 2.0), ("speculative", 4.0)):
        scale = backend.quantize(x, cast_on(E4M3, grid_of((1, None), 2), rule)).scale
        assert_identical(scale, torch.tensor([[top], [tiny], [1.0]]))


def test_results_keep_the_layout_of_their_input(backend):
    x = probes.normal((6, 40, 5)).permute(2, 0, 1)
    scaled = backend.quantize(x, cast_on(E4M3, grid_of((1, 32), 3)))
    assert scaled.qdata.stride() == backend.dequantize(scaled, torch.float32).stride() == x.stride()


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_empty_and_float64_tensors(backend, block):
    cast = cast_on(E4M3, grid_of(block, 2))
    for x in (torch.empty(0, 40), torch.empty(40, 0), probes.values((3, 40), torch.float64)):
        contract.check_cast(backend.quantize, backend.dequantize, x, cast)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_a_cast_allocates_no_high_precision_temporary(block):
    x = probes.normal((512, 1024))
    for view in (x, x.t(), x[:, :1000]):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
            kernels.quantize(view, cast_on(E4M3, grid_of(block, 2)))
        allocated = sum(max(0, event.self_cpu_memory_usage) for event in record.events())
        assert view.numel() <= allocated < 1.3 * view.numel()


def test_strides_beyond_32_bits():
    # Only the touched pages of this storage are ever mapped.
    storage = torch.empty(2**31 + 64, dtype=torch.uint8).view(E4M3)
    qdata = storage.as_strided((2, 64), (2**31, 1)).copy_(probes.normal((2, 64)))
    scaled, x = Scaled(qdata, torch.tensor(2.0), None), probes.normal((1, 64))
    assert_identical(kernels.dequantize(scaled, torch.float32), qdata.float() * 2)
    contract.assert_product(kernels.matmul(x, scaled.t(), x.dtype), x, scaled.t(), x.dtype)


def test_bad_arguments_raise_before_memory_is_touched(backend):
    x, rows = torch.ones(4, 64), grid_of((1, None), 2)
    with pytest.raises(ValueError, match=r"needs \(4, 1\)"):
        backend.quantize(x, cast_on(E4M3, rows, torch.ones(3, 1)))
    with pytest.raises(ValueError, match=r"needs \(4, 1\)"):
        backend.dequantize(Scaled(x.to(E4M3), torch.ones(()), rows), torch.float32)
    with pytest.raises(ValueError, match="one axis for each dimension"):
        backend.amax(x[0], rows)
    with pytest.raises(ValueError, match="accepted are amax, pow2, mx"):
        backend.quantize(x, cast_on(E4M3, rows, "max"))
    with pytest.raises(TypeError, match="accepted are"):
        backend.quantize(x, cast_on(torch.int8, rows))


def test_a_freed_storage_raises():
    x = torch.ones(4, 64)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        kernels.quantize(x, cast_on(E4M3, None))


def test_a_lazily_negated_tensor_keeps_its_sign():
    x = torch.complex(torch.ones(1), torch.ones(1)).conj().imag
    assert kernels.quantize(x, cast_on(E4M3, None)).qdata.float().item() == -448


def test_the_extension_rejects_nonsense():
    with pytest.raises(ValueError, match="number of arguments"):
        extension.native.cast(1)
    with pytest.raises(ValueError, match="must be positive"):
        extension.native.cast(*[0] * 17)
    with pytest.raises(ValueError, match="negative"):
        extension.native.product(*[-1] * 25)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_every_code_decodes_alike_under_any_scale(dtype):
    scale = probes.normal((400, 1)) * 2.0 ** torch.linspace(-149, 126, 400)[:, None]
    scale[:3, 0] = torch.tensor([float("nan"), float("inf"), 0.0])
    scaled = Scaled(probes.codes((400, 300), dtype, None).qdata, scale, grid_of((1, None), 2))
    for wide in DTYPES:
        assert_identical(kernels.dequantize(scaled, wide), reference.dequantize(scaled, wide))


def test_a_folding_knows_the_layout_of_empty_like():
    for seed in range(2000):
        rng = random.Random(seed)
        x = contract.random_view(rng, torch.empty, contract.random_shape(rng))
        assert layout.fold(x.shape, x.stride(), None).result_strides == torch.empty_like(x).stride()
