"""What a GPU can do."""

import importlib.util
import sys
from collections.abc import Hashable
from functools import cache
from typing import NamedTuple

import torch

from float8_scalar.cast import Cast

OCP_FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2)
FNUZ_FORMATS = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_AMD_FORMATS = {
    "gfx942": FNUZ_FORMATS,
    "gfx950": OCP_FORMATS,
    "gfx1200": OCP_FORMATS,
    "gfx1201": OCP_FORMATS,
}


class Gpu(NamedTuple):
    name: str
    sm: int  # 90 for compute capability 9.0; 0 for a GPU that is not NVIDIA's
    formats: tuple[torch.dtype, ...]  # the e4m3 and e5m2 that its tensor cores multiply
    cuda: tuple[int, int]  # the toolkit that torch was built with
    triton: bool
    cutlass: bool = True  # whether torch's rowwise and grouped kernels are safe to call
    sms: int = 132  # streaming multiprocessors; an H100's, for a GPU that is not there

    def has_triton_type(self, dtype: torch.dtype) -> bool:
        """Whether Triton has a type for this format here. Torch 2.11's Inductor assumes so."""
        return self.sm == 0 or dtype == torch.float8_e5m2 or self.has_native_upcast(dtype)

    def has_native_upcast(self, dtype: torch.dtype) -> bool:
        """Whether Triton may upcast and multiply this format with the GPU's instructions."""
        return self.sm >= 89 and dtype in OCP_FORMATS

    def has_native_cast(self, dtype: torch.dtype) -> bool:
        """The same for rounding. On SM 8.9 Triton goes by way of float16, and so rounds twice."""
        return self.sm >= 90 and dtype in OCP_FORMATS


def _cutlass_is_safe(sm: int, cuda: tuple[int, int]) -> bool:
    """No probe can find these faults, as they end the CUDA context or need a race to show."""
    if sys.platform == "win32":  # its builds leave the kernels out
        return False
    if sm == 89:  # older ones clear their barriers on the default stream, and so hang on any other
        return torch.__version__ >= "2.12"
    # Each GPU needs a build for exactly its architecture; the code for a relative aborts.
    return sm in (90, 100, 120) or (sm in (103, 121) and cuda >= (13, 0))


def nvidia(sm: int, cuda: tuple[int, int] = (13, 0), triton: bool = True) -> Gpu:
    formats = OCP_FORMATS if sm >= 89 else ()
    name = f"SM {sm // 10}.{sm % 10}"
    return Gpu(name, sm, formats, cuda, triton and sm >= 80, _cutlass_is_safe(sm, cuda))


def amd(architecture: str, triton: bool = True) -> Gpu:
    return Gpu(architecture, 0, _AMD_FORMATS.get(architecture, ()), (0, 0), triton)


@cache
def gpu_at(device: torch.device) -> Gpu | None:
    if device.type != "cuda":
        return None
    if not torch.cuda.is_available():  # fake tensors can name a device that is not there
        return Gpu("an absent GPU", 0, (), (0, 0), triton=False)
    properties = torch.cuda.get_device_properties(device)
    triton = importlib.util.find_spec("triton") is not None
    if torch.version.cuda is None:
        gpu = amd(properties.gcnArchName.partition(":")[0], triton)
    else:
        major, minor = map(int, torch.version.cuda.split(".")[:2])
        gpu = nvidia(10 * properties.major + properties.minor, (major, minor), triton)
    return gpu._replace(sms=properties.multi_processor_count)


def native_format(dtype: torch.dtype, gpu: Gpu | None) -> torch.dtype:
    """The variant of e4m3 or e5m2 that the tensor cores multiply: fnuz on an MI300."""
    if gpu is None or gpu.formats != FNUZ_FORMATS or dtype not in OCP_FORMATS:
        return dtype
    return FNUZ_FORMATS[OCP_FORMATS.index(dtype)]


def takes_exponent_scales(
    gpu: Gpu | None, dtype: torch.dtype, cast: Cast | None, along_columns: bool
) -> bool:
    """Whether a cast from `dtype` suits the MX kernel, whose scales are exponent bytes."""
    if gpu is None or gpu.sm < 100 or gpu.cuda < (12, 8) or cast is None:
        return False
    grid = ((32, 0), (1, 0)) if along_columns else ((1, 0), (32, 0))
    return cast.grid == grid and cast.scaling in ("pow2", "mx") and dtype != torch.float64


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, which forbids any sync with the host."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def stream_of(device: torch.device) -> Hashable:
    """Equal for two launches only if the second is sure to see what the first wrote: they are on
    one stream, and both or neither are being captured."""
    if device.type != "cuda":
        return None
    return torch.cuda.current_stream(device).cuda_stream, is_capturing(device)
