"""The modules that other libraries put into a float8 model. PEFT's stay in high precision."""

from functools import cache

from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from float8_scalar import compat

_COPIES = "modules_to_save"
_MARK = "_holds_trained_copies"


def _is_pefts(module: Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def adapters(model: Module) -> set[Module]:
    """Adapters, trained heads and prompt encoders, with all that they hold."""
    found: set[Module] = set()
    for module in filter(_is_pefts, model.modules()):
        for name in (*getattr(module, "adapter_layer_names", ()), _COPIES, "prompt_encoder"):
            if (child := module._modules.get(name)) is not None:
                found.update(child.modules())
    return found


@cache
def watch_copies() -> None:
    """PEFT trains a deep copy of a head. From now on, such a copy is reverted as it is stored, and
    torchao cannot swap a float8 layer for one of its own."""
    register_module_module_registration_hook(_note_child)


def note_holder(parent: Module, name: str, child: Module) -> None:
    if name == _COPIES and _is_pefts(parent):
        vars(child)[_MARK] = True


@compat.never_traced
def _note_child(parent: Module, name: str, child: Module | None) -> None:
    is_torchaos = type(child).__module__.startswith("torchao.")
    if is_torchaos and hasattr(parent._modules.get(name), "_revert"):
        raise ValueError(
            f"torchao would replace the float8 layer {name!r}, and drop its recipe; give "
            'accelerate mixed_precision="bf16" in place of "fp8", or call f8.revert first'
        )
    if child is not None:
        note_holder(parent, name, child)
        for layer in child.modules() if _MARK in vars(parent) else ():
            getattr(layer, "_revert", lambda: None)()
