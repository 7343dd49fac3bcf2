"""What `to_fx` returns."""

from typing import Any

import thunder
import torch
from torch import Tensor
from torch.fx import GraphModule

from float8_scalar.integrations.thunder import flat, symbols
from float8_scalar.integrations.thunder.compiled import (
    Compiled,
    Place,
    forward_of,
    with_dequantized_gradients,
)
from float8_scalar.integrations.thunder.graphs import GraphCache
from float8_scalar.recipe import Recipe
from float8_scalar.tensor import maybe_dequantize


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
        tensors = flat.flatten(self.prepare(args, kwargs)[1])
        return [x if hasattr(x, flat.MARK) else x.detach() for x in tensors]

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
            return with_dequantized_gradients(entry.backward_fn)(
                [list(saved[0]), saved[1]], cotangents
            )

        key = id(entry.computation_traces)
        if key not in self._caches:
            self._caches[key] = GraphCache(forward_of(entry)), GraphCache(backward)
        return self._caches[key]

    def _run(self, entry: Any, inputs: Any) -> tuple[Any, Any, Any]:
        forward, graph = self._caches_of(entry)

        def backward(saved: Any, cotangents: list[Any]) -> Any:
            pairs = zip(cotangents, entry.backward_traces[-1].args[1], strict=True)
            given = [
                None if used is None else maybe_dequantize(x).contiguous() for x, used in pairs
            ]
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
