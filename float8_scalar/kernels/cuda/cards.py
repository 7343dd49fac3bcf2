"""What a GPU can do."""

import importlib.util
import sys
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

OCP_FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2)
_AMD_FORMATS = {"gfx942": (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz), "gfx950": OCP_FORMATS}


class Card(NamedTuple):
    name: str
    sm: int  # 90 for compute capability 9.0; 0 for a card that is not NVIDIA's
    formats: tuple[torch.dtype, ...]  # those that its tensor cores multiply
    cuda: tuple[int, int]  # the toolkit that torch was built with
    triton: bool
    cutlass: bool = True  # whether torch's rowwise and grouped kernels are safe to call

    def names(self, dtype: torch.dtype) -> bool:
        """Whether Triton has a type for this format here. Torch 2.11's Inductor assumes so."""
        return self.sm == 0 or dtype == torch.float8_e5m2 or self.reads(dtype)

    def reads(self, dtype: torch.dtype) -> bool:
        """Whether Triton may decode and multiply this format with the card's instructions."""
        return self.sm >= 89 and dtype in OCP_FORMATS

    def rounds(self, dtype: torch.dtype) -> bool:
        """The same for encoding. On SM 8.9 Triton goes by way of float16, and so rounds twice."""
        return self.sm >= 90 and dtype in OCP_FORMATS


def _cutlass_is_safe(sm: int, cuda: tuple[int, int]) -> bool:
    """No probe can find these faults, as they end the CUDA context or need a race to show."""
    if sys.platform == "win32":  # its builds leave the kernels out
        return False
    if sm == 89:  # older ones clear their barriers on the default stream, and so hang on any other
        return torch.__version__ >= "2.12"
    # Each card needs a build for exactly its architecture; the code for a relative aborts.
    return sm in (90, 100, 120) or (sm in (103, 121) and cuda >= (13, 0))


def nvidia(sm: int, cuda: tuple[int, int] = (13, 0), triton: bool = True) -> Card:
    formats = OCP_FORMATS if sm >= 89 else ()
    name = f"SM {sm // 10}.{sm % 10}"
    return Card(name, sm, formats, cuda, triton and sm >= 80, _cutlass_is_safe(sm, cuda))


@cache
def card_at(index: int) -> Card:
    if not torch.cuda.is_available():  # fake tensors can name a device that is not there
        return Card("an absent GPU", 0, (), (0, 0), triton=False)
    properties = torch.cuda.get_device_properties(index)
    triton = importlib.util.find_spec("triton") is not None
    if torch.version.cuda is None:
        name = properties.gcnArchName.partition(":")[0]
        return Card(name, 0, _AMD_FORMATS.get(name, ()), (0, 0), triton)
    major, minor = map(int, torch.version.cuda.split(".")[:2])
    return nvidia(10 * properties.major + properties.minor, (major, minor), triton)


def card_of(x: Tensor) -> Card | None:
    return card_at(x.device.index) if x.is_cuda else None
