"""The cast of a few tokens in one launch, with a scale for each or one for all, on Triton.

Measuring across programs takes three launches: to clear the maxima, to raise them, and to cast.
Here each program measures all that its scale covers by itself, from the cache. Blocks and given
scales take one launch of the other casts already.
"""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE, scale_shape
from float8_scalar.cast import SCALE_RULES
from float8_scalar.kernels.cuda import launching
from float8_scalar.kernels.cuda.cast_inputs import input_refusal
from float8_scalar.kernels.cuda.few_tokens import MAX_TOKENS
from float8_scalar.kernels.ids import FORMAT_IDS, RULE_IDS
from float8_scalar.kernels.padding import padded_shape
from float8_scalar.kernels.scaled import Prepared, Scaled
from float8_scalar.kernels.signatures import UNSUITED, OperandSignature

# One multiprocessor of an H100 reads this many halves from L2 in about 5 µs, the time of the two
# launches that it saves.
_MAX_MEASURED = 2**18


def refusal(signature: OperandSignature) -> str | None:
    cast, (rows, columns) = signature.along_rows, signature.shape
    if signature.tracer or signature.op or cast is None or signature.along_columns:
        return UNSUITED
    if cast.scaling not in SCALE_RULES or cast.grid not in (None, (EACH, WHOLE)):
        return UNSUITED
    measured = columns if cast.grid else rows * columns
    if rows > MAX_TOKENS or measured > _MAX_MEASURED or signature.strides[0][1] != 1:
        return UNSUITED
    return input_refusal(signature)


@lru_cache(maxsize=1024)
def bind(signature: OperandSignature) -> Callable[..., list[Prepared]]:
    assert signature.gpu is not None and signature.along_rows is not None
    dtype, grid = signature.along_rows.dtype, signature.along_rows.grid
    shape = padded_shape(signature.shape)
    constants = {
        "PER_ROW": grid is not None,
        "FORMAT": FORMAT_IDS[dtype],
        "NATIVE": signature.gpu.has_native_cast(dtype),
        "RULE": RULE_IDS[signature.along_rows.scaling],
        "TILE_R": 1 if grid else 4,
        "TILE_C": 4096,
        "num_warps": 16,
    } | launching.register_limit(signature.gpu, 128)
    kernel = launching.triton_kernel("triton_token_cast", "cast_tokens")
    sizes = *signature.shape, signature.strides[0][0], shape[1]
    scales, device, is_native = scale_shape(shape, grid), signature.device, constants["NATIVE"]
    strides, scale_strides = (shape[1], 1), (1,) * len(scales)

    def cast(x: Tensor, *_: object) -> list[Prepared]:
        qdata = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        scale = torch.empty_strided(scales, scale_strides, dtype=torch.float32, device=device)
        codes = qdata if is_native else qdata.view(torch.uint8)
        launching.launch(kernel, device, shape[0], x, codes, scale, *sizes, **constants)
        return [Prepared(Scaled(qdata, scale, grid), None, None)]

    return cast
