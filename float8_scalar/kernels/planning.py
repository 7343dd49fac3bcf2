"""Which kernel a product takes, and whether float8 is worth it."""

import torch

from float8_scalar.kernels.cpu import products as cpu_products
from float8_scalar.kernels.cuda import cards, paths
from float8_scalar.kernels.padding import round_up
from float8_scalar.kernels.scaled import Encoding, Path

# Per token, float8 saves time in proportion to in * out, and casts cost in proportion to in + out.
# An H100's rates put the break-even ratio near 600; the rest allows for weights and launches.
_BREAK_EVEN = 1024


def plan(
    x: Encoding | None,
    weight: Encoding | None,
    rows: int,
    depth: int,
    dtype: torch.dtype,
    device: torch.device | str,
    capability: tuple[int, int] | None = None,
) -> Path:
    """The path of `x @ weight.t()` for an `x` of shape (rows, depth) and a result of `dtype`.

    Both encodings have the summed dimension last; None stands for a plain matrix. `capability`,
    such as (9, 0), asks about an NVIDIA card that need not be present.
    """
    device = torch.device(device)
    if capability is not None:
        card = cards.nvidia(10 * capability[0] + capability[1])
    elif device.type == "cuda":
        current = torch.cuda.current_device() if torch.cuda.is_available() else 0
        card = cards.card_at(current if device.index is None else device.index)
    elif device.type == "cpu":
        return cpu_products.choose(rows, weight is not None, dtype)
    else:
        return Path("decode", f"there are no float8 kernels for {device.type} devices")
    return next(paths.candidates(x, weight, rows, round_up(depth, 16), dtype, card))


def worth_float8(in_features: int, out_features: int) -> bool:
    """Whether a linear layer is large enough to train faster in float8 on a GPU. An estimate."""
    return in_features * out_features >= _BREAK_EVEN * (in_features + out_features) > 0
