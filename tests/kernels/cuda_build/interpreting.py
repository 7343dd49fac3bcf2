"""Fixtures that run the Triton kernels in the interpreter, as on SM 8.0."""

import os
import re

import ml_dtypes
import numpy as np
import pytest
from triton.runtime import interpreter

from float8_scalar.kernels.checks import self_check
from float8_scalar.kernels.cuda import gpus, launching
from tests.kernels import cuda_rules


def permute(low, high, selectors):
    """PTX's `prmt`: a selector's top bit asks for the sign of its byte, eight times."""
    source, result = low.astype(np.uint64) | (high.astype(np.uint64) << 32), 0
    for place in range(4):
        selector = int(selectors[0]) >> 4 * place
        byte = (source >> 8 * (selector & 7)) & 0xFF
        result |= ((byte >> 7) * 0xFF if selector & 8 else byte) << 8 * place
    return result


def paired_fma(half):
    def fma(*words):
        x, y, z = (each.view(half).astype(np.float64) for each in words)
        return (x * y + z).astype(half).view(np.uint32)

    return fma


INSTRUCTIONS = {
    "mov.b32": np.copy,
    "and.b32": np.bitwise_and,
    "or.b32": np.bitwise_or,
    "add.u32": np.add,
    "shl.b32": np.left_shift,
    "prmt.b32": permute,
    "fma.rn.f16x2": paired_fma(np.float16),
    "fma.rn.bf16x2": paired_fma(ml_dtypes.bfloat16),
}


def run_ptx(text, codes):
    """The 16-bit results of assembly that takes four bytes in $2, and gives $0 and $1."""
    registers = {"$2": np.ascontiguousarray(codes).reshape(-1).view(np.uint32)}
    for name, operands in re.findall(r"^ *(\w[\w.]+) (.*);", text, re.MULTILINE):
        target, *sources = operands.split(", ")
        values = [
            np.full_like(registers["$2"], int(each, 0)) if each[0].isdigit() else registers[each]
            for each in sources
        ]
        registers[target] = INSTRUCTIONS[name](*values).astype(np.uint32)
    return np.stack([registers["$0"], registers["$1"]], 1).view(np.uint16).reshape(codes.shape)


def run_unpairing(text, pairs):
    """The float16 results of assembly that sorts the bytes of $1, and converts one half of them."""
    words = np.ascontiguousarray(pairs).reshape(-1).view(np.uint32)
    selectors = [int(re.search(r"prmt.b32 sorted, \$1, 0, (\w+);", text)[1], 0)]
    halves = permute(words, words * 0, selectors).astype(np.uint32).view(np.uint16).reshape(-1, 2)
    names = re.search(r"mov.b32 {(.*)}, sorted;", text)[1].split(", ")
    chosen = halves[:, names.index(re.search(r"cvt.rn.f16x2.e4m3x2 \$0, (\w+);", text)[1])]
    return chosen.copy().view(ml_dtypes.float8_e4m3fn).astype(np.float16).reshape(pairs.shape)


def approximate_reciprocal(x):
    """An ulp to either side, or none, which is as far as PTX allows. It flushes subnormals."""
    tiny = np.finfo(np.float32).tiny
    nearest = np.asarray(1 / np.where(np.abs(x) < tiny, x * 0, x))
    moved = np.asarray(nearest.view(np.int32) + x.view(np.int32) % 3 - 1, np.int32).view(np.float32)
    return np.where(
        np.abs(nearest) < tiny, nearest * 0, np.where(np.isfinite(nearest), moved, nearest)
    )


TYPES = {
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "fp32": np.float32,
}


@pytest.fixture(autouse=True)
def conversions(monkeypatch):
    """The interpreter's own are wrong for some values. These round and saturate as a GPU does."""

    def convert(data, source, target, rounding):
        wide, kind = (
            np.asarray(data).view(TYPES[source.name]).astype(np.float32),
            TYPES[target.name],
        )
        if target.is_fp8():
            limit = float(ml_dtypes.finfo(kind).max)
            return np.where(
                np.isnan(wide), np.uint8(0x7F), wide.clip(-limit, limit).astype(kind).view(np.uint8)
            )
        return wide.astype(kind)

    monkeypatch.setattr(interpreter, "_convert_float", convert)


@pytest.fixture(params=[80, 90], ids="sm{}".format)
def each_gpu(request, monkeypatch, launches):
    """SM 8.0 rounds with integers, and SM 9.0 with its own instructions."""
    cuda_rules.pretend(monkeypatch, gpus.nvidia(request.param))


@pytest.fixture(autouse=True)
def inline_assembly(monkeypatch):
    class Call:
        def __init__(self, text, constraints, values, types, is_pure, pack):
            self.dtype = types[0].scalar
            if text.startswith("rcp.approx.ftz"):
                self.bits = approximate_reciprocal(values[0].data)
            elif (constraints, pack) == ("=r,r", 2):
                self.bits = run_unpairing(text, values[0].data)
            else:
                assert (constraints, pack) == ("=r,=r,r", 4)
                self.bits = run_ptx(text, values[0].data)

        def get_result(self, index):
            data = self.bits.view(np.float16) if self.dtype.is_fp16() else self.bits
            return interpreter.TensorHandle(data, self.dtype)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_inline_asm", Call)


@pytest.fixture(autouse=True)
def loop_bounds(monkeypatch):
    """Triton 3.6's interpreter takes `int` of a 1-D array for them, which NumPy 2.4 refuses."""
    original = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)


@pytest.fixture(autouse=True)
def fused_multiply_add(monkeypatch):
    """The interpreter rounds the product. In float64 it is exact."""

    def fma(self, x, y, z):
        exact = x.data.astype(np.float64) * y.data + z.data
        return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_fma", fma)


@pytest.fixture(autouse=True)
def maxima(monkeypatch):
    """A GPU's `maxnum` and `minnum` pass over a NaN. Triton 3.6's interpreter returns it."""
    for name, op in (("create_maxnumf", np.fmax), ("create_minnumf", np.fmin)):
        monkeypatch.setattr(
            interpreter.InterpreterBuilder, name, lambda self, x, y, op=op: self.binary_op(x, y, op)
        )


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    assert os.environ.get("TRITON_INTERPRET") == "1"
    cuda_rules.pretend(monkeypatch, gpus.nvidia(80))
    names, launch = [], launching.launch

    def record(kernel, *arguments, **constants):
        names.append(kernel.fn.__name__)
        launch(kernel, *arguments, **constants)

    monkeypatch.setattr(launching, "launch", record)
    monkeypatch.setattr(launching, "autotune", lambda launcher, arguments: launcher.tiles[-1])
    yield names
    assert names and not any(self_check.faults.values())
