"""What layouts read and write: tensors that are described now and loaded when asked for."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import Block, grid_of
from float8_scalar.checkpoint.wrappers import named_layers
from float8_scalar.formats import HIGH_PRECISION
from float8_scalar.kernels import Scaled
from float8_scalar.kernels.scales import refine
from float8_scalar.nn.walk.layers import is_conv1d
from float8_scalar.nn.walk.stacks import routers, stacks_of
from float8_scalar.tensor import Float8Tensor, new, scaled

# An "own_linear" is a subclass of nn.Linear. "experts" are stacked as (experts, out, in).
# A "cache_scale" is no tensor of the model.
Role = Literal[
    "linear", "own_linear", "conv1d", "embedding", "experts", "transposed_experts", "cache_scale",
    "other",
]  # fmt: skip

_TABLES = ("emb", "wte", "wpe", "shared", "relative_attention_bias", "token")
_CONV1D = ("c_attn", "c_proj", "c_fc", "q_attn")


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype  # of the value
    load: Callable[[], Tensor]
    nbytes: int = 0  # in the files that it is read from
    format: torch.dtype | None = None  # of the bytes, for a float8 tensor
    block: Block = None
    activations: bool = False  # whether the layer of this weight quantizes its input
    input_scale: Callable[[], Tensor] | None = None  # the calibrated scale of that input
    same_as: str | None = None  # the earlier entry that this one is tied to
    role: Role = "other"
    pow2: bool = False  # whether the scales are powers of two
    alias: str | None = None  # its name in a transformers model, which may not be that in a file
    input_rule: str | None = None  # how dynamic input scales are chosen, if not as usual
    input_bound: float | None = None  # the magnitude at which the input is clipped
    obstacle: str | None = None  # what the files ask of the layer that none here does: "has ..."

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def weight_only(self) -> "Entry":
        return self._replace(
            activations=False, input_scale=None, input_rule=None, input_bound=None, obstacle=None
        )

    def load_as(self, device: torch.device | str | None, dtype: torch.dtype | None) -> Tensor:
        """`dtype` applies to floating-point values only."""
        t = self.load()
        return t.to(device=device, dtype=dtype if t.dtype in HIGH_PRECISION else None)


Entries = dict[str, Entry]


def regridded(t: Float8Tensor, block: Block) -> Float8Tensor:
    """The same bytes and values, with the scales repeated on blocks that lie inside `t`'s."""
    (qdata, scale, old), grid = scaled(t), grid_of(block, t.ndim)
    assert grid is not None
    scale = refine(scale, t.shape, old, grid).clone(memory_format=torch.contiguous_format)
    return new(Scaled(qdata.contiguous(), scale, grid), t.dtype, t._base_state.pow2)


def on_blocks(entry: Entry, block: Block) -> Entry:
    """`entry` with its scales repeated, unless it starts inside a block."""

    def repeated() -> Tensor:
        t = entry.load()
        assert isinstance(t, Float8Tensor)
        return t if any(t.block_offset) else regridded(t, block)

    return entry if entry.block == block else entry._replace(block=block, load=repeated)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Many entries set off full garbage collections, which walk all of torch and free nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def sibling(name: str, attribute: str) -> str:
    """The name of another attribute of the module that holds `name`."""
    return name[: name.rfind(".") + 1] + attribute


def roles_in(model: torch.nn.Module) -> dict[str, Role]:
    """By the name of each module's weight, and of each stack of experts."""
    roles: dict[str, Role] = {}
    attentions = (m for m in model.modules() if isinstance(m, torch.nn.MultiheadAttention))
    exempt = routers(model) | {attention.out_proj for attention in attentions}
    for name, module in named_layers(model):
        role: Role = "conv1d" if is_conv1d(module) else "other"
        if isinstance(module, torch.nn.Embedding):
            role = "embedding"
        elif isinstance(module, torch.nn.Linear) and module not in exempt:
            is_stock = getattr(module, "original_class", type(module)) is torch.nn.Linear
            role = "linear" if is_stock else "own_linear"
        roles[f"{name}.weight".lstrip(".")] = role
        for stack in stacks_of(module, name):
            role = "transposed_experts" if stack.transposed else "experts"
            roles[f"{name}.{stack.weight}".lstrip(".")] = role
    return roles


def guess_role(name: str, shape: tuple[int, ...]) -> Role:
    """For a tensor that comes without its model."""
    if len(shape) == 3 and "expert" in name and 1 not in shape[1:]:
        return "experts"
    if len(shape) != 2 or name != sibling(name, "weight"):
        return "other"
    layer = layer_of(name).rpartition(".")[2].lower()
    if any(word in layer for word in _TABLES):
        return "embedding"
    return "conv1d" if layer in _CONV1D else "linear"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
