"""What `jit` returns for a module."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from float8_scalar.integrations.thunder import reports
from float8_scalar.integrations.thunder.compiled import Compiled


class CompiledModule(torch.nn.Module):
    """A compiled model, whose parameters and state have the names that they had."""

    _wraps = "_model"  # f8.save and f8.load look through to it

    def __init__(self, compiled: Compiled) -> None:
        super().__init__()
        self._model, self._compiled = compiled.fn, compiled
        self._lc_cd, self._lc_cs = compiled._lc_cd, compiled._lc_cs
        del self.training  # read from the model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModule":
        return CompiledModule(copy.deepcopy(self._compiled, memo))

    def report(self) -> reports.Report:
        return self._compiled.report()

    def train(self, mode: bool = True) -> "CompiledModule":
        self._model.train(mode)
        return self

    # With recurse=False the wrapper owns nothing. FSDP would assign shards to it otherwise.
    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[Any]:
        return self._model.named_parameters(prefix, True, remove_duplicate) if recurse else iter(())

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[Any]:
        return self._model.named_buffers(prefix, True, remove_duplicate) if recurse else iter(())

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if "destination" in kwargs:  # a parent asks, and will load by the names of its children
            return super().state_dict(*args, **kwargs)
        return self._model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.load_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        model = super().__getattr__("_model")
        return model if name == "_model" else getattr(model, name)
