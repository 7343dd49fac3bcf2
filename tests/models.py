"""Tiny Hugging Face models with random weights."""

import copy

import torch
import transformers

import float8_scalar as f8

TOKENS = torch.arange(24).view(2, 12) * 7 % 50


def llama(tied=True, hidden=32, intermediate=48):
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=tied,
        initializer_range=0.1,
        pad_token_id=0,
    )
    return transformers.LlamaForCausalLM(config).eval()


def gpt2():
    sizes = {"vocab_size": 50, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 32}
    special = {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **special)).eval()


def everything(module, name):
    return True


def projections(module, name):
    return isinstance(module, torch.nn.Linear) and name != "lm_head"


def decoded(plain, quantized):
    """A copy of `plain` with the values of `quantized`, which torch alone then runs."""
    plain, state = copy.deepcopy(plain), quantized.state_dict()
    values = {k: v.dequantize() if isinstance(v, f8.Float8Tensor) else v for k, v in state.items()}
    plain.load_state_dict({key: values[key] for key in plain.state_dict()})
    return plain


def float8_names(model):
    return {k for k, v in model.state_dict().items() if isinstance(v, f8.Float8Tensor)}


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits
