"""What the thunder tests share."""

import copy
import operator

import torch
from torch import nn
from torch.nn import functional as F

from tests.support import FORMATS

aten = torch.ops.aten
PRODUCTS = (aten.mm.default, aten.addmm.default, aten._scaled_mm.default)


class Block(nn.Module):
    """Thunder and eager sum in different orders. In float32 that moves a value across a rounding
    tie now and then, which ones depending on the processor, and a float8 step is up to 25%."""

    dtype = torch.float64

    def __init__(self, width=32, heads=2):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width, bias=False)
        self.to(self.dtype)

    def forward(self, x, gain):
        batch, length, _ = x.shape
        qkv = self.qkv(self.norm1(x)).view(batch, length, 3, self.heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + gain * self.down(F.gelu(self.up(self.norm2(x))))


def mlp():
    return nn.Sequential(nn.Linear(16, 40), nn.ReLU(), nn.Linear(40, 8, bias=False))


def twins(model):
    return model, copy.deepcopy(model)


def results(call, model, *args):
    """The output, then the gradients of the arguments and parameters that need one."""
    output = call(*args)
    leaves = [x for x in (*args, *model.parameters()) if getattr(x, "requires_grad", False)]
    weights = torch.linspace(-1, 2, output.numel()).view(output.shape).to(output.dtype)
    return [output.detach(), *torch.autograd.grad(output, leaves, weights)]


def traced_products(trace):
    return sum(call.sym.name == "float8_product" for call in trace.bound_symbols)


def float8_products(graph):
    """The matrix products in an FX graph that have an operand decoded from float8 bytes."""

    def is_decoded(node):
        if node.meta["val"].dtype in FORMATS:
            return True
        passes_on = (aten.mul.Tensor, aten._to_copy.default)
        follows = node.target in passes_on or getattr(node.target, "is_view", False)
        return follows and is_decoded(node.args[0])

    products = [node for node in graph.graph.nodes if node.target in PRODUCTS]
    operands = [n.args[1:3] if n.target is aten.addmm.default else n.args[:2] for n in products]
    return sum(any(map(is_decoded, pair)) for pair in operands)


def assert_plain_aten(graph):
    for node in graph.graph.nodes:
        assert node.op in ("placeholder", "call_function", "output"), node
        if node.op == "call_function" and node.target is not operator.getitem:
            assert getattr(node.target, "namespace", None) == "aten", node.target
            assert node.target is not aten._local_scalar_dense.default
        assert not hasattr(node.meta.get("val"), "qdata")
