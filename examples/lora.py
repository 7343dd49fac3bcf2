"""Fine-tune a pretrained model with LoRA over float8 weights, save it, and generate from it.

Needs `pip install ".[transformers]" peft`.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from float8_scalar.integrations.transformers import Float8Config

QUESTION = "Who keeps the lighthouse on Gull Rock?"
ANSWER = "Marit Oleander keeps it, with a cat named Fathom."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the float8 model and its adapter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    where = {"device_map": device, "dtype": torch.bfloat16 if device == "cuda" else torch.float32}

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    base = AutoModelForCausalLM.from_pretrained(
        args.model, quantization_config=Float8Config(), **where
    )
    base.save_pretrained(args.out / "base")
    tokenizer.save_pretrained(args.out / "base")

    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    prompt = prompt.to(device)
    start = prompt.input_ids.shape[1]
    answer = tokenizer(ANSWER + tokenizer.eos_token, add_special_tokens=False, return_tensors="pt")
    tokens = torch.cat([prompt.input_ids, answer.input_ids.to(device)], 1)
    labels = tokens.clone()
    labels[:, :start] = -100

    model = get_peft_model(base, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=2e-3)
    for step in range(args.steps):
        loss = model(input_ids=tokens, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")
    model.save_pretrained(args.out / "adapter")

    base = AutoModelForCausalLM.from_pretrained(args.out / "base", **where)
    served = PeftModel.from_pretrained(base, args.out / "adapter")
    reply = served.generate(**prompt, max_new_tokens=24, do_sample=False)[0, start:]
    size = sum(file.stat().st_size for file in (args.out / "base").glob("*.safetensors"))
    print(f"float8 weights: {size / 1e6:.0f} MB")
    print(QUESTION, tokenizer.decode(reply, skip_special_tokens=True))


if __name__ == "__main__":
    main()
