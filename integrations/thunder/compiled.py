"""What `jit` returns for a function."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import thunder
import torch
from thunder.executors.torch_autograd import connect_to_autograd
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from float8_scalar.diagnostics.watching import is_watching
from float8_scalar.integrations.thunder import flat, reports, symbols
from float8_scalar.integrations.thunder.claiming import make_executor
from float8_scalar.integrations.thunder.floats import CheckUnknownFloats, unknown_floats
from float8_scalar.recipe import Recipe, as_recipe
from float8_scalar.tensor import Float8Tensor, maybe_dequantize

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


def _refuse_collectives(fn: Any) -> None:
    for module in fn.modules() if isinstance(fn, torch.nn.Module) else ():
        if isinstance(module, (FSDPModule, DistributedDataParallel)):
            raise ValueError(
                f"thunder cannot trace the collectives of a {type(module).__name__}; compile "
                "first and wrap the result: fully_shard(thunder.jit(block)) for each block, or "
                "DistributedDataParallel(thunder.jit(model))"
            )


class Compiled:
    """A function under `thunder.jit`. `thunder.last_traces` and its kin accept it."""

    def __init__(self, fn: Any, recipe: Recipe | str | None, options: dict[str, Any]) -> None:
        if not callable(fn):
            raise TypeError(f"got a {type(fn).__name__}; accepted are a function and a module")
        _refuse_collectives(fn)
        self.fn, self._recipe = fn, None if recipe is None else as_recipe(recipe)
        self._options = dict(options)
        executors = self._executors(options.pop("executors", None))
        if recipe is not None:
            executors = (make_executor(recipe), *executors)
        options["transforms"] = [CheckUnknownFloats(), *(options.get("transforms") or ())]
        self._jitted = thunder.jit(_entry_point(fn), executors=executors, **options)
        self._lc_cd, self._lc_cs = self._jitted._lc_cd, self._jitted._lc_cs
        self._constants: dict[Place, str] = {}
        self._owners: dict[int, list[str | None]] = {}  # per trace
        self._inputs: list[reports.Input] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiled":
        """Traces refer to the original's modules, so a copy makes its own."""
        return type(self)(copy.deepcopy(self.fn, memo), self._recipe, dict(self._options))

    def _executors(self, given: Any) -> tuple[Any, ...]:
        return thunder.extend.resolve_executors(given)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._recipe is None and is_watching():  # a trace calls no hooks
            return self.fn(*args, **kwargs)
        entry, inputs, for_epilogue = self.prepare(args, kwargs)
        outputs, saved, backward = self._run(entry, inputs)
        if backward is not None:
            connect_to_autograd(
                backward_fn=with_dequantized_gradients(backward),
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
        outputs, saved = forward_of(entry)(*inputs)
        return outputs, saved, entry.backward_fn

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Find or make the traces for a call. A float that will not trace becomes a constant."""
        if self._inputs is None:
            _refuse_collectives(self.fn)  # its parts may have been sharded since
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
        # Nor does thunder notice that a layer has changed class, as by `convert` or `revert`.
        layers = tuple(map(type, self.fn.modules())) if isinstance(self.fn, torch.nn.Module) else ()
        outline = f"{hash((repr((_outline((args, kwargs)), places)), layers)):x}"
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
        self._note_inputs(found[0], found[1])
        return found

    def _note_inputs(self, entry: Any, inputs: Any) -> None:
        """Weights are named now, since FSDP swaps them for shards after the call."""
        key = id(entry.computation_traces)
        if key not in self._owners:
            self._owners[key] = reports.owners_of(inputs, self.fn)
        pairs = zip(self._owners[key], inputs, strict=True)
        self._inputs = [reports.Input(owner, isinstance(x, Float8Tensor)) for owner, x in pairs]

    def report(self) -> reports.Report:
        """Which linears of the latest call ran in float8, and why the others did not."""
        if self._inputs is None:
            raise RuntimeError("nothing has been traced yet; call the function once first")
        report = reports.linears_of(self._jitted, self._inputs, self.fn, self._recipe)
        report.constant_floats = {f"argument {p!r}": why for p, why in self._constants.items()}
        report.compiles = len(self._lc_cs.interpreter_cache)
        return report


def forward_of(entry: Any) -> Callable[..., Any]:
    """The computation, returning its outputs and what it saves, with or without a backward."""

    def forward(*inputs: Any) -> tuple[Any, Any]:
        result = entry.computation_fn(*inputs)
        if isinstance(result[0] if result else None, dict):
            return result[0]["output"], result[1]
        return result, ((), ())

    return forward


def with_dequantized_gradients(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd adds to gradients in place, which in float8 would round."""
    return lambda saved, cotangents: tuple(map(maybe_dequantize, backward(saved, cotangents)))
