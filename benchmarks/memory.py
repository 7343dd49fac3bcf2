"""Bytes kept for backward by a Llama block, of optimizer state, and of a LoRA step.

    python -m benchmarks.memory

The block has the proportions of Llama 3 8B's at an eighth of its width. Parameters are not counted.
"""

import torch
from torchao.optim import AdamWFp8
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaModel

import float8_scalar as f8
from benchmarks import llama
from benchmarks.timing import row, table
from examples.float8_weights import peak_bytes
from examples.train_lm import LanguageModel

VARIANTS = ["torchao tensorwise", "tensorwise", "speculative fused", "speculative compact"]
VARIANTS += [f"{recipe} compact" for recipe in ("rowwise", "blockwise", "mxfp8")]


def held(tensors):
    """The bytes of the distinct storages behind `tensors`, by address."""
    found = {}
    for t in tensors:
        if hasattr(t, "__tensor_flatten__"):
            found |= held(getattr(t, name) for name in t.__tensor_flatten__()[0])
        else:
            found[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes()
    return found


def kept_for_backward(module, forward):
    """The bytes that `forward()` saves, other than the parameters of `module`."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        forward()
    parameters = held(module.parameters())
    return sum(size for address, size in held(saved).items() if address not in parameters)


def block_keeps(name, backend):
    sizes = {"hidden_size": 512, "intermediate_size": 1792, "head_dim": 128, "vocab_size": 8}
    config = LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=1)
    model = LlamaModel(config).bfloat16()
    block = llama.variant(model.layers[0], name, emulate=True)
    x = torch.randn(16, 256, 512, dtype=torch.bfloat16, requires_grad=True)
    angles = model.rotary_emb(x, torch.arange(256)[None])
    torch.compiler.reset()
    call = block if backend is None else torch.compile(block, backend=backend, fullgraph=True)
    return kept_for_backward(block, lambda: call(x, position_embeddings=angles))


def optimizer_state(kind):
    params = list(LanguageModel(width=256, layers=2, context=64).parameters())
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = kind(params)
    with torch.compiler.set_stance("force_eager"):
        optimizer.step()
    return sum(held(x for state in optimizer.state.values() for x in state.values()).values())


def lora_peak(model, loss):
    """The most bytes held during a step, with the parameters, by the allocator's records."""
    return sum(held(model.parameters()).values()) + peak_bytes(lambda: loss().backward())


def lora_step_peak(activations):
    """Llama 3 8B's proportions at a quarter of its width, with 8 layers, on 64 tokens."""
    from peft import LoraConfig, get_peft_model

    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "vocab_size": 32064}
    config = LlamaConfig(**sizes, num_hidden_layers=8, num_attention_heads=8, num_key_value_heads=2)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if activations is not None:
        f8.quantize_(model, activations=activations)
    model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    tokens = torch.arange(64)[None]
    return lora_peak(model, lambda: model(tokens, labels=tokens, use_cache=False).loss)


def main():
    backends = None, "aot_eager_decomp_partition"  # Inductor's partitioner, with no code built
    table("Kept for backward, over bfloat16's", "Variant", "Eager", "Compiled")
    full = {backend: block_keeps("bfloat16", backend) for backend in backends}
    for name in VARIANTS:
        row(name, *(block_keeps(name, backend) / full[backend] for backend in backends))
    table("Optimizer state, over that of torch.optim.AdamW", "f8.optim.AdamW", "torchao AdamWFp8")
    full = optimizer_state(torch.optim.AdamW)
    row(optimizer_state(f8.optim.AdamW) / full, optimizer_state(AdamWFp8) / full)
    table("Peak of a LoRA step, over that with bfloat16 weights", "Weight-only", "With activations")
    full = lora_step_peak(None)
    row(lora_step_peak(False) / full, lora_step_peak(True) / full)


if __name__ == "__main__":
    main()
