"""Bytes kept for backward by one eager linear layer, and bytes of optimizer state.

python -m benchmarks.memory
"""

import torch
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.optim import AdamWFp8

import float8_scalar as f8
from benchmarks.timing import row, table
from examples.train_lm import RECIPES, LanguageModel

SHARED = ("tensorwise", "rowwise", "rowwise_with_gw_hp")  # the recipes that torchao has too


def held(tensors):
    """The bytes of the distinct storages behind `tensors`, by address."""
    found = {}
    for t in tensors:
        if hasattr(t, "__tensor_flatten__"):
            found |= held(getattr(t, name) for name in t.__tensor_flatten__()[0])
        else:
            found[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes()
    return found


def saved_for_backward(convert):
    model, saved = convert(torch.nn.Sequential(torch.nn.Linear(1024, 64, False).bfloat16())), []
    x = torch.randn(1024, 1024, dtype=torch.bfloat16, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(x)
    storages = held(saved)
    storages.pop(model[0].weight.data_ptr(), None)
    return sum(storages.values()) / x.nbytes


def torchao_recipe(name):
    config = Float8LinearConfig.from_recipe_name(name)
    config = Float8LinearConfig(**(vars(config) | {"emulate": True}))
    return lambda model: convert_to_float8_training(model, config=config)


def optimizer_state(kind):
    params = list(LanguageModel(width=256, layers=2, context=64).parameters())
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = kind(params)
    with torch.compiler.set_stance("force_eager"):
        optimizer.step()
    return sum(held(x for state in optimizer.state.values() for x in state.values()).values())


def main():
    table("Kept for backward, over the bytes of the bf16 input", "Recipe", "Ours", "torchao")
    for name in RECIPES:
        theirs = saved_for_backward(torchao_recipe(name)) if name in SHARED else None
        row(name, saved_for_backward(lambda model, name=name: f8.convert(model, name)), theirs)
    table("Optimizer state, over that of torch.optim.AdamW", "f8.optim.AdamW", "torchao AdamWFp8")
    full = optimizer_state(torch.optim.AdamW)
    row(optimizer_state(f8.optim.AdamW) / full, optimizer_state(AdamWFp8) / full)


if __name__ == "__main__":
    main()
