"""Products on `torch._scaled_mm`, with the padding and layouts that it needs.

The right operand is transposed, so that both have the summed dimension last and one rule
prepares either.
"""

import torch
from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE
from float8_scalar.kernels import compat
from float8_scalar.kernels.cuda import paths
from float8_scalar.kernels.padding import pad, pad_scaled, round_up, trim
from float8_scalar.kernels.scaled import Path, Product, Scaled
from float8_scalar.kernels.scales import refine, spread


def aligned(x: Tensor) -> Tensor:
    """`x` with exactly row-major strides, also where a size is 1, and on a 16-byte boundary."""
    strides = (x.shape[1], 1) if x.ndim == 2 else (1,) * x.ndim
    if x.stride() != strides:
        return x.clone(memory_format=torch.contiguous_format)
    if x.storage_offset() * x.element_size() % 16 == 0:
        return x
    # Inductor would drop a clone that changes only the address.
    return pad(x.view(-1), (x.numel() + 1,)).narrow(0, 0, x.numel()).view(x.shape)


def swizzled(exponents: Tensor) -> Tensor:
    """MX scales in cuBLAS's order: tiles of 128 rows by 4, whose rows are interleaved by 32."""
    rows, columns = round_up(exponents.shape[0], 128), round_up(exponents.shape[1], 4)
    tiles = pad(exponents, (rows, columns)).reshape(rows // 128, 4, 32, columns // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).contiguous().view(-1).view(torch.float8_e8m0fnu)


def _scale_argument(path: Path, operand: Scaled, on_right: bool) -> Tensor:
    qdata, scale, grid = operand
    if path is paths.TENSORWISE:
        return aligned(scale.reshape(()))
    if path is paths.RESCALED:
        return scale.new_ones(())
    if path is paths.MX:
        return swizzled(scale)
    if path is paths.ROWWISE:
        per_row = aligned(refine(scale, qdata.shape, grid, (EACH, WHOLE)).reshape(-1))
        return per_row.view(1, -1) if on_right else per_row.view(-1, 1)
    scale = aligned(scale.t()).t() if grid and grid[0] == EACH else aligned(scale)
    return scale.t() if on_right else scale


def matmul(path: Path, product: Product) -> Tensor:
    a, right, dtype, bias, shape, fast_accum = product
    assert isinstance(a, Scaled) and isinstance(right, Scaled)
    b = right.t()
    in_blocks = path in (paths.BLOCKWISE, paths.MX)
    depth = round_up(a.qdata.shape[1], 32 if in_blocks else 16)
    a = pad_scaled(a, (round_up(a.qdata.shape[0], 16 if in_blocks else 1), depth))
    b = pad_scaled(b, (round_up(b.qdata.shape[0], 16), depth))
    fused_bias = None
    if bias is not None and dtype != torch.float32 and path in (paths.TENSORWISE, paths.ROWWISE):
        fused_bias, bias = aligned(pad(bias.to(dtype), b.qdata.shape[:1])), None
    out = compat.scaled_mm(
        aligned(a.qdata),
        aligned(b.qdata).t(),
        _scale_argument(path, a, on_right=False),
        _scale_argument(path, b, on_right=True),
        bias=fused_bias,
        out_dtype=torch.float32 if path is paths.RESCALED else dtype,
        use_fast_accum=fast_accum and not in_blocks,
    )
    if path is paths.RESCALED:
        for qdata, scale, grid in (a, b.t()):
            out = out * spread(scale, qdata.shape, grid)
    out = trim(out, shape)
    return (out if bias is None else out + bias).to(dtype).contiguous()
