"""Perplexity and decoding speed of a quantized language model, and its trip through a checkpoint.

python benchmarks/inference.py TEXT [--parts perplexity decoding exchange]
"""

import argparse
import copy
import math
import tempfile
from functools import partial
from pathlib import Path

import torch
from timing import race, row, table
from transformers import AutoModelForCausalLM, AutoTokenizer

import float8_scalar as f8

WINDOW = 500
CALIBRATION_TOKENS = 2000  # from the end of the text, which the perplexity does not cover


def in_blocks(module: torch.nn.Module, name: str) -> bool:
    """The layers that torchao's users quantize."""
    return isinstance(module, torch.nn.Linear) and name != "lm_head"


def with_torchao(model: torch.nn.Module, **options) -> None:
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    quantize_(model, Float8WeightOnlyConfig(), **options)


def variants(tokens: torch.Tensor) -> dict:
    def calibrate(model: torch.nn.Module) -> None:
        for window in tokens[-CALIBRATION_TOKENS:].split(WINDOW):
            model(window[None])

    searched = partial(f8.quantize_, scale="mse")
    whole = partial(f8.quantize_, filter=lambda module, name: True)
    return {
        "torchao": partial(with_torchao, filter_fn=in_blocks),
        "amax": f8.quantize_,
        "mse": searched,
        "calibrated": partial(searched, calibrate=calibrate),
        "all-torchao": with_torchao,
        "all-amax": whole,
        "all-calibrated": partial(whole, scale="mse", calibrate=calibrate),
        "activations": partial(f8.quantize_, activations=True),
    }


def changed(model: torch.nn.Module, change) -> torch.nn.Module:
    model = copy.deepcopy(model)
    change(model)
    return model


@torch.no_grad()
def perplexity(model: torch.nn.Module, tokens: torch.Tensor) -> float:
    windows = [w[None] for w in tokens.split(WINDOW) if len(w) > 1]
    total = sum(model(w, labels=w, use_cache=False).loss.item() * (w.numel() - 1) for w in windows)
    return math.exp(total / sum(w.numel() - 1 for w in windows))


def report_perplexity(model, tokens, args) -> None:
    table(f"Perplexity over {args.tokens} tokens", "weights", "perplexity", "rise")
    changes, tokens = variants(tokens), tokens[: args.tokens]
    base = perplexity(model, tokens)
    row("float32", f"{base:.3f}", None)
    for name in args.variants or changes:
        value = perplexity(changed(model, changes[name]), tokens)
        row(name, f"{value:.3f}", f"{value / base - 1:+.2%}")


def report_decoding(model, tokens, args) -> None:
    changes, count = variants(tokens), 16
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    changes["amax, fused"] = lambda model: f8.fuse(f8.quantize_(model))
    model, plain = model if args.dtype == "float32" else copy.deepcopy(model).bfloat16(), args.dtype
    works = {plain: partial(model.generate, tokens[None, :4], **options)}
    sizes = {plain: model.get_memory_footprint()}
    for name in ("torchao", "amax", "amax, fused", "all-amax"):
        served = changed(model, changes[name])
        works[name] = partial(served.generate, tokens[None, :4], **options)
        sizes[name] = None if name == "torchao" else served.get_memory_footprint()
    times = race({name: work for name, work in works.items() if name != "torchao"}, rounds=7)
    times |= race({"torchao": works["torchao"]}, rounds=1)  # it takes seconds a round
    table(f"Decoding on {torch.get_num_threads()} thread(s)", "weights", "MB", "tokens/s", "speed")
    for name in works:
        megabytes = sizes[name] and round(sizes[name] / 1e6)
        row(name, megabytes, 1e3 * count / times[name], f"{times[plain] / times[name]:.2f}x")


@torch.no_grad()
def report_exchange(model, tokens, args) -> None:
    from float8_scalar.cli import main

    prompt, layout = tokens[None, :64], "compressed-tensors"
    with tempfile.TemporaryDirectory() as folder:
        if main(["quantize", args.model, folder, "--format", layout]):
            raise SystemExit(1)
        theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        f8.load(folder, into=(ours := copy.deepcopy(model)), activations=False)
        logits = ours(prompt).logits
        apart = [(m(prompt).logits - logits).abs().max().item() for m in (theirs, model)]
    table("Largest difference of logits from f8.load's", "format", "transformers", "unquantized")
    row(layout, *apart)


PARTS = {"perplexity": report_perplexity, "decoding": report_decoding, "exchange": report_exchange}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=20_000)
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32", help="of decoding"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--variants", nargs="+", choices=variants(torch.empty(0)))
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text("utf-8"), verbose=False).input_ids)
    if len(tokens) < args.tokens + CALIBRATION_TOKENS:
        parser.error(f"the text has only {len(tokens)} tokens; pass a smaller --tokens")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.generation_config.pad_token_id = tokenizer.eos_token_id
    for part in args.parts:
        PARTS[part](model, tokens, args)


if __name__ == "__main__":
    main()
