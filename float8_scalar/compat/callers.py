"""The few places where another library's code needs a different answer from a float8 weight.

PEFT, accelerate and diffusers treat each kind of quantized tensor that they know by its class
name, and have no hook for another. So a weight looks at who is asking.
"""

import sys
from types import FrameType

from float8_scalar.compat import stack

_PASSED_THROUGH = ("float8_scalar.", "torch._", "copy.")


def _caller(package: str) -> FrameType | None:
    """The frame that called into this library, if it belongs to `package`."""
    for frame in stack.frames() if package in sys.modules else ():
        if not (module := stack.module_of(frame) + ".").startswith(_PASSED_THROUGH):
            return frame if module.startswith(package + ".") else None
    return None


def _is_in(package: str, function: str) -> bool:
    frame = _caller(package)
    return frame is not None and function in frame.f_code.co_qualname.split(".")


def refuse_peft_write() -> None:
    """Every write by PEFT to a base weight, or to a copy of one, is a merge or undoes one."""
    if _caller("peft") is not None:
        raise RuntimeError(
            "PEFT is about to change a float8 weight, and rounding would lose most of the change. "
            "To merge adapters, call f8.revert(model) first and keep the result in high precision, "
            "or serve them unmerged. For an initialisation that rewrites the weight, such as "
            "PiSSA or OLoRA, add the adapters before f8.quantize_"
        )


def peft_copies_to_train() -> bool:
    return _is_in("peft", "ModulesToSaveWrapper")


def peft_is_saving() -> bool:
    """It stores the embeddings that have adapters, with safetensors."""
    return any(frame.f_code.co_name == "get_peft_model_state_dict" for frame in stack.frames())


def aot_autograd_compares_storages() -> bool:
    """From torch 2.16, it does so to remake a returned view, and shifts the view by its input's
    offset if they differ. The wrappers' always do, so the answer must be that of the data."""
    return any(frame.f_code.co_name == "gen_alias_from_base" for frame in stack.frames(4))


def accelerate_writes_to_disk() -> bool:
    return _is_in("accelerate", "offload_weight")


def diffusers_writes_to_disk() -> bool:
    return _is_in("diffusers", "_offload_to_disk")


def diffusers_reads_from_disk() -> bool:
    return _is_in("diffusers", "_onload_from_disk")
