"""A repeated launch reaches the driver exactly as Triton's own would."""

import pytest
import torch
from torch.utils._pytree import tree_leaves
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

import float8_scalar as f8
from float8_scalar import kernels
from float8_scalar.cast import cast_on
from float8_scalar.kernels.cuda import launching
from float8_scalar.kernels.works.attention import attend
from float8_scalar.kernels.works.grouped import grouped_matmul
from tests.kernels import contract
from tests.kernels.cuda_build.check_compile import BF16, ROW, compiling_for, unset

LAUNCH = launching.launch
CAST = cast_on(contract.E4M3, None)


@pytest.fixture
def compared(monkeypatch):
    """Each launch runs through the cache and through Triton. Gives whether each was a repeat."""
    compiling_for(90, monkeypatch)
    sent, lookups, repeats, run = [], [], [], JITFunction.run

    def driver(built):
        return lambda *arguments: sent.append([built, *arguments[:6], *tree_leaves(arguments[9:])])

    def launch(kernel, device, programs, *arguments, **options):
        lookups.clear()
        LAUNCH(kernel, device, programs, *arguments, **options)
        repeats.append(not lookups)
        kernel[(programs,)](*arguments, **options)
        for ours, theirs in zip(*sent[-2:], strict=True):
            assert ours is theirs if isinstance(ours, torch.Tensor) else ours == theirs

    monkeypatch.setattr(CompiledKernel, "_init_handles", lambda built: None)
    monkeypatch.setattr(CompiledKernel, "run", property(driver))
    monkeypatch.setattr(JITFunction, "run", lambda *a, **k: lookups.append(1) or run(*a, **k))
    monkeypatch.setattr(launching, "_built", {})
    monkeypatch.setattr(launching, "launch", launch)
    return repeats


def optimizer_step():
    param = torch.nn.Parameter(torch.zeros(64, 256))
    param.grad = torch.zeros(64, 256)
    f8.optim.AdamW([param]).step()


WORKS = {
    "cast": lambda: kernels.prepare(unset((256, 256), BF16), CAST, CAST),
    "gemv": lambda: kernels.matmul(unset((1, 512), BF16), unset((64, 512), ROW).t(), BF16),
    "split_k": lambda: kernels.matmul(unset((7, 512), ROW), unset((64, 512), ROW).t(), BF16),
    "experts": lambda: grouped_matmul(
        unset((8, 256), BF16), unset((2, 64, 256), ROW), torch.tensor([3, 8]), BF16
    ),
    "attention": lambda: attend(*contract.random_attention(0)),
    "AdamW": optimizer_step,
}


@pytest.mark.filterwarnings("error:float8_scalar's")
@pytest.mark.parametrize("name", WORKS)
def test_a_second_launch_skips_the_lookup(compared, name):
    WORKS[name]()
    first = len(compared)
    WORKS[name]()
    assert first and compared == [False] * first + [True] * first


@pytest.mark.filterwarnings("error:float8_scalar's")
def test_an_input_at_another_alignment_gets_its_own_kernel(compared):
    memory = torch.empty(256 * 256 + 16, dtype=BF16)
    for start, is_repeat in ((0, False), (8, True), (1, False), (9, True), (0, True)):
        kernels.prepare(memory[start : start + 256 * 256].view(256, 256), CAST, CAST)
        assert compared[-1] == is_repeat
