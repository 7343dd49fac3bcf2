"""Which nodes of a graph are changing floats, and the tensor that stands for each."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch.fx import Node

from . import compat, opaque
from .arithmetic import CLOSE, OPERATIONS, STEPS, operation_of
from .ledger import ancestors, define, is_own, ledger_of, line_of
from .nodes import CPU, SYMBOLIC, counts, hint_of, is_float_item, name_of, value_of
from .numbers import any_line
from .recorder import Recorder
from .spelling import literal

_DTYPES = {torch.SymFloat: torch.float64, torch.SymInt: torch.int64, torch.SymBool: torch.bool}


class Host(Protocol):
    """Computes numbers in Python before the graph runs, and passes them in as tensors."""

    def has(self, number: Any) -> bool: ...

    def fetch(self, number: Any, device: torch.device) -> Node: ...


def home_of(device: torch.device) -> torch.device:
    """Return where float64 arithmetic for `device` runs. Apple GPUs have no float64."""
    return CPU if device.type == "mps" else device


class Scalars:
    """Lowers the scalar arithmetic of one graph on demand, once per expression and device.

    The host computes what follows from the graph's inputs. The rest is tensor arithmetic where
    that gives Python's result, and else an op that runs Python. An ATen graph has only the second.
    """

    def __init__(self, fake_mode: Any, aten: bool, host: Host | None = None) -> None:
        self.fake_mode, self.aten, self.host = fake_mode, aten, host
        self.changing: set[Node] = set()  # numbers that depend on a float
        self.added: set[Node] = set()
        self._held: dict[Node, Node] = {}  # floats that arrive as tensors, by subgraph boundary
        self._exact: dict[Node, bool | None] = {}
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
            or is_own(value)
            or (node.op == "placeholder" and isinstance(value, torch.SymFloat))
            or any(arg in self.changing for arg in node.all_input_nodes)
        ):
            self.changing.add(node)
        if node in self.changing or (line_of(value) is not None):
            self._exactness(node)  # now, so that it never recurses deeply
        return node in self.changing

    def lowerable(self, number: Any) -> bool:
        if self._exactness(number) is not None:
            return True
        if self.aten or not isinstance(number, Node) or not _is_step(number):
            return False
        return all(self._exactness(leaf) is not None for leaf in self._leaves(number))

    def tensor(self, number: Any, device: torch.device, anchor: Node) -> Node:
        """Return a 0-dim float64 node that equals `number`, for a consumer at `anchor`."""
        device = home_of(device)
        # A stack, since an unrolled loop can chain more operations than Python can recurse.
        pending = [number]
        while pending:
            top = pending[-1]
            operands = top.args if self._is_tensor_arithmetic(top) else ()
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

    def leave_to_python(self, number: Node) -> None:
        """Make Python compute a number that has to stay one. A compiler would use sympy."""
        tensor = self._by_python(number, number, _DTYPES[type(value_of(number))])
        number.op, number.target, number.args, number.kwargs = "call_method", "item", (tensor,), {}

    def _exactness(self, number: Any) -> bool | None:
        """Whether a number's tensor has Python's last bit. None if it has no tensor arithmetic."""
        if not isinstance(number, Node):
            fits = isinstance(number, float) or (isinstance(number, int) and abs(number) <= 2**53)
            return True if fits else None
        if number not in self._exact:
            found: bool | None = None
            if self._on_host(number):
                found = True
            elif self._is_leaf(number):
                found = self.aten or _fits_int64(number) or None
            elif name := operation_of(number):
                operands = list(map(self._exactness, number.args))
                if None not in operands and (name not in STEPS or all(operands)):
                    found = name not in CLOSE and all(operands)
            self._exact[number] = found
        return self._exact[number]

    def _on_host(self, node: Node) -> bool:
        return self.host is not None and self.host.has(value_of(node))

    def _is_leaf(self, node: Node) -> bool:
        if node not in self._held and is_float_item(node):
            # A subclass's `.item()` may do more than read: a DTensor's sums over ranks.
            return not compat.is_wrapper_subclass(value_of(node.args[0]))
        value = value_of(node)
        is_size = node not in self.changing and isinstance(value, torch.SymInt | int)
        return node in self._held or (is_size and line_of(value) is None)

    def _is_tensor_arithmetic(self, number: Any) -> bool:
        if not isinstance(number, Node) or self._on_host(number) or self._is_leaf(number):
            return False
        return self._exactness(number) is not None

    def _lower(self, number: Any, device: torch.device, anchor: Node) -> Node:
        if not isinstance(number, Node):
            return self.boxed(number, device, anchor)
        if self.host is not None and self._on_host(number):
            return self.host.fetch(value_of(number), device)
        if self._is_tensor_arithmetic(number):
            name = operation_of(number)
            assert name is not None
            operands = tuple(self._tensors[_key(arg, device)] for arg in number.args)
            if (name, operands) not in self._tensors:
                self._tensors[name, operands] = self._emit(anchor, OPERATIONS[name], *operands)
            return self._tensors[name, operands]
        if number in self._held:
            held = self._held[number]
        elif is_float_item(number):
            # Copied where `.item()` stood, since the tensor may be written afterwards.
            held = self._held[number] = self._emit(number, _snapshot, number.args[0])
        elif self._is_leaf(number):
            return self.boxed(number, device, anchor)
        else:
            held = self._by_python(number, anchor, torch.float64)
        if value_of(held).device == device:
            return held
        return self._emit(anchor, lambda t: t.to(device), held)

    def _leaves(self, number: Node) -> list[Node]:
        return sources_of([number], lambda node: node in self._held)

    def _by_python(self, number: Node, anchor: Node, dtype: torch.dtype) -> Node:
        line, leaves = any_line(value_of(number)), self._leaves(number)
        floats = [leaf for leaf in leaves if isinstance(value_of(leaf), torch.SymFloat)]
        sizes = [leaf for leaf in leaves if leaf not in floats]
        ledger = ledger_of(line.number.node.shape_env)
        given = {x: literal(x.value) for x in ancestors([line]) if ledger.is_pinned(x)}
        for name, nodes in (("floats", floats), ("sizes", sizes)):
            given |= {any_line(value_of(node)): f"{name}[{i}]" for i, node in enumerate(nodes)}
        body = [*ledger.statements([line], given, {}), f"return {line.name}"]
        function, count = define("floats, sizes", body), len(floats)

        def call(*values: Any) -> torch.Tensor:
            operands = list(values[:count]), list(values[count:]), dtype
            return opaque.arithmetic("\n".join(body), function, *operands)

        return self._emit(anchor, call, *(self.tensor(x, CPU, anchor) for x in floats), *sizes)

    def _emit(self, anchor: Node, function: Callable[..., torch.Tensor], *operands: Any) -> Node:
        recorder = Recorder(anchor, self.fake_mode, self.aten)
        values = [recorder.read(arg) if isinstance(arg, Node) else arg for arg in operands]
        with recorder.recording():
            result = function(*values)
        self.added.update(recorder.added)
        return recorder.nodes(result)


def _is_step(node: Node) -> bool:
    """Whether a node computes a line of the ledger from other numbers."""
    line, operands = line_of(value_of(node)), map(value_of, node.all_input_nodes)
    computes = node.op != "placeholder" and all(isinstance(each, SYMBOLIC) for each in operands)
    return computes and line is not None and line.source is not None


def sources_of(numbers: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Return the nodes at which the arithmetic behind `numbers` starts."""
    pending, seen, found = list(numbers), set(), []
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if _is_step(node) and not (stop and stop(node)):
                pending += node.all_input_nodes
            else:
                found.append(node)
    return found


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
