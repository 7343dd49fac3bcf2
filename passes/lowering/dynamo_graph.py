"""Rewrite a whole Dynamo graph. Floats enter and leave its subgraphs as float64 tensors."""

import torch
from torch.fx import GraphModule, Node, map_arg

from ..compat.kinds import Number, Symbolic
from ..nodes import CPU, SYMBOLIC, hint_of, is_float_item, subgraphs_of, substitute, value_of
from ..rules.scalar_ops import operation_of
from ..tape import CALL_ID, Entry, Tape, ancestors, entry_of, is_bare_symbol
from ..tracing.example_values import DECIDES_SIZE
from .routes import Router, constant_args
from .scalars import ScalarLowering

_IS_SUBGRAPH = "floats_cross_as_tensors"  # a key of `meta`; two calls may share one subgraph


class DynamoRewriter(Router):
    """Floats cross into and out of a subgraph on `device`, unless it reads them on the host."""

    def __init__(
        self,
        module: GraphModule,
        lowering: ScalarLowering,
        device: torch.device,
        tape: Tape,
        on_host: set[Entry] | None = None,
    ) -> None:
        super().__init__(module, lowering, tape)
        self.device = device
        self.on_host = _read_on_host(module) if on_host is None else on_host

    def visit(self, node: Node) -> None:
        self.tape.pending_calls.pop(node.meta.get(CALL_ID, -1), None)
        if subgraphs := subgraphs_of(self.module, node):
            self.call_subgraphs(node, subgraphs)
        elif node.op == "output":
            if _IS_SUBGRAPH in self.module.meta:
                self.pass_as_tensors(node)
        elif not isinstance(value_of(node), SYMBOLIC):
            super().visit(node)

    def call_subgraphs(self, node: Node, subgraphs: list[GraphModule]) -> None:
        for subgraph in subgraphs:
            if _IS_SUBGRAPH not in subgraph.meta:
                subgraph.meta[_IS_SUBGRAPH] = True
                lowering = ScalarLowering(self.lowering.fake_mode, aten=False)
                inner = DynamoRewriter(subgraph, lowering, self.device, self.tape, self.on_host)
                inner.receive(subgraph.graph.find_nodes(op="placeholder"))
                inner.run()
        if str(node.target).startswith("flex_attention"):
            # Its `scale` is a real float; what its subgraphs capture comes in tuples.
            node.args = tuple(
                self.guarded_value(node, arg, "no rule covers it")
                if isinstance(arg, Node) and arg in self.lowering.dynamic
                else arg
                for arg in node.args
            )
        self.pass_as_tensors(node)
        self.receive(list(node.users))

    def transfer_device(self, scalar: Symbolic) -> torch.device:
        return CPU if entry_of(scalar) in self.on_host else self.device

    def receive(self, nodes: list[Node]) -> None:
        """Retype the floats among `nodes`, which now arrive as tensors."""
        graph = self.module.graph
        for node in nodes:
            scalar, users = value_of(node), list(node.users)
            if not isinstance(scalar, torch.SymFloat):
                if is_bare_symbol(scalar) and node.op == "placeholder":
                    for user in users:
                        self.specialise(user, node, DECIDES_SIZE)
                continue
            anchor = node.next
            while anchor.op == "placeholder":
                anchor = anchor.next
            with graph.inserting_before(anchor):
                item = graph.call_method("item", (node,))
            for user in users:
                substitute(user, node, item)
            item.meta["example_value"] = scalar
            with self.lowering.fake_mode:
                tensor = torch.empty((), dtype=torch.float64, device=self.transfer_device(scalar))
            # Dynamo lets a subgraph's input share its `meta` with the node outside.
            node.meta, node.type = {**node.meta, "example_value": tensor}, None
            self.lowering.hold(item, node)

    def pass_as_tensors(self, node: Node) -> None:
        def convert(arg: Node) -> Node | Number:
            if not isinstance(value_of(arg), torch.SymFloat):
                is_dynamic = arg in self.lowering.dynamic
                return self.guarded_value(node, arg, DECIDES_SIZE) if is_dynamic else arg
            device = self.transfer_device(value_of(arg))
            if self.lowering.supports(arg):
                return self.lowering.tensor(arg, device, node)
            constant = self.guarded_value(node, arg, "its arithmetic has no tensor form")
            return self.lowering.boxed(constant, device, node)

        node.args = map_arg(node.args, convert)

    def finish(self) -> None:
        super().finish()
        # What is left has to stay a scalar, such as a size that tensor data decides.
        for node in reversed(self.module.graph.nodes):
            if node not in self.lowering.dynamic or not node.users or node.op == "placeholder":
                continue
            if hint_of(value := value_of(node)) is not None:
                for user in list(node.users):
                    self.specialise(user, node, "it is mixed with an `.item()` that has to stay")
            elif is_bare_symbol(value) and not is_float_item(node) and self.lowering.supports(node):
                self.lowering.leave_to_python(node)
            super().finish()


def _read_on_host(root: GraphModule) -> set[Entry]:
    """Return the floats that a subgraph may need in Python, where a device would have to sync."""
    needed = []
    for module in root.modules():
        if module is root or not isinstance(module, GraphModule):
            continue
        for node in module.graph.nodes:
            entries = [entry for arg in node.all_input_nodes if (entry := entry_of(value_of(arg)))]
            if not entries or node.op == "output" or subgraphs_of(module, node):
                continue
            if isinstance(value_of(node), SYMBOLIC):
                needed += entries if operation_of(node) is None else []
                continue
            constants = map(entry_of, map(value_of, constant_args(node)))
            needed += [entry for entry in constants if entry and entry.changed]
    return ancestors(needed)
