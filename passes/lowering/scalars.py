"""Which nodes of a graph are dynamic floats, and the tensor that stands for each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ..codegen import literal
from ..compat import private
from ..compat.kinds import FakeTensorMode
from ..nodes import CPU, SYMBOLIC, from_int_input, hint_of, is_float_item, name_of, value_of
from ..rules.op import HALF, kept_rounded
from ..rules.scalar_ops import APPROXIMATE, DISCONTINUOUS, compute, operation_of
from ..tape import ancestors, define, entry_of, is_bare_symbol, reachable, tape_of
from ..tracing.sym_nodes import ensure_entry
from . import opaque_ops
from .graph_io import ScalarInputs, is_step, sources_of
from .node_tracer import NodeTracer

_DTYPES = {torch.SymFloat: torch.float64, torch.SymInt: torch.int64, torch.SymBool: torch.bool}


def float64_device(device: torch.device) -> torch.device:
    """Return where float64 arithmetic for `device` runs. Apple GPUs have no float64."""
    return CPU if device.type == "mps" else device


class ScalarLowering:
    """Lowers the scalar arithmetic of one graph on demand, once per expression and device.

    The host computes what follows from the graph's inputs. The rest is tensor arithmetic where
    that gives Python's result, and else an op that runs Python. An ATen graph has only the second.
    """

    def __init__(
        self, fake_mode: FakeTensorMode, aten: bool, host: ScalarInputs | None = None
    ) -> None:
        self.fake_mode, self.aten, self.host = fake_mode, aten, host
        self.dynamic: set[Node] = set()  # scalars that depend on a float
        self.added: set[Node] = set()
        self._held: dict[Node, Node] = {}  # floats that arrive as tensors, by subgraph boundary
        self._exact: dict[Node, bool | None] = {}
        self._tensors: dict[tuple[object, object], Node] = {}

    def hold(self, scalar: Node, tensor: Node) -> None:
        """Note that `tensor`, a 0-dim float64 tensor that is never written, equals `scalar`."""
        self._held[scalar] = tensor
        self.dynamic.add(scalar)

    def observe(self, node: Node) -> bool:
        """Return whether `node` is a scalar that depends on a float. Call in graph order."""
        value = value_of(node)
        if isinstance(value, SYMBOLIC) and (
            is_float_item(node)
            or is_bare_symbol(value)
            or (node.op == "placeholder" and isinstance(value, torch.SymFloat))
            or any(arg in self.dynamic for arg in node.all_input_nodes)
        ):
            self.dynamic.add(node)
        if node in self.dynamic or (entry_of(value) is not None):
            self._exactness(node)  # now, so that it never recurses deeply
        return node in self.dynamic

    def supports(self, scalar: Node | float) -> bool:
        if self._exactness(scalar) is not None:
            return True
        if self.aten or not isinstance(scalar, Node) or not is_step(scalar):
            return False
        return all(self._exactness(leaf) is not None for leaf in sources_of([scalar], self._held))

    def tensor(self, scalar: Any, device: torch.device, anchor: Node) -> Node:
        """Return a 0-dim float64 node that equals `scalar`, for a consumer at `anchor`."""
        device = float64_device(device)
        # A stack, since an unrolled loop can chain more operations than Python can recurse.
        pending = [scalar]
        while pending:
            top = pending[-1]
            operands = top.args if self._is_tensor_arithmetic(top) else ()
            waiting = [arg for arg in operands if _key(arg, device) not in self._tensors]
            if waiting:
                pending += waiting
            elif _key(pending.pop(), device) not in self._tensors:
                self._tensors[_key(top, device)] = self._lower(top, device, anchor)
        return self._tensors[_key(scalar, device)]

    def boxed(self, scalar: Node | float, device: torch.device, anchor: Node) -> Node:
        """Return a tensor filled with a constant, or with a scalar that stays in the graph."""
        scalar = float(scalar) if isinstance(scalar, int) else scalar  # it may exceed int64
        return self._emit(
            anchor, lambda n: torch.full((), n, dtype=torch.float64, device=device), scalar
        )

    def leave_to_python(self, scalar: Node) -> None:
        """Make Python compute a scalar that has to stay one. A compiler would use sympy."""
        tensor = self._by_python(scalar, scalar, _DTYPES[type(value_of(scalar))])
        scalar.op, scalar.target, scalar.args, scalar.kwargs = "call_method", "item", (tensor,), {}

    def _exactness(self, scalar: Any) -> bool | None:
        """Whether a scalar's tensor has Python's last bit. None if it has no tensor arithmetic."""
        if not isinstance(scalar, Node):
            fits = isinstance(scalar, float) or (isinstance(scalar, int) and abs(scalar) <= 2**53)
            return True if fits else None
        if scalar not in self._exact:
            found: bool | None = None
            if self._on_host(scalar):
                found = True
            elif self._is_leaf(scalar):
                found = self.aten or _fits_int64(scalar) or None
            elif name := operation_of(scalar):
                operands = list(map(self._exactness, scalar.args))
                if None not in operands and (name not in DISCONTINUOUS or all(operands)):
                    found = name not in APPROXIMATE and all(operands)
            self._exact[scalar] = found
        return self._exact[scalar]

    def _on_host(self, node: Node) -> bool:
        return self.host is not None and self.host.has(value_of(node))

    def _is_leaf(self, node: Node) -> bool:
        if node not in self._held and is_float_item(node):
            # A subclass's `.item()` may do more than read: a DTensor's sums over ranks.
            return not private.is_traceable_wrapper_subclass(value_of(node.args[0]))
        value = value_of(node)
        is_size = node not in self.dynamic and isinstance(value, torch.SymInt | int)
        return node in self._held or (is_size and entry_of(value) is None)

    def _is_tensor_arithmetic(self, scalar: Node | float) -> bool:
        if not isinstance(scalar, Node) or self._on_host(scalar) or self._is_leaf(scalar):
            return False
        return self._exactness(scalar) is not None

    def _lower(self, scalar: Node | float, device: torch.device, anchor: Node) -> Node:
        if not isinstance(scalar, Node):
            return self.boxed(scalar, device, anchor)
        if self.host is not None and self._on_host(scalar):
            return self.host.fetch(value_of(scalar), device)
        if self._is_tensor_arithmetic(scalar):
            name = operation_of(scalar)
            assert name is not None
            operands = tuple(self._tensors[_key(arg, device)] for arg in scalar.args)
            if (name, operands) not in self._tensors:
                self._tensors[name, operands] = self._emit(
                    anchor, partial(compute, name), *operands
                )
            return self._tensors[name, operands]
        if scalar in self._held:
            held = self._held[scalar]
        elif is_float_item(scalar):
            # Copied where `.item()` stood, since the tensor may be written afterwards.
            held = self._held[scalar] = self._emit(scalar, _snapshot, scalar.args[0])
        elif self._is_leaf(scalar):
            return self.boxed(scalar, device, anchor)
        else:
            held = self._by_python(scalar, anchor, torch.float64)
        if value_of(held).device == device:
            return held
        return self._emit(anchor, lambda t: t.to(device), held)

    def _by_python(self, scalar: Node, anchor: Node, dtype: torch.dtype) -> Node:
        entry, leaves = ensure_entry(value_of(scalar)), sources_of([scalar], self._held)
        floats = [leaf for leaf in leaves if isinstance(value_of(leaf), torch.SymFloat)]
        sizes = [leaf for leaf in leaves if leaf not in floats]
        tape = tape_of(entry.scalar.node.shape_env)
        given = {x: literal(x.value) for x in ancestors([entry]) if tape.is_specialised(x)}
        for name, nodes in (("floats", floats), ("sizes", sizes)):
            given |= {ensure_entry(value_of(node)): f"{name}[{i}]" for i, node in enumerate(nodes)}
        body = [*tape.statements([entry], given, {}), f"return {entry.name}"]
        function, count = define("floats, sizes", body), len(floats)

        def call(*values: object) -> torch.Tensor:
            operands = list(values[:count]), list(values[count:]), dtype
            return opaque_ops.arithmetic("\n".join(body), function, *operands)

        return self._emit(anchor, call, *(self.tensor(x, CPU, anchor) for x in floats), *sizes)

    def _emit(self, anchor: Node, function: Callable[..., torch.Tensor], *operands: object) -> Node:
        tracer = NodeTracer(anchor, self.fake_mode, self.aten)
        values = [tracer.read(arg) if isinstance(arg, Node) else arg for arg in operands]
        with tracer.tracing():
            result = function(*values)
        self.added.update(tracer.added)
        return tracer.nodes(result)


def _fits_int64(scalar: Node) -> bool:
    """Guard that each step of integer arithmetic fits: kernels wrap around, and Python does not."""

    def is_backed_int(node: Node) -> bool:
        return isinstance(value_of(node), torch.SymInt) and hint_of(value_of(node)) is not None

    steps = reachable([scalar], lambda node: node.all_input_nodes if is_backed_int(node) else ())
    # Two-sided bounds would become the symbol's range, and torch would work out exp of them.
    return all(
        abs(value_of(node)) < 2**63 - 1
        for node in filter(is_backed_int, steps)
        if name_of(node)[0] in ("operator", "math", "builtins") or from_int_input(value_of(node))
    )


def _key(scalar: Any, device: torch.device) -> tuple[object, torch.device]:
    # repr tells 0.0 from -0.0.
    return scalar if isinstance(scalar, Node) else repr(float(scalar)), device


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().reshape(())
    tensor = kept_rounded(tensor) if tensor.dtype in HALF else tensor
    return tensor.to(float64_device(tensor.device)).to(torch.float64, copy=True)
