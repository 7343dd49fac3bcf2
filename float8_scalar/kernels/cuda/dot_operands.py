"""What the products built on `triton_dot.py` share on the host: operands, and tiles for them."""

import math

import torch
from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE, Axis
from float8_scalar.kernels.cuda.gpus import Gpu
from float8_scalar.kernels.cuda.launching import register_limit
from float8_scalar.kernels.ids import DTYPE_IDS, FORMAT_IDS
from float8_scalar.kernels.scaled import Operand, Scaled
from float8_scalar.kernels.signatures import OperandMeta

_SHARED_MEMORY = 96 * 1024  # for the stages of a program's loads; SM 8.6 and 8.9 have 99 KB


def transposed(meta: OperandMeta) -> OperandMeta:
    """Of a matrix. The functions below take both operands with K last."""
    names = ("shape", "strides", "grid", "scale_shape", "scale_strides")
    return meta._replace(**{name: (each := getattr(meta, name)) and each[::-1] for name in names})


def _axes(meta: OperandMeta) -> tuple[Axis, ...]:
    return (meta.grid or (WHOLE, WHOLE))[-2:]


def block_k(meta: OperandMeta) -> int:
    return _axes(meta)[1][0] or 0


def refusal(a: OperandMeta, b: OperandMeta, dtype: torch.dtype) -> str | None:
    is_high_precision = a.scale_dtype is None
    wide = dtype, a.dtype if is_high_precision else dtype
    if torch.float64 in (a.scale_dtype, b.scale_dtype) or not set(wide) <= set(DTYPE_IDS):
        return "it has no float64"
    if is_high_precision and _axes(b) == (WHOLE, EACH):
        return None
    if any(block_k(each) % 32 or _axes(each)[1][1] for each in (a, b)):
        return "the blocks along K are not multiples of 32"
    return None


def is_native(gpu: Gpu, a: OperandMeta, b: OperandMeta) -> bool:
    """If not, the kernels take float8 data as bytes."""
    return all(gpu.has_native_upcast(x.dtype) for x in (a, b) if x.scale_dtype is not None)


def pointers(x: Operand, as_bytes: bool) -> tuple[Tensor | None, ...]:
    """An operand's data and scales."""
    if not isinstance(x, Scaled):
        return x, None
    return x[0].view(torch.uint8) if as_bytes else x[0], x[1]


def suits_tma(gpu: Gpu, codes: Tensor) -> bool:
    """Whether the tensor memory accelerator can copy tiles of this matrix, with K last. GPUs past
    SM 10 have one too, but too little shared memory for its stages."""
    is_aligned = codes.stride(1) == 1 and (codes.stride(0) | codes.data_ptr()) % 16 == 0
    return 90 <= gpu.sm < 110 and is_aligned and codes.stride(0) >= codes.shape[1]


def descriptor(codes: Tensor, rows: int, columns: int) -> object:
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(codes, [rows, columns])


def layout(meta: OperandMeta) -> tuple[int, ...]:
    (block, offset), _ = _axes(meta)
    across, along_k = (meta.scale_strides or (0, 0))[-2:]
    return *meta.strides[-2:], across if block else 0, along_k, block or 1, offset


def format_constants(gpu: Gpu, a: OperandMeta, b: OperandMeta) -> dict[str, int]:
    return {
        "A_FORMAT": -1 if a.scale_dtype is None else FORMAT_IDS[a.dtype],
        "A_BLOCK_K": block_k(a),
        "B_FORMAT": FORMAT_IDS[b.dtype],
        "B_BLOCK_K": block_k(b),
        "PTX": gpu.sm > 0,
    }


def tile_constants(gpu: Gpu, a: OperandMeta, b: OperandMeta, tokens: int) -> dict[str, int]:
    """Those of a kernel whose programs each multiply up to `tokens` rows of `a`.

    An H100 needs about 18 KB of loads in flight on each multiprocessor to fill its memory bus.
    Three stages of 64 x 128 weights are 24 KB. Every program reads its tokens again from L2, so
    more tokens take a wider tile. The limits keep the registers from spilling.
    """
    in_blocks = max(block_k(a), block_k(b)) > 1  # then there are two accumulators
    size = a.dtype.itemsize if a.scale_dtype is None or is_native(gpu, a, b) else 2
    is_roomy = gpu.sm >= 90 and size < 4
    longest = 32 if size == 4 else 64 if in_blocks or (size == 1 and gpu.sm == 89) else 128
    tile_m = min(max(16, 1 << (tokens - 1).bit_length()), longest)
    tile_n = 64 if tile_m <= 32 else 128
    tile_k = (
        32 if size == 4 else 64 if size * tile_m > 128 or (tile_m > 32 and not is_roomy) else 128
    )
    tile_k = math.gcd(tile_k, *(block for block in map(block_k, (a, b)) if block > 1))
    stage = tile_k * (tile_n + tile_m * size)
    constants = format_constants(gpu, a, b) | {"TILE_M": tile_m, "TILE_N": tile_n, "TILE_K": tile_k}
    stages = min(_SHARED_MEMORY // stage, 4 if tile_k > 32 else 6) if gpu.sm else 2
    constants |= {"num_warps": tile_n // 16, "num_stages": stages}
    constants["PROMOTE"] = gpu.sm == 89 or gpu.sm >= 120
    return constants | register_limit(gpu, 255)
