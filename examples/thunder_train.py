"""Train a transformer block in float8 under lightning-thunder, then look at its FX graphs."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import float8_scalar as f8
from float8_scalar.integrations import thunder

WIDTH, HEADS, STEPS = 32, 2, 50


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor, gain: float) -> Tensor:
        batch, length, _ = x.shape
        qkv = self.qkv(self.norm1(x)).view(batch, length, 3, HEADS, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + gain * self.down(F.gelu(self.up(self.norm2(x))))


def main() -> None:
    torch.manual_seed(0)
    model = Block()
    x, target = torch.randn(4, 16, WIDTH), torch.randn(4, 16, WIDTH)
    eager = f8.convert(copy.deepcopy(model), "rowwise")

    jitted = thunder.jit(model, recipe="rowwise")
    print(f"difference from eager float8: {(jitted(x, 1.0) - eager(x, 1.0)).abs().max():.1e}")
    optimizer = torch.optim.AdamW(jitted.parameters(), lr=1e-2)
    for step in range(1, STEPS + 1):
        gain = min(1.0, step / 20)  # a new value does not recompile
        loss = F.mse_loss(jitted(x, gain), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 10 == 0:
            print(f"step {step:2}  loss {loss.item():.4f}")
    print(jitted.report())

    weight = f8.quantize(model.up.weight.detach(), block=(1, None))
    graphs = thunder.to_fx(lambda x, weight, s: x @ weight.t() * s, x[0], weight, 0.5)
    print(graphs.forward.graph)


if __name__ == "__main__":
    main()
