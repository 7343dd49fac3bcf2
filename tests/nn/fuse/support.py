"""Small modules to fuse. The oracle is the same module unfused."""

import copy
from collections import Counter

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import float8_scalar as f8
from float8_scalar.kernels import restriction
from float8_scalar.kernels.works import operands
from tests.support import varied


def swiglu(self, gate, up):
    return F.silu(gate) * up


class MLP(nn.Module):
    """Its layers are declared in another order than they are used."""

    def __init__(self, middle=swiglu, width=48, hidden=128, bias=False):
        super().__init__()
        self.w2, self.w3 = nn.Linear(hidden, width, bias), nn.Linear(width, hidden, bias)
        self.w1, self.middle = nn.Linear(width, hidden, bias), middle

    def forward(self, x):
        up = self.w3(x)
        return self.w2(self.middle(self, self.w1(x), up))


class Siblings(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.q, self.k, self.v, self.between = *(nn.Linear(16, n) for n in (8, 4, 2)), between

    def forward(self, x):
        return torch.cat([self.q(x), self.k(x := self.between(x)), self.v(x)], -1)


def hf(kind="Llama", **more):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "pad_token_id": 0}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(**sizes | {"head_dim": 16} | more)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, param in model.named_parameters():
        if "norm" in name:
            param.data += 0.3 * torch.randn_like(param)
    return model


def twins(model, recipe="tensorwise", **options):
    """The model fused, and unfused."""
    unfused = f8.convert(model, recipe)
    return f8.fuse(copy.deepcopy(unfused), **options), unfused


def results(model, x, call=None, autocast=False):
    """The output and every gradient. The model gets an input that no other tensor shares."""
    x = x.detach().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y = (model if call is None else call)(x.clone())
    model.zero_grad()
    y.backward(varied(*y.shape, seed=5).to(y.dtype))
    return [y.detach(), x.grad, *(p.grad for p in model.parameters())]


def assert_alike(fused, unfused, x, call=None):
    torch.testing.assert_close(results(fused, x, call), results(unfused, x), rtol=0, atol=0)


def count_casts(monkeypatch):
    """By the matrix's shape, or for one that the cast computes, by its op."""
    counts, run = Counter(), operands.run

    def counting(work, fields, x, *rest):
        counts[getattr(x, "op", None) or tuple(x.shape)] += 1
        return run(work, fields, x, *rest)

    monkeypatch.setattr(operands, "run", counting)
    monkeypatch.setattr(restriction, "records", [{}])  # or a repeated cast would be bound
    return counts


def compiled(function, **options):
    """`function` under aot_eager, and a list of each product's activation and number of weights."""
    found = []

    def backend(graph, inputs):
        nodes = (node for each in graph.modules() for node in each.graph.nodes)
        calls = (node for node in nodes if node.target is torch.ops.float8_scalar.product)
        found.extend((call.args[2], len(call.args[4])) for call in calls)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(function, backend=backend, **{"fullgraph": True} | options), found
