"""The size of a Float8Cache, and a language model's perplexity and decoding speed with it.

python benchmarks/kv_cache.py TEXT [--parts size perplexity decoding]
"""

import argparse
import copy
import itertools
import math
from functools import partial
from pathlib import Path

import torch
from timing import race, row, table
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from float8_scalar.integrations.transformers import Float8Cache

WINDOW, CONTEXT = 500, 2000
CACHES = {"DynamicCache": DynamicCache, "Float8Cache": Float8Cache}


def filled(model, kind, tokens):
    cache = kind(config=model.config)
    model(tokens[None], cache=cache, logits_to_keep=1)
    return cache


def report_size(model, tokens, args) -> None:
    table(f"A cache of {WINDOW} tokens", "cache", "bytes a token", "size")
    sizes = {}
    for name, kind in CACHES.items():
        layers = filled(model, kind, tokens[:WINDOW]).layers
        sizes[name] = sum(t.untyped_storage().nbytes() for x in layers for t in (x.keys, x.values))
        row(name, sizes[name] // WINDOW, f"{sizes[name] / sizes['DynamicCache']:.3f}x")


def perplexity(model, kind, tokens) -> float:
    """A Float8Cache rounds new tokens too, so one call reads what decoding one by one would."""
    windows = [w[None] for w in tokens.split(WINDOW) if len(w) > 1]
    total = sum(
        model(w, labels=w, cache=kind(config=model.config)).loss.item() * (w.numel() - 1)
        for w in windows
    )
    return math.exp(total / sum(w.numel() - 1 for w in windows))


def report_perplexity(model, tokens, args) -> None:
    table(f"Perplexity over {args.tokens} tokens", "cache", "perplexity", "rise")
    found = {}
    for name, kind in CACHES.items():
        found[name] = perplexity(model, kind, tokens[: args.tokens])
        row(name, f"{found[name]:.3f}", f"{found[name] / found['DynamicCache'] - 1:+.2%}")


def report_decoding(model, tokens, args) -> None:
    def step(cache):
        model(tokens[None, CONTEXT : CONTEXT + 1], cache=cache)
        cache.crop(-1)

    # A prefill in float32 takes less time where a processor has no bfloat16 instructions.
    caches, dtype = {name: kind(config=model.config) for name, kind in CACHES.items()}, model.dtype
    prefilled = filled(copy.deepcopy(model).float(), DynamicCache, tokens[:CONTEXT])
    for cache, (index, layer) in itertools.product(caches.values(), enumerate(prefilled.layers)):
        cache.update(layer.keys.to(dtype), layer.values.to(dtype), index)
    times = race({name: partial(step, cache) for name, cache in caches.items()}, rounds=15)
    title = f"A token after {CONTEXT} others, on {torch.get_num_threads()} thread(s)"
    table(title, "cache", "ms", "speed")
    for name, time in times.items():
        row(name, time, f"{times['DynamicCache'] / time:.2f}x")


PARTS = {"size": report_size, "perplexity": report_perplexity, "decoding": report_decoding}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--tokens", type=int, default=20_000)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text("utf-8"), verbose=False).input_ids)
    if len(tokens) < (needed := max(args.tokens, CONTEXT + 1)):
        parser.error(f"the text has {len(tokens)} tokens, and this run needs {needed}")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    for part in args.parts:
        PARTS[part](model, tokens, args)


if __name__ == "__main__":
    main()
