"""Fine-tune float8 weights through Trainer, export them for vLLM, and generate from the export.

python examples/float8_weights.py HuggingFaceTB/SmolLM2-135M TEXT_FILE OUT_FOLDER
"""

import argparse
import gc
import itertools
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import float8_scalar as f8
from float8_scalar.integrations.transformers import from_pretrained


def peak_bytes(work):
    """The most that `work()` holds on its device, by the allocator's records."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before, _ = torch.cuda.memory_allocated(), work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def train(args, windows, steps, in_float8):
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    for param in model.parameters():  # a mapped file is in no allocator's records
        param.data = param.data.clone()
    if in_float8:
        f8.convert(model, "rowwise", weights="float8")
        f8.fuse(model, compact=True, loss=True)
        optimizer = f8.optim.AdamW(model.parameters(), args.lr, in_backward=True)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=True)
    options = {"max_steps": steps, "per_device_train_batch_size": 1, "logging_steps": 1}
    options |= {"save_strategy": "no", "report_to": [], "dataloader_pin_memory": False}
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, max_grad_norm=0, **options)
        data = [{"input_ids": window, "labels": window} for window in windows]
        Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train()
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a Hugging Face model name")
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=512, help="in each step")
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text.read_text("utf-8-sig"), verbose=False).input_ids
    if len(tokens) < args.tokens:
        parser.error(f"{args.text} has {len(tokens)} tokens; a step needs {args.tokens}")
    windows = torch.tensor(tokens).unfold(0, args.tokens, args.tokens)

    # The second step is the first that has the optimizer's state from its start.
    ours, plain = (peak_bytes(lambda x=x: train(args, windows, 2, x)) for x in (True, False))
    f8.save(train(args, windows, args.steps, True), args.out, "compressed-tensors")
    tokenizer.save_pretrained(args.out)
    served = from_pretrained(args.out)
    text = served.generate(windows[:1, :8], max_new_tokens=24, do_sample=False)
    print(f"peak memory: {ours / 1e6:.1f} MB, and {plain / 1e6:.1f} MB in bfloat16")
    print(f"from the export: {tokenizer.decode(text[0])!r}")


if __name__ == "__main__":
    main()
