"""A torchao training script. The import of torchao's names is the one line that was changed."""

import torch
from torch import nn

# Was: from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from float8_scalar.integrations.torchao import Float8LinearConfig, convert_to_float8_training


def is_not_the_head(module: nn.Module, name: str) -> bool:
    return name != "4"


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 1)
    )
    config = Float8LinearConfig.from_recipe_name("rowwise")
    convert_to_float8_training(model, config=config, module_filter_fn=is_not_the_head)
    print(model)

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    x = torch.randn(256, 32)
    target = (x[:, :1] * x[:, 1:2]).tanh()
    for step in range(1, 61):
        loss = nn.functional.mse_loss(model(x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 20 == 0:
            print(f"step {step:2}  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
