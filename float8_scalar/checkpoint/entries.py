"""What layouts read and write: tensors that are described now and loaded when asked for."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import Block
from float8_scalar.checkpoint.wrappers import named_layers
from float8_scalar.formats import HIGH_PRECISION
from float8_scalar.nn.layers import is_conv1d

Role = Literal["linear", "conv1d", "embedding", "other"]

_TABLES = ("emb", "wte", "wpe", "shared", "relative_attention_bias", "token")
_CONV1D = ("c_attn", "c_proj", "c_fc", "q_attn")


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype  # of the value
    load: Callable[[], Tensor]
    nbytes: int = 0  # in the files that it is read from
    encoding: torch.dtype | None = None  # of the bytes, for a float8 tensor
    block: Block = None
    activations: bool = False  # whether the layer of this weight quantises its input
    input_scale: Callable[[], Tensor] | None = None  # the calibrated scale of that input
    same_as: str | None = None  # the earlier entry that this one is tied to
    role: Role = "other"

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def load_as(self, device: torch.device | str | None, dtype: torch.dtype | None) -> Tensor:
        """`dtype` applies to floating-point values only."""
        t = self.load()
        return t.to(device=device, dtype=dtype if t.dtype in HIGH_PRECISION else None)


Entries = dict[str, Entry]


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
    """By the name of each module's weight."""
    roles: dict[str, Role] = {}
    for name, module in named_layers(model):
        role: Role = "conv1d" if is_conv1d(module) else "other"
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            role = "linear" if isinstance(module, torch.nn.Linear) else "embedding"
        roles[f"{name}.weight".lstrip(".")] = role
    return roles


def guess_role(name: str, shape: tuple[int, ...]) -> Role:
    """For a tensor that comes without its model."""
    if len(shape) != 2 or name != sibling(name, "weight"):
        return "other"
    layer = layer_of(name).rpartition(".")[2].lower()
    if any(word in layer for word in _TABLES):
        return "embedding"
    return "conv1d" if layer in _CONV1D else "linear"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
