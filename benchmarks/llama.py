"""A block of Llama 3 8B, and the variants of a model that the benchmarks compare."""

import copy
import dataclasses
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import float8_scalar as f8


def rotate(x, angles):
    first, second = x.chunk(2, -1)
    return x * angles[0] + torch.cat([-second, first], -1) * angles[1]


def causal_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


class Attention(nn.Module):
    def __init__(self, width, head, attend):
        super().__init__()
        linear, self.head, self.attend = partial(nn.Linear, width, bias=False), head, attend
        self.q, self.k, self.v, self.o = map(linear, (width, width // 4, width // 4, width))

    def forward(self, x, angles):
        heads = (layer(x).unflatten(-1, (-1, self.head)) for layer in (self.q, self.k, self.v))
        q, k, v = (each.transpose(1, 2) for each in heads)
        return self.o(
            self.attend(rotate(q, angles), rotate(k, angles), v).transpose(1, 2).flatten(2)
        )


class MLP(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width=4096, hidden=14336, head=128, attend=causal_attention):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.attention, self.mlp = Attention(width, head, attend), MLP(width, hidden)

    def forward(self, x, angles):
        x = x + self.attention(self.norm1(x), angles)
        return x + self.mlp(self.norm2(x))


def angles_for(length, head):
    turns = torch.arange(length)[:, None] * 1e4 ** -torch.linspace(0, 1, head // 2).repeat(2)
    return torch.stack([turns.cos(), turns.sin()])


def variant(model, name, emulate=False):
    """A copy, by `name`: "bfloat16", "torchao RECIPE", or a recipe with "fused" or "compact"."""
    model, (first, *rest) = copy.deepcopy(model), name.split()
    if first == "torchao":
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = dataclasses.replace(Float8LinearConfig.from_recipe_name(*rest), emulate=emulate)
        return convert_to_float8_training(model, config=config)
    if first != "bfloat16":
        f8.convert(model, first)
    return f8.fuse(model, compact="compact" in rest) if rest else model
