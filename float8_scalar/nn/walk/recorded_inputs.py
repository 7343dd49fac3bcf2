"""Recording what each weight of a model multiplies, for GPTQ."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from float8_scalar import compat
from float8_scalar.compat import OpArgument
from float8_scalar.nn.walk.layers import is_conv1d
from float8_scalar.nn.walk.stacks import stacks_of
from float8_scalar.nn.walk.ties import Place
from float8_scalar.products import torch_calls
from float8_scalar.ptq.recording import Recording


def key_of(place: Place, expert: int = 0) -> tuple[str, int]:
    return f"{place[0]}.{place[2]}".lstrip("."), expert


@contextmanager
def recording_inputs(places: Iterable[Place], recording: Recording | None) -> Iterator[None]:
    """Each goes under the weight's name in the model, and the number of its expert or 0."""
    if recording is None:
        yield
        return

    def record(place: Place, _: Module, args: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
        x = (*args, *named.values())[0]
        if x.shape[-1] == place[1].weight.shape[not is_conv1d(place[1])]:  # type: ignore[index]
            recording.add(key_of(place), x)

    with ExitStack() as hooks:
        stacks: dict[Module, list[Place]] = {}
        for place in places:
            name, layer, _ = place
            if isinstance(layer, torch.nn.Linear) or is_conv1d(layer):
                hook = layer.register_forward_pre_hook(partial(record, place), with_kwargs=True)
                hooks.enter_context(hook)
            elif stacks_of(layer, name):
                stacks.setdefault(layer, []).append(place)
        for layer, own in stacks.items():
            mode = _ExpertInputs(own, recording)
            hooks.enter_context(layer.register_forward_pre_hook(mode.begin))
            hooks.enter_context(layer.register_forward_hook(mode.end, always_call=True))
        yield


class _ExpertInputs(TorchFunctionMode):
    """Sees the products of a module's own forward with its stacks, or with one expert of them."""

    def __init__(self, places: list[Place], recording: Recording) -> None:
        super().__init__()
        self.places, self.recording = places, recording

    def begin(self, *_: object) -> None:
        self.__enter__()

    def end(self, *_: object) -> None:
        self.__exit__(None, None, None)

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: tuple[OpArgument, ...] = (),
        kwargs: Mapping[str, OpArgument] | None = None,
    ) -> object:
        call = torch_calls.parse(func, args, kwargs or {})
        if call is not None and call.name != "einsum":
            for place in self.places:
                for expert, x in _by_expert(call, getattr(*place[1:])):
                    self.recording.add(key_of(place, expert), x)
        return func(*args, **(kwargs or {}))


def _by_expert(call: torch_calls.TorchCall, stack: Tensor) -> Iterable[tuple[int, Tensor]]:
    x, weight = call.factors
    if stack.ndim != 3 or compat.storage_id(weight) != compat.storage_id(stack):
        return ()
    first = int(weight.storage_offset() - stack.storage_offset()) // stack.stride(0)
    if weight.shape[-2:].numel() != stack.shape[1:].numel():
        return ()
    if weight.ndim == 2:
        return [(first, x)]
    if x.ndim == 3:
        return enumerate(x, first)
    offsets = call.args[2] if len(call.args) > 2 else call.kwargs.get("offs")
    if offsets is None:
        return ((first + i, x) for i in range(len(weight)))
    return enumerate((x[a:b] for a, b in itertools.pairwise([0, *offsets.tolist()])), first)
