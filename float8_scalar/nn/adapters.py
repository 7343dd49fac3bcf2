"""The modules that PEFT trains, which stay in high precision."""

from torch.nn import Module

_TRAINED = ("modules_to_save", "prompt_encoder")


def adapters(model: Module) -> set[Module]:
    """Adapters, trained heads and prompt encoders, with all that they hold."""
    found: set[Module] = set()
    for module in model.modules():
        if any(kind.__module__.startswith("peft.") for kind in type(module).__mro__):
            for name in (*getattr(module, "adapter_layer_names", ()), *_TRAINED):
                if (child := module._modules.get(name)) is not None:
                    found.update(child.modules())
    return found
