"""What `jit` and `to_fx` return."""

import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import thunder
import torch
from thunder.executors.torch_autograd import connect_to_autograd
from torch import Tensor
from torch.fx import GraphModule

from float8_scalar.casts import decoded
from float8_scalar.integrations.thunder import flat, reports, symbols
from float8_scalar.integrations.thunder.claiming import make_executor
from float8_scalar.integrations.thunder.floats import CheckUnknownFloats, unknown_floats
from float8_scalar.integrations.thunder.graphs import GraphCache
from float8_scalar.nn.recipes import Recipe, as_recipe
from float8_scalar.tensor import Float8Tensor

Place = int | str  # of an argument: its position or its keyword


def _entry_point(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A float enters as a tensor, so that thunder does not key its cache on the value."""

    def call(args: Any, kwargs: Any, floats: Any, outline: str) -> Any:
        len(outline)  # thunder checks each string that is read
        args, kwargs = list(args), dict(kwargs)
        for place, carrier in floats:
            if isinstance(place, int):
                args[place] = symbols.read_float(carrier)
            else:
                kwargs[place] = symbols.read_float(carrier)
        return fn(*args, **kwargs)

    return call


def _outline(value: Any) -> Any:
    """What thunder's cache overlooks in arguments: keys, lengths, types, None and dtypes."""
    if isinstance(value, dict):
        return [(f"{key}", _outline(item)) for key, item in value.items()]
    if isinstance(value, (tuple, list)):
        return tuple(map(_outline, value))
    if isinstance(value, Tensor):
        return "Tensor"
    return f"{value}" if isinstance(value, torch.dtype) else type(value).__name__


class Compiled:
    """A function under `thunder.jit`. `thunder.last_traces` and its kin accept it."""

    def __init__(self, fn: Any, recipe: Recipe | str | None, options: dict[str, Any]) -> None:
        if not callable(fn):
            raise TypeError(f"got a {type(fn).__name__}; accepted are a function and a module")
        self.fn, self._recipe = fn, None if recipe is None else as_recipe(recipe)
        self._options = dict(options)
        executors = self._executors(options.pop("executors", None))
        if recipe is not None:
            executors = (make_executor(recipe), *executors)
        options["transforms"] = [CheckUnknownFloats(), *(options.get("transforms") or ())]
        self._jitted = thunder.jit(_entry_point(fn), executors=executors, **options)
        self._lc_cd, self._lc_cs = self._jitted._lc_cd, self._jitted._lc_cs
        self._constants: dict[Place, str] = {}
        self._inputs: list[reports.Input] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiled":
        """Traces refer to the original's modules, so a copy makes its own."""
        return type(self)(copy.deepcopy(self.fn, memo), self._recipe, dict(self._options))

    def _executors(self, given: Any) -> tuple[Any, ...]:
        return thunder.extend.resolve_executors(given)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        entry, inputs, for_epilogue = self.prepare(args, kwargs)
        outputs, saved, backward = self._run(entry, inputs)
        if backward is not None:
            connect_to_autograd(
                backward_fn=_with_plain_gradients(backward),
                flat_args=inputs,
                flat_output=outputs,
                saved_tensors=saved[0],
                saved_other=saved[1],
                return_none_instead_of_grads=entry.return_none_instead_of_grads,
                disable_split_autograd=False,
                is_differentiable_outputs=None,
            )
        return entry.epilogue_fn(*for_epilogue, *outputs)

    def _run(self, entry: Any, inputs: Any) -> tuple[Any, Any, Any]:
        outputs, saved = _forward_of(entry)(*inputs)
        return outputs, saved, entry.backward_fn

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Find or make the traces for a call. A float that will not trace becomes a constant."""
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        floats = [p for p, x in given.items() if type(x) is float and p not in self._constants]
        try:
            return self._lookup(args, kwargs, floats)
        except Exception as error:
            if not floats:
                raise
            failure = error
        self._lookup(args, kwargs, [])  # an error that is not the floats' doing surfaces here
        kept: list[Place] = []
        for place in floats:
            try:
                if [*kept, place] == floats:
                    raise failure
                self._lookup(args, kwargs, [*kept, place])
                kept.append(place)
            except Exception as error:
                reason = self._constants[place] = f"{type(error).__name__}: {error}".split("\n")[0]
                message = f"argument {place!r} recompiles for each value ({reason})"
                warnings.warn(message, stacklevel=3)
        return self._lookup(args, kwargs, kept)

    def _lookup(self, args: Any, kwargs: Any, places: list[Place]) -> Any:
        outline = f"{hash(repr((_outline((args, kwargs)), places))):x}"
        floats = [(p, flat.as_tensor(args[p] if isinstance(p, int) else kwargs[p])) for p in places]
        args = tuple(None if index in places else x for index, x in enumerate(args))
        kwargs = {name: None if name in places else x for name, x in kwargs.items()}
        # Thunder pushes the caller's autocast state on every call, and never pops it.
        self._lc_cd.autocast_stack.stack.clear()
        token = unknown_floats.set(bool(places))
        try:
            found = self._lc_cd.get_computation_and_inputs(args, kwargs, floats, outline)
        finally:
            unknown_floats.reset(token)
        self._inputs = [reports.Input(id(x), isinstance(x, Float8Tensor)) for x in found[1]]
        return found

    def report(self) -> reports.Report:
        """Which linears of the latest call ran in float8, and why the others did not."""
        if self._inputs is None:
            raise RuntimeError("nothing has been traced yet; call the function once first")
        report = reports.linears_of(self._jitted, self._inputs, self.fn, self._recipe)
        report.constant_floats = {f"argument {p!r}": why for p, why in self._constants.items()}
        report.compiles = len(self._lc_cs.interpreter_cache)
        return report


def _forward_of(entry: Any) -> Callable[..., Any]:
    """The computation, returning its outputs and what it saves, with or without a backward."""

    def forward(*inputs: Any) -> tuple[Any, Any]:
        result = entry.computation_fn(*inputs)
        if isinstance(result[0] if result else None, dict):
            return result[0]["output"], result[1]
        return result, ((), ())

    return forward


def _with_plain_gradients(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd adds to gradients in place, which in float8 would round."""
    return lambda saved, cotangents: tuple(map(decoded, backward(saved, cotangents)))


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

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        return self._model.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        return self._model.named_buffers(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if "destination" in kwargs:  # a parent asks, and will load by the names of its children
            return super().state_dict(*args, **kwargs)
        return self._model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.load_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        model = super().__getattr__("_model")
        return model if name == "_model" else getattr(model, name)


class Graphs(Compiled):
    """`forward` and `backward` are the graphs of the latest call; `backward` may be None.

    `forward` takes `inputs(...)`, and returns `output_count` outputs and then what it saves.
    `backward` takes what was saved and then the outputs' gradients, and returns the gradients of
    the inputs that need one.
    """

    forward: GraphModule
    backward: GraphModule | None
    output_count: int

    def __init__(self, fn: Any, recipe: Recipe | str | None, options: dict[str, Any]) -> None:
        super().__init__(fn, recipe, options)
        self._caches: dict[int, tuple[GraphCache, GraphCache]] = {}

    def _executors(self, given: Any) -> tuple[Any, ...]:
        return ()  # torch.fx cannot see into fused kernels

    def inputs(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        """The arguments of `forward` for a call, with parameters and buffers. This may retrace."""
        return [x.detach() for x in flat.flatten(self.prepare(args, kwargs)[1])]

    def _lookup(self, args: Any, kwargs: Any, places: list[Place]) -> Any:
        entry, inputs, _ = found = super()._lookup(args, kwargs, places)
        forward, backward = self._caches_of(entry)
        tensors: list[Tensor] = []
        traced = forward.graph_for(flat.take_apart(tuple(inputs), tensors), tensors)
        outputs, saved = traced.result.detail
        self.forward, self.backward, self.output_count = traced.module, None, flat.count(outputs)
        if entry.backward_fn is not None:
            tensors = traced.outputs()[self.output_count :]
            cotangents = flat.take_apart(_cotangent_examples(entry), tensors)
            self.backward = backward.graph_for(
                flat.Slot(tuple, (saved, cotangents)), tensors
            ).module
        return found

    def _caches_of(self, entry: Any) -> tuple[GraphCache, GraphCache]:
        def backward(saved: Any, cotangents: Any) -> Any:
            return _with_plain_gradients(entry.backward_fn)([list(saved[0]), saved[1]], cotangents)

        key = id(entry.computation_traces)
        if key not in self._caches:
            self._caches[key] = GraphCache(_forward_of(entry)), GraphCache(backward)
        return self._caches[key]

    def _run(self, entry: Any, inputs: Any) -> tuple[Any, Any, Any]:
        forward, graph = self._caches_of(entry)

        def backward(saved: Any, cotangents: list[Any]) -> Any:
            pairs = zip(cotangents, entry.backward_traces[-1].args[1], strict=True)
            given = [None if used is None else decoded(x).contiguous() for x, used in pairs]
            arguments = (tuple(saved[0]), saved[1]), given
            saved[0].clear()  # thunder checks that both lists were emptied
            cotangents.clear()
            return graph(*arguments)

        outputs, saved = forward(*inputs)
        return outputs, saved, entry.backward_fn and backward


def _cotangent_examples(entry: Any) -> list[Tensor | None]:
    def example(proxy: Any) -> Tensor:
        device = thunder.core.devices.to_torch_device(proxy.device)
        return torch.empty(proxy.shape, dtype=symbols.torch_dtype(proxy), device=device)

    return [None if p is None else example(p) for p in entry.backward_traces[-1].args[1]]
