"""The precision plugin."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from lightning.fabric.plugins import Precision as FabricPrecision
from lightning.pytorch.plugins import Precision
from torch.nn import Module

from float8_scalar.compat import OpArgument
from float8_scalar.integrations.training import Conversion, Fuse, Weights
from float8_scalar.nn.linear import Float8Layer
from float8_scalar.nn.walk.layers import Filter
from float8_scalar.recipe import Recipe

_HISTORIES, _VERSION = "float8_scalar", 1


def _as_in_either(name: str) -> Callable[..., object]:
    """Trainer's versions of these methods expect a trainer, which a model under Fabric lacks."""

    def method(self: "Float8Precision", *args: object, **kwargs: object) -> object:
        owner = FabricPrecision if getattr(self._model, "_trainer", None) is None else Precision
        return getattr(owner, name)(self, *args, **kwargs)

    return method


class Float8Precision(Precision):
    """A plugin that converts the model when Trainer or Fabric sets it up.

    Args:
        recipe: As in `convert`.
        filter: As in `convert`. With none, a language model's output layer is left alone.
        weights: As in `convert`. "float8" needs `f8.optim.AdamW`.
        fuse: True also calls `f8.fuse`, and "compact" calls it with `compact=True`.
        autocast: Whether the rest of the model runs under bfloat16 autocast, as in "bf16-mixed".

    Example:
        >>> from lightning import Fabric
        >>> from float8_scalar.integrations.lightning import Float8Precision
        >>> fabric = Fabric(accelerator="cpu", plugins=Float8Precision("rowwise"))
        >>> isinstance(fabric.setup(nn.Sequential(nn.Linear(8, 8))).module[0], f8.nn.Linear)
        True
    """

    pre_backward, backward, post_backward, optimizer_step = map(
        _as_in_either, ("pre_backward", "backward", "post_backward", "optimizer_step")
    )

    def __init__(
        self,
        recipe: Recipe | str = "tensorwise",
        filter: Filter | None = None,
        *,
        weights: Weights = None,
        fuse: Fuse = False,
        autocast: bool = False,
    ) -> None:
        super().__init__()
        self._conversion, self._model = Conversion(recipe, filter, weights, fuse), Module()
        self.precision = "bf16-mixed" if autocast else "32-true"

    def convert_module(self, module: Module) -> Module:
        self._conversion.apply(module)
        self._model = module
        return module

    def forward_context(self) -> AbstractContextManager[object]:
        first = next(self._model.parameters(), None)
        if self.precision == "32-true" or first is None:
            return nullcontext()
        return torch.autocast(first.device.type, torch.bfloat16)

    def on_save_checkpoint(self, checkpoint: dict[str, OpArgument]) -> None:
        """Trainer loads the weights before it converts, when delayed scaling has no buffers yet."""
        state = checkpoint["state_dict"]
        histories = {key: state.pop(key) for key in self._histories() if key in state}
        checkpoint[_HISTORIES] = {"version": _VERSION, "histories": histories}

    def on_load_checkpoint(self, checkpoint: dict[str, OpArgument]) -> None:
        saved = checkpoint.get(_HISTORIES, {"version": _VERSION, "histories": {}})
        if saved["version"] != _VERSION:
            raise ValueError(
                f"this checkpoint's float8 state has version {saved['version']!r}, and this "
                f"release reads version {_VERSION}; upgrade float8-scalar"
            )
        for key, history in self._histories().items():
            if key in saved["histories"]:
                history.copy_(saved["histories"][key])

    def _histories(self) -> dict[str, torch.Tensor]:
        layers = ((n, m) for n, m in self._model.named_modules() if isinstance(m, Float8Layer))
        return {
            f"{n}.amax_history": m.amax_history for n, m in layers if m.amax_history is not None
        }
