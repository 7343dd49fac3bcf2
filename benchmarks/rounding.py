"""What rounding costs public models, beside torchao and llm-compressor, and what a merge keeps.

    python -m benchmarks.rounding TEXT_FILE [--parts divergence merge]

The text calibrates, and Python's help topics are predicted. All models are in float32. The peer
llm-compressor needs an environment with its own versions; without it, its rows are left out.
"""

import argparse
import copy
import importlib.util
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torchao.quantization import Float8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer

import float8_scalar as f8
from benchmarks.timing import row, table

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m", "openai-community/gpt2"]
HAS_PEER = importlib.util.find_spec("llmcompressor") is not None


def loaded(name, text):
    """The model, then 8,000 tokens of the text and 2,000 of the help topics."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = {text[:100_000]: 16, "\n".join(topics[key] for key in sorted(topics))[:50_000]: 4}
    ids = (tokenizer(each, verbose=False).input_ids[: 500 * count] for each, count in texts.items())
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, *(torch.tensor(each).view(-1, 500) for each in ids)


def on(windows):
    return lambda model: [model(x, use_cache=False, logits_to_keep=1) for x in windows.split(1)]


def by_the_peer(model, windows, gptq):
    """Its FP8 scheme for Linear layers, or with `gptq` the weights alone."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    head = next(name for name, m in model.named_modules() if m is model.get_output_embeddings())
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    if gptq:
        recipe = GPTQModifier(
            config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=[head]
        )
    else:
        recipe = QuantizationModifier(targets="Linear", scheme="FP8_DYNAMIC", ignore=[head])
    data = Dataset.from_dict({"input_ids": windows, "attention_mask": torch.ones_like(windows)})
    oneshot(
        model, recipe=recipe, dataset=data if gptq else None, num_calibration_samples=len(windows)
    )


def divergence(arguments, text):
    ways = {
        "nearest": lambda m, _: f8.quantize_(m),
        "GPTQ": lambda m, x: f8.quantize_(m, rounding="gptq", calibrate=on(x)),
        "GPTQ on its own text": lambda m, _: f8.quantize_(m, rounding="gptq"),
        "nearest, with activations": lambda m, _: f8.quantize_(m, activations=True),
        "torchao's default": lambda m, _: quantize_(m, Float8WeightOnlyConfig()),
    }
    if HAS_PEER:
        ways["llm-compressor's FP8_DYNAMIC"] = lambda m, x: by_the_peer(m, x, False)
        ways["llm-compressor's GPTQ"] = lambda m, x: by_the_peer(m, x, True)
    for name in arguments.models:
        reference, windows, held_out = loaded(name, text)
        rows = []
        for way, quantize in ways.items():
            if "gpt2" in name and "compressor" in way:
                continue  # it takes no Conv1D
            model, start = copy.deepcopy(reference), time.process_time()
            quantize(model, windows)
            took = time.process_time() - start
            report = f8.compare(
                reference, model, lambda m, x=held_out: map(m, x.split(1)), layers=False
            )
            rows.append((way, f"{report.kl:.4f}", f"{report.top1:.1%}", took))
        table(name, "Way", "KL", "Same top token", "CPU seconds")
        for each in rows:
            row(*each)


def merge(arguments, text):
    """A rank-8 LoRA on q and v learns the text, of which the last 2,000 tokens are held out."""
    import peft

    from float8_scalar.integrations.peft import merge

    model, windows, _ = loaded(arguments.models[0], text)
    base, batches = f8.quantize_(model), windows[:-4].view(-1, 1, 250)

    @torch.no_grad()
    def loss(model):
        return sum(model(x, labels=x).loss.item() for x in windows[-4:].split(1)) / 4

    torch.manual_seed(0)
    before, model = loss(base), peft.get_peft_model(base, peft.LoraConfig(r=8))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-4)
    for batch in batches:
        model(batch, labels=batch).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    nearest = f8.quantize_(f8.revert(copy.deepcopy(model)).merge_and_unload())
    losses = {"with the adapter": loss(model), "rounded to nearest": loss(nearest)}
    losses |= {f"merge, seed {seed}": loss(merge(copy.deepcopy(model), seed)) for seed in range(3)}
    table(f"Held-out loss, from {before:.4f}", "Model", "Loss", "Share of the gain")
    for name, each in losses.items():
        row(name, f"{each:.4f}", f"{(before - each) / (before - losses['with the adapter']):.0%}")


def main():
    parts = {part.__name__: part for part in (divergence, merge)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", default=MODELS)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments, arguments.text.read_text("utf-8-sig"))


if __name__ == "__main__":
    main()
