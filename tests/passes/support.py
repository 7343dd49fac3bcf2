from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from float8_scalar import passes
from tests.passes.programs import make_input

VALUES = (0.11, 0.37, 0.59, 0.97)


class Graphs:
    """An inner back end that runs AOTAutograd and keeps the graphs that it sees."""

    def __init__(self):
        self.dynamo, self.aten = [], []

    def __call__(self, module, inputs):
        compiled = aot_autograd(fw_compiler=self._keep)(module, inputs)
        self.dynamo.append(module)
        return compiled

    def __len__(self):
        return len(self.dynamo)

    def __bool__(self):
        return True

    def _keep(self, module, inputs):
        self.aten.append(module)
        return make_boxed_func(module.forward)

    def targets(self):
        return [target for module in self.aten for target in targets(module)]


def targets(module):
    graphs = [m.graph for m in module.modules() if isinstance(m, torch.fx.GraphModule)]
    return [str(n.target) for graph in graphs for n in graph.nodes if n.op == "call_function"]


def syncs(names):
    return [name for name in names if "_local_scalar_dense" in name or "aten.item" in name]


def with_gradient(function, x, *args):
    result = function(x, *args)
    if not (torch.is_tensor(result) and result.requires_grad):
        return result
    cotangent = torch.linspace(0.5, 1.5, result.numel()).reshape(result.shape).to(result.dtype)
    return result, torch.autograd.grad(result, x, cotangent, allow_unused=True)


def python_cond(predicate, on_true, on_false, operands=()):
    """What `torch.cond` means. Eager's compiles its branches, and from 2.15 fails on a float."""
    return on_true(*operands) if predicate else on_false(*operands)


def check(function, x=None, values=VALUES, compile_options=None, **tolerance):
    """Compare `function(x, s)` with eager, gradients included. Returns the graphs."""
    x = make_input().requires_grad_() if x is None else x
    graphs = Graphs()
    compiled = passes.compile(function, backend=graphs, fullgraph=True, **(compile_options or {}))
    for s in values:
        actual = with_gradient(compiled, x, s)
        with mock.patch.object(torch, "cond", python_cond):
            expected = with_gradient(function, x, s)
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    return graphs
