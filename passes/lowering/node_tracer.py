"""Run tensor code on fake tensors, and splice the calls that it makes into a graph.

Rules are therefore ordinary functions of tensors. A Dynamo graph receives torch calls, which
subclasses and autograd see as they would in eager. An ATen graph receives ATen calls. Neither
receives a Python function, which would bypass the AOTAutograd cache.
"""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from ..compat import dispatcher
from ..compat.kinds import Args, FakeTensorMode, Function, Kwargs
from ..fake_calls import fake_like
from ..nodes import SYMBOLIC, is_method, tensors_in, value_of
from ..tape import CALL_ID, entry_of

_VALUE_KEYS = ("example_value", "val", "tensor_meta", "unbacked_bindings", "grapharg", CALL_ID)
_RETURN_NOTHING = ("_foreach", "__setitem__", "_assert_async")


class NodeTracer:
    """Adds nodes in front of `anchor`."""

    def __init__(self, anchor: Node, fake_mode: FakeTensorMode, aten: bool) -> None:
        self.anchor, self.fake_mode, self.aten = anchor, fake_mode, aten
        self.added: list[Node] = []
        self._known: dict[int, tuple[object, Node]] = {}

    def read(self, node: Node) -> Any:
        """Return a value that stands for `node` in the code to be recorded."""
        value = value_of(node)
        if isinstance(value, torch.Tensor):
            value = self._fake_like(value)
        self._known[id(value)] = value, node
        return value

    def nodes(self, values: object) -> Any:
        """Return `values` with each tensor and symbolic size replaced by its node."""
        if isinstance(values, torch.Size) and id(values) in self._known:
            return self._known[id(values)][1]
        if isinstance(values, dict):
            return {key: self.nodes(value) for key, value in values.items()}
        if isinstance(values, list | tuple):
            return (list if isinstance(values, list) else tuple)(map(self.nodes, values))
        if isinstance(values, slice):
            return slice(*self.nodes((values.start, values.stop, values.step)))
        return self._node(values)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Record the calls made in the block. If it raises, the graph stays as it was."""
        with self.rollback_on_error(), torch.no_grad(), self.fake_mode, self.mode():
            yield

    @contextlib.contextmanager
    def rollback_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            while self.added:
                self.anchor.graph.erase_node(self.added.pop())
            raise

    def mode(self) -> contextlib.AbstractContextManager[object]:
        return dispatcher.dispatch_mode(self.call) if self.aten else _TorchMode(self)

    def call(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        return self.note(function, args, kwargs, function(*args, **kwargs))

    def note(self, function: Function, args: Args, kwargs: Kwargs, result: object) -> object:
        """Add the nodes for a call that has been made."""
        name = function.__name__
        if not tensors_in(result) and not name.startswith(_RETURN_NOTHING):
            return result  # a query, such as `.dtype`
        if name == "__get__":  # a property, such as `.T`
            function, args = getattr, (*args, getattr(function, "__self__").__name__)  # noqa: B009
        operands = self.nodes(tuple(args)), self.nodes(dict(kwargs))
        by_name = not self.aten and is_method(function)
        node = self._add(name if by_name else function, *operands, result)
        if isinstance(result, list | tuple):
            for index, element in enumerate(result):
                self._add(operator.getitem, (node, index), {}, element)
        return result

    def _add(self, target: Function | str, args: Any, kwargs: Any, value: object) -> Node:
        graph = self.anchor.graph
        with graph.inserting_before(self.anchor):
            kind = "call_method" if isinstance(target, str) else "call_function"
            node = graph.create_node(kind, target, tuple(args), dict(kwargs))
        node.meta = {key: v for key, v in self.anchor.meta.items() if key not in _VALUE_KEYS}
        node.meta["val" if self.aten else "example_value"] = value
        self._known[id(value)] = value, node
        self.added.append(node)
        return node

    def _fake_like(self, tensor: torch.Tensor) -> torch.Tensor:
        # A fresh tensor has no history: an in-place rule cannot disturb the traced value, and
        # a value traced under vmap or inference_mode is usable outside it.
        with self.fake_mode:
            return fake_like(tensor)

    def _node(self, value: Any) -> object:
        if not isinstance(value, (torch.Tensor, *SYMBOLIC)):
            return value
        if id(value) in self._known:
            return self._known[id(value)][1]
        entry = entry_of(value)
        if entry is None:
            return self._size_node(value)
        for known, node in self._known.values():
            if entry_of(known) is entry:
                return node
        if entry.call is None:
            raise NotImplementedError(f"the number {value} belongs to no operand")
        return self._add(entry.call[0], self.nodes(entry.call[1]), {}, value)

    def _size_node(self, size: Any) -> Any:
        if size.node.expr.is_number:
            return int(size)
        for known, node in list(self._known.values()):
            sizes = known.shape if isinstance(known, torch.Tensor) else ()
            for dim, other in enumerate(sizes):
                if isinstance(other, torch.SymInt) and other.node.expr == size.node.expr:
                    return self._add(torch.ops.aten.sym_size.int, (node, dim), {}, size)
            if isinstance(known, torch.SymInt) and known.node.expr == size.node.expr:
                return node
        raise NotImplementedError(f"the size {size} belongs to no operand")


class _TorchMode(TorchFunctionMode):
    def __init__(self, tracer: NodeTracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Any = None
    ) -> object:
        return self.tracer.call(func, args, kwargs or {})
