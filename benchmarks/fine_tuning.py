"""Held-out loss after fine-tuning float8 weights, beside high-precision ones.

    python -m benchmarks.fine_tuning TEXT_FILE

Each seed draws its own batches of 256 tokens. The last 4,096 tokens are held out.
"""

import argparse
from pathlib import Path
from statistics import mean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import float8_scalar as f8
from benchmarks.timing import row, table

WEIGHT_ONLY = f8.Recipe((None, f8.Cast(block=(1, None))), None, None)
RECIPES = {"high precision": None, "weight-only": WEIGHT_ONLY, "rowwise": "rowwise"}
HELD_OUT = 32  # windows


def held_out_loss(arguments, windows, recipe, seed):
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    if recipe is not None:
        f8.convert(model, recipe, weights="float8")
    adamw = torch.optim.AdamW if recipe is None else f8.optim.AdamW
    optimizer, drawn = adamw(model.parameters(), arguments.lr), torch.Generator().manual_seed(seed)
    order = torch.randperm(len(windows) - HELD_OUT, generator=drawn)
    for batch in windows[order[: 2 * arguments.steps]].split(2):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return mean(model(x, labels=x).loss.item() for x in windows[-HELD_OUT:].split(4))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lr", type=float, default=1e-5)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(arguments.text.read_text("utf-8-sig"), verbose=False).input_ids
    windows, means = torch.tensor(tokens).unfold(0, 128, 128), []
    table("Held-out loss", "Weights", "Mean", "By seed", "Above high precision")
    for name, recipe in RECIPES.items():
        losses = [held_out_loss(arguments, windows, recipe, s) for s in range(arguments.seeds)]
        means.append(mean(losses))
        each = ", ".join(f"{loss:.4f}" for loss in losses)
        row(name, f"{means[-1]:.4f}", each, f"{means[-1] / means[0] - 1:+.2%}")


if __name__ == "__main__":
    main()
