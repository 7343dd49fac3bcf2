"""The peak memory of a whole training step, and the Llamas that fit on a card.

    python -m benchmarks.step_memory

Peaks are from the CPU allocator's records, with the weights and the optimizer's state. A model is
measured with its width, vocabulary and tokens all divided by one number. That divides each matrix
by its square, and so the peak is multiplied by that again.
"""

import argparse
import gc

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import float8_scalar as f8
from benchmarks.memory import held
from benchmarks.timing import row, table
from examples.float8_weights import peak_bytes

# Width, MLP width, layers, heads, key heads and vocabulary. No output layer is tied.
LLAMAS = {
    "3.2 1B": (2048, 8192, 16, 32, 8, 128256),
    "3.2 3B": (3072, 8192, 28, 24, 8, 128256),
    "3.1 8B": (4096, 14336, 32, 32, 8, 128256),
    "2 13B": (5120, 13824, 40, 40, 40, 32000),
    "Code 34B": (8192, 22016, 48, 64, 8, 32000),
}
WAYS = ("bfloat16", "float8 products and moments", "float8 weights")


def step_peak(sizes, divisor, tokens, way):
    """The bytes, and the number of parameters."""
    width, inner, layers, heads, key_heads, vocabulary = sizes
    config = LlamaConfig(
        vocab_size=vocabulary // divisor,
        hidden_size=width // divisor,
        intermediate_size=inner // divisor,
        num_hidden_layers=layers,
        num_attention_heads=heads // key_heads,
        num_key_value_heads=1,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    is_stored = way == "float8 weights"
    if way == "bfloat16":
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    else:
        f8.convert(
            model,
            "rowwise",
            lambda _, name: name != "lm_head",
            weights="float8" if is_stored else None,
        )
        f8.fuse(model, compact=True, loss=is_stored)
        optimizer = f8.optim.AdamW(model.parameters(), in_backward=is_stored)
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    optimizer.step(), optimizer.zero_grad()
    ids = torch.randint(config.vocab_size, (1, tokens))

    def step():
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step(), optimizer.zero_grad()

    gc.collect()
    state = [x for each in optimizer.state.values() for x in each.values()]
    kept = sum(held([*model.parameters(), *state]).values())
    return kept + peak_bytes(step), model.num_parameters()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048, help="in a step on a card")
    tokens = parser.parse_args().tokens
    table(
        "Llama 3.2 1B at an eighth of its width",
        "Tokens",
        "Way",
        "Bytes a parameter",
        "Over bfloat16",
    )
    for count in (8, 512):
        peaks = {way: step_peak(LLAMAS["3.2 1B"], 8, count, way) for way in WAYS}
        for way, (peak, size) in peaks.items():
            row(count, way, peak / size, peak / peaks["bfloat16"][0])
    table(f"GB for a step of {tokens} tokens", "Llama", *WAYS)
    for name, sizes in LLAMAS.items():
        row(name, *(step_peak(sizes, 32, tokens // 32, way)[0] * 32**2 / 1e9 for way in WAYS))


if __name__ == "__main__":
    main()
