"""A float8 linear layer in numpy and ml_dtypes, one block at a time."""

import ml_dtypes
import numpy as np
import torch


def rounded(matrix, cast):
    """`matrix`, whose rows are summed along, after the cast."""
    if cast is None:
        return matrix
    kind = getattr(ml_dtypes, str(cast.dtype).removeprefix("torch."))
    limit = np.float32(ml_dtypes.finfo(kind).max)
    height, width = (
        b or max(n, 1) for b, n in zip(cast.block or (None, None), matrix.shape, strict=True)
    )
    result = np.zeros_like(matrix)
    for i in range(0, matrix.shape[0], height):
        for j in range(0, matrix.shape[1], width):
            block = matrix[i : i + height, j : j + width]
            largest = np.abs(block).max() or np.float32(1)
            base = 16.0 if limit > 448 else 4.0
            scale = {
                "speculative": base
                ** np.ceil(np.log2(np.float64(largest / limit)) / np.log2(base)),
                "pow2": 2 ** np.ceil(np.log2(np.float64(largest / limit))),
                "mx": 2 ** (np.floor(np.log2(np.float64(largest))) - np.floor(np.log2(limit))),
                "fixed": float(cast.scale) if cast.scaling == "fixed" else None,
            }.get(cast.scaling, largest / limit)
            codes = np.clip(block / np.float32(scale), -limit, limit).astype(kind)
            result[i : i + height, j : j + width] = codes.astype("f") * np.float32(scale)
    return result


def linear(x, weight, grad, recipe):
    """The output, and the gradients of the input and the weight."""
    x, weight, grad = (t.detach().float().numpy() for t in (x, weight, grad))
    casts = recipe.casts
    used = rounded(weight, casts[1])
    again = used if recipe.recast_weight else weight
    pairs = [
        (rounded(x, casts[0]), used),
        (rounded(grad, casts[2]), rounded(again.T, casts[3])),
        (rounded(grad.T, casts[4]), rounded(x.T, casts[5])),
    ]
    return [torch.from_numpy(a.astype("d") @ b.astype("d").T).float() for a, b in pairs]
