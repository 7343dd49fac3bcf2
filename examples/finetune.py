"""Fine-tune a Hugging Face language model in float8, beside a high-precision twin.

python examples/finetune.py HuggingFaceTB/SmolLM2-135M TEXT_FILE
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import float8_scalar as f8


def finetune(args, batches, held_out, recipe):
    """The held-out loss before and after."""
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    if recipe is not None:
        f8.convert(model, recipe, filter=lambda module, name: name != "lm_head")
    adamw = torch.optim.AdamW if recipe is None else f8.optim.AdamW
    optimizer = adamw(model.parameters(), lr=args.lr)

    def loss(tokens):
        with torch.autocast("cuda", torch.bfloat16, enabled=args.device == "cuda"):
            return model(tokens.to(args.device), labels=tokens.to(args.device)).loss

    with torch.no_grad():
        before = loss(held_out).item()
    torch.manual_seed(0)
    model.train()
    for step, batch in enumerate(batches, 1):
        value = loss(batch)
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"{recipe or 'high precision'}: step {step}, loss {value.item():.3f}", flush=True)
    model.eval()
    with torch.no_grad():
        return before, loss(held_out).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a Hugging Face model name")
    parser.add_argument("text", type=Path)
    parser.add_argument("--recipe", default="rowwise")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    needed = 128 * (2 * args.steps + 4)
    text = args.text.read_text("utf-8-sig", errors="replace")[: 20 * needed]
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    if len(tokens) < needed:
        parser.error(f"{args.text} has {len(tokens)} tokens; {args.steps} steps need {needed}")
    windows = torch.tensor(tokens[:needed]).view(-1, 128)
    results = {
        recipe or "high precision": finetune(args, windows[:-4].split(2), windows[-4:], recipe)
        for recipe in (args.recipe, None)
    }
    for name, (before, after) in results.items():
        print(f"{name}: held-out loss {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
