"""The few places where another library's code needs a different answer from a float8 weight.

PEFT, accelerate and diffusers treat each kind of quantised tensor that they know by its class
name, and have no hook for another. So a weight looks at who is asking.
"""

import sys
import traceback
from types import FrameType

_PASSED_THROUGH = ("float8_scalar.", "torch._", "copy.")


def _module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def _caller(package: str) -> FrameType | None:
    """The frame that called into this library, if it belongs to `package`."""
    if package not in sys.modules:
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _module(frame).startswith(_PASSED_THROUGH):
        frame = frame.f_back
    return frame if frame is not None and _module(frame).startswith(package + ".") else None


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
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_code.co_name == "get_peft_model_state_dict" for frame in frames)


def accelerate_writes_to_disk() -> bool:
    return _is_in("accelerate", "offload_weight")


def diffusers_writes_to_disk() -> bool:
    return _is_in("diffusers", "_offload_to_disk")


def diffusers_reads_from_disk() -> bool:
    return _is_in("diffusers", "_onload_from_disk")
