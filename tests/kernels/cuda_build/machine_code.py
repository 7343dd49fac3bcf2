"""Counts the machine instructions of the Triton kernels, with no card.

Counts are static: one thread's code up to its last EXIT, which leaves out the functions that rare
inputs call. A budget is what a card's multiprocessors can issue while its memory moves the same
bytes. That is a ceiling, since the integer and conversion pipes are narrower.
"""

import re
import subprocess
import tempfile
from collections import Counter
from functools import partial
from typing import NamedTuple

import pytest
import torch
from triton import knobs

import float8_scalar as f8
from float8_scalar import kernels
from float8_scalar.cast import for_transpose
from float8_scalar.kernels.cuda import launching
from float8_scalar.kernels.cuda.tensor_casts import CAST, MEASURE, RECAST
from float8_scalar.kernels.works.grouped import grouped_matmul
from tests.kernels.cuda_build.check_compile import compiling_for, launch_with, unset

# Multiprocessors, the top clock in Hz, and the peak bandwidth in bytes a second.
CARDS = {90: (132, 1.98e9, 3.35e12), 100: (148, 1.965e9, 8e12)}
ISSUED = 4 * 32  # on each in a cycle: four schedulers, each one instruction for 32 threads
RECIPES = ("tensorwise", "speculative", "delayed", "rowwise", "blockwise", "mxfp8")


class Instruction(NamedTuple):
    address: int
    opcode: str
    rest: str


class Built(NamedTuple):
    constants: dict
    code: list[Instruction]
    spilled: int  # bytes


def disassembled(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        where = {"NVDISASM_PATH": knobs.nvidia.nvdisasm.path.rpartition("/")[0]}
        text = subprocess.check_output(command, text=True, env=where, stderr=subprocess.DEVNULL)
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z]\w*)(.*?);", text)
    code = [Instruction(int(at, 16), opcode, rest) for at, opcode, rest in lines if opcode != "NOP"]
    end = max(i for i, each in enumerate(code) if each.opcode == "EXIT")
    return code[: end + 1], int(re.search(r"STACK:(\d+)", text)[1])


def built(sm, work, every_tile=False):
    """Each kernel that `work` launches, with its first tile or with all."""
    found = []

    def launch(kernel, device, programs, *arguments, **constants):
        cubin = kernel.warmup(*arguments, grid=(programs,), **constants).asm["cubin"]
        found.append(Built(constants, *disassembled(cubin)))

    def autotune(launcher, arguments):
        for tile in launcher.tiles[1:] if every_tile else ():
            launch_with(tile, launcher, arguments)
        return launcher.tiles[0]

    with pytest.MonkeyPatch.context() as patch:
        compiling_for(sm, patch)
        patch.setattr(launching, "launch", launch)
        patch.setattr(launching, "autotune", autotune)
        work()
    return found


class Load(NamedTuple):
    """For one element."""

    name: str
    instructions: float
    budget: float
    kernel: Built


def _load(sm, name, kernel, elements, size):
    sms, clock, bandwidth = CARDS[sm]
    count = len(kernel.code) * 32 * kernel.constants["num_warps"] / elements
    return Load(name, count, size * sms * ISSUED * clock / bandwidth, kernel)


def cast_loads(sm, recipe, of_gradient=False, every_tile=False):
    """The passes of a recipe's cast of a bfloat16 matrix, to both layouts and to one."""
    named = f8.Recipe.named(recipe)
    cast, loads = (named.grad_input if of_gradient else named.output)[0], []
    state = kernels.CastState(kernels.new_guesses(1, "cpu")[0], torch.ones(()))
    x, width = torch.empty(2048, 4096, dtype=torch.bfloat16), cast.block and cast.block[1]
    for layouts, name in ((2, "both layouts"), (1, "rows")):
        work = partial(
            kernels.prepare, x, cast, for_transpose(cast) if layouts == 2 else None, state
        )
        for kernel in built(sm, work, every_tile):
            constants = kernel.constants
            stage = constants.get("STAGE", CAST if "SAME" in constants else MEASURE)
            size = 2 if stage == MEASURE else 2 + layouts * (1 + (4 / width if width else 0))
            if stage != RECAST and (stage, layouts) != (MEASURE, 1):  # one exits, one is a repeat
                elements = constants["TILE_R"] * constants["TILE_C"]
                loads.append(
                    _load(sm, "amax" if stage == MEASURE else name, kernel, elements, size)
                )
    return loads


def adamw_load(sm, dtype):
    is_coded = dtype.itemsize == 1  # then code and residual are two bytes, as is the gradient
    values = torch.zeros(256, 4096, dtype=torch.bfloat16 if is_coded else dtype)
    param = torch.nn.Parameter(f8.quantize(values, block=(1, None)) if is_coded else values)
    param.grad = torch.empty_like(param)
    (kernel,) = built(sm, f8.optim.AdamW([param]).step)
    blocks, width = kernel.constants["BLOCKS"], kernel.constants["WIDTH"]
    size = 3 * values.itemsize + 4 + 16 / width  # all but the gradient go both ways
    return _load(sm, str(dtype).removeprefix("torch."), kernel, blocks * width, size)


MMAS = {kind.format(width) for kind in ("{}GMMA", "UTC{}MMA", "{}MMA") for width in "HQ"}


def main_loop(code):
    """The shortest backward branch that spans a matrix instruction."""
    branches = (each for each in code if each.opcode == "BRA")
    spans = ((int(re.findall(r"0x\w+", each.rest)[-1], 16), each.address) for each in branches)
    loops = ([each for each in code if start <= each.address <= end] for start, end in spans)
    return min((loop for loop in loops if any(each.opcode in MMAS for each in loop)), key=len)


class Loop(NamedTuple):
    """The counts of one turn."""

    mmas: int
    others: int
    tma: int
    scalar_loads: int  # from global memory, which no stage of the pipeline has fetched
    float_adds: int
    kernel: Built


def product_loops(sm, name, x, w, tokens=2048):
    """For each tile of a product's kernel. `x` and `w` are as in `unset`."""

    def work():
        a, ends = unset((tokens, 4096), x), torch.zeros(4, dtype=torch.int32)
        with f8.use_kernels(name):
            if name == "triton_grouped":
                grouped_matmul(a, unset((4, 4096, 4096), w), ends, torch.bfloat16)
            else:
                kernels.matmul(a, unset((14336, 4096), w).t(), torch.bfloat16)

    for kernel in built(sm, work, every_tile=True):
        loop = main_loop(kernel.code)
        counts = Counter(each.opcode for each in loop)
        mmas, loads = sum(counts[op] for op in MMAS), (x.rest for x in loop if x.opcode == "LDG")
        scalars = sum(not re.search(r"\.(64|128)", rest.split()[0]) for rest in loads)
        yield Loop(mmas, len(loop) - mmas, counts["UTMALDG"], scalars, counts["FADD"], kernel)
