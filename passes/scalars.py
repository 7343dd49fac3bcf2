"""Which nodes of a graph are changing floats, and the tensor that stands for each."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from . import compat
from .arithmetic import DOMAINS, OPERATIONS, operation_of
from .nodes import CPU, SYMBOLIC, counts, hint_of, is_float_item, name_of, value_of
from .recorder import Recorder

# Returns the node that holds an input float on a device, or None if it is no such input.
Fetch = Callable[[Node, torch.device], Node | None]


def home_of(device: torch.device) -> torch.device:
    """Return where float64 arithmetic for `device` runs. Apple GPUs have no float64."""
    return CPU if device.type == "mps" else device


class Scalars:
    """Lowers the scalar arithmetic of one graph on demand, once per expression and device.

    It follows the graph's nodes and not their sympy expressions, because sympy reorders and
    cancels terms as if floats were real numbers.
    """

    def __init__(self, fake_mode: Any, aten: bool, fetch: Fetch | None = None) -> None:
        self.fake_mode, self.aten, self.fetch = fake_mode, aten, fetch
        self.changing: set[Node] = set()  # numbers that depend on a float
        self.added: set[Node] = set()
        self._held: dict[Node, Node] = {}  # floats that arrive as tensors, by subgraph boundary
        self._lowerable: dict[Node, bool] = {}
        self._tensors: dict[Any, Node] = {}

    def hold(self, number: Node, tensor: Node) -> None:
        """Note that `tensor`, a 0-dim float64 tensor that is never written, equals `number`."""
        self._held[number] = tensor
        self.changing.add(number)

    def observe(self, node: Node) -> bool:
        """Return whether `node` is a number that depends on a float. Call in graph order."""
        value = value_of(node)
        if isinstance(value, SYMBOLIC) and (
            is_float_item(node)
            or (node.op == "placeholder" and isinstance(value, torch.SymFloat))
            or any(arg in self.changing for arg in node.all_input_nodes)
            or compat.has_exact_function(value)
        ):
            self.changing.add(node)
        return node in self.changing

    def lowerable(self, number: Any) -> bool:
        if not isinstance(number, Node):
            return isinstance(number, int | float)
        if number not in self._lowerable:
            if self._is_leaf(number):
                found = self.aten or _fits_int64(number)
            else:
                found = operation_of(number) is not None and all(map(self.lowerable, number.args))
            self._lowerable[number] = found
        return self._lowerable[number]

    def tensor(self, number: Any, device: torch.device, anchor: Node) -> Node:
        """Return a 0-dim float64 node that equals `number`, for a consumer at `anchor`."""
        device = home_of(device)
        # A stack, since an unrolled loop can chain more operations than Python can recurse.
        pending = [number]
        while pending:
            top = pending[-1]
            operands = top.args if isinstance(top, Node) and not self._is_leaf(top) else ()
            waiting = [arg for arg in operands if _key(arg, device) not in self._tensors]
            if waiting:
                pending += waiting
            elif _key(pending.pop(), device) not in self._tensors:
                self._tensors[_key(top, device)] = self._lower(top, device, anchor)
        return self._tensors[_key(number, device)]

    def boxed(self, number: Any, device: torch.device, anchor: Node) -> Node:
        """Return a tensor filled with a constant, or with a number that stays in the graph."""
        number = float(number) if isinstance(number, int) else number  # it may exceed int64
        return self._emit(
            anchor, lambda n: torch.full((), n, dtype=torch.float64, device=device), number
        )

    def _is_leaf(self, node: Node) -> bool:
        if node not in self._held and is_float_item(node):
            # A subclass's `.item()` may do more than read: a DTensor's sums over ranks.
            return not compat.is_wrapper_subclass(value_of(node.args[0]))
        is_size = node not in self.changing and isinstance(value_of(node), torch.SymInt | int)
        return node in self._held or is_size

    def _lower(self, number: Any, device: torch.device, anchor: Node) -> Node:
        if isinstance(number, Node) and (number in self._held or is_float_item(number)):
            return self._source(number, device, anchor)
        if not isinstance(number, Node) or self._is_leaf(number):
            return self.boxed(number, device, anchor)
        name = operation_of(number)
        assert name is not None
        operands = tuple(self._tensors[_key(arg, device)] for arg in number.args)
        if (name, operands) not in self._tensors:
            self._guard_domain(name, number)
            self._tensors[name, operands] = self._emit(anchor, OPERATIONS[name], *operands)
        return self._tensors[name, operands]

    def _source(self, number: Node, device: torch.device, anchor: Node) -> Node:
        if number not in self._held:
            tensor: Any = number.args[0]
            if self.fetch and (fetched := self.fetch(tensor, device)):
                return fetched
            # Copied where `.item()` stood, since the tensor may be written afterwards.
            self._held[number] = self._emit(number, _snapshot, tensor)
        held = self._held[number]
        if value_of(held).device == device:
            return held
        return self._emit(anchor, lambda t: t.to(device), held)

    def _guard_domain(self, name: str, node: Node) -> None:
        operands = [value_of(arg) for arg in node.args]
        if not self.aten and name in DOMAINS and all(hint_of(v) is not None for v in operands):
            bool(DOMAINS[name](*operands))

    def _emit(self, anchor: Node, function: Callable[..., torch.Tensor], *operands: Any) -> Node:
        recorder = Recorder(anchor, self.fake_mode, self.aten)
        values = [recorder.read(arg) if isinstance(arg, Node) else arg for arg in operands]
        with recorder.recording():
            result = function(*values)
        self.added.update(recorder.added)
        return recorder.nodes(result)


def _fits_int64(number: Node) -> bool:
    """Guard that each step of integer arithmetic fits: kernels wrap around, and Python does not."""
    pending, seen = [number], {number}
    while pending:
        node = pending.pop()
        value = value_of(node)
        if not isinstance(value, torch.SymInt) or hint_of(value) is None:
            continue
        is_computed = name_of(node)[0] in ("operator", "math", "builtins")
        # Two-sided bounds would become the symbol's range, and torch would work out exp of them.
        if (is_computed or counts(value)) and not abs(value_of(node)) < 2**63 - 1:
            return False
        pending += set(node.all_input_nodes) - seen
        seen.update(node.all_input_nodes)
    return True


def _key(number: Any, device: torch.device) -> tuple[Any, torch.device]:
    # repr tells 0.0 from -0.0.
    return number if isinstance(number, Node) else repr(float(number)), device


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().reshape(())
    if tensor.dtype.itemsize == 2:
        # Inductor drops a cast to half precision that an upcast follows. Reading the bits keeps it.
        tensor = (~~tensor.view(torch.int16)).view(tensor.dtype)
    return tensor.to(home_of(tensor.device)).to(torch.float64, copy=True)
