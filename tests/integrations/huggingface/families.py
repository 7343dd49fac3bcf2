"""Tiny random models of many families, each with inputs for it."""

import torch
import transformers

import float8_scalar as f8

IDS = torch.arange(3, 19)[None]
ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = ENCODER | {"vocab_size": 64, "num_key_value_heads": 2, "pad_token_id": 0}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}
# With 24 experts and 16 tokens, some experts get none.
MIXTURE = {"num_local_experts": 24, "num_experts_per_tok": 2, "head_dim": 16}
VISION = ENCODER | {"image_size": 4, "patch_size": 2}


def text(kind, head="ForCausalLM", config="Config", sizes=TEXT, **more):
    torch.manual_seed(0)
    made = getattr(transformers, kind + config)(**sizes | more)
    model = getattr(transformers, kind + head)(made).eval()
    for name, p in model.named_parameters():
        if name.endswith(("_bias", "_projection_weight")):  # these start as zeros
            torch.nn.init.normal_(p, std=0.02)
    return model


def llama(head="ForCausalLM", **more):
    return text("Llama", head, **more)


def qwen3_moe(**more):
    sizes = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return text("Qwen3Moe", **sizes | {"head_dim": 16} | more)


def _deepseek():
    ranks = {"kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 16}
    heads = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    groups = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
    return text("DeepseekV3", **ranks | heads | experts | groups)


def _dbrx():
    sizes = {"d_model": 32, "n_heads": 2, "n_layers": 1, "vocab_size": 64}
    attention = {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}
    ffn = {"hidden_size": 32, "ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2}
    return text("Dbrx", sizes=sizes, attn_config=attention, ffn_config=ffn)


def _seeing(kind, vision, **more):
    parts = {"text_config": TEXT | {"head_dim": 16}, "vision_config": VISION | vision}
    return text(kind, "ForConditionalGeneration", sizes=parts, image_token_index=63, **more)


def flux():
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    layers = {"in_channels": 8, "num_layers": 1, "num_single_layers": 1}
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8)}
    widths = {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    return FluxTransformer2DModel(**layers | heads | widths).eval()


_GPT2 = {"vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 16}
_T5 = {"vocab_size": 64, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
FAMILIES = {
    "llama": llama,
    "gpt2": lambda: text("GPT2", "LMHeadModel", sizes=_GPT2, bos_token_id=1, eos_token_id=1),
    "phi3": lambda: text("Phi3"),
    "gpt_neox": lambda: text("GPTNeoX"),
    "qwen3_moe": qwen3_moe,
    "mixtral": lambda: text("Mixtral", **MIXTURE),
    "deepseek_v3": _deepseek,
    "gpt_oss": lambda: text("GptOss", **MIXTURE),
    "llama4": lambda: text("Llama4", config="TextConfig", intermediate_size_mlp=64, **MIXTURE),
    "granite_moe": lambda: text("GraniteMoe", **MIXTURE),
    "jetmoe": lambda: text("JetMoe", num_attention_heads=4, kv_channels=16, num_local_experts=4),
    "dbrx": _dbrx,
    "gemma3": lambda: _seeing("Gemma3", {"vision_use_head": False}, mm_tokens_per_image=4),
    "llava": lambda: _seeing("Llava", {}, vision_feature_layer=-1),
    "bert": lambda: text("Bert", "ForMaskedLM", max_position_embeddings=16),
    "vit": lambda: text("ViT", "ForImageClassification", sizes=VISION),
    "t5": lambda: text("T5", "ForConditionalGeneration", sizes=_T5),
    "flux": flux,
}


def inputs(model):
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(model.dtype)

    kind = type(model).__name__
    if "Flux" in kind:
        states = {"hidden_states": normal(1, 4, 8), "encoder_hidden_states": normal(1, 3, 32)}
        places = {"img_ids": torch.zeros(4, 3), "txt_ids": torch.zeros(3, 3)}
        return states | places | {"timestep": torch.ones(1), "pooled_projections": normal(1, 32)}
    if "ViT" in kind:
        return {"pixel_values": normal(2, 3, 4, 4)}
    if hasattr(model.config, "vision_config"):
        ids = torch.cat([torch.full((1, 4), 63), IDS], 1)
        return {"input_ids": ids, "pixel_values": normal(1, 3, 4, 4)}
    return {"input_ids": IDS} | ({"decoder_input_ids": IDS} if "T5" in kind else {})


@torch.no_grad()
def output(model):
    return model(**inputs(model))[0]


def typical_error(actual, expected):
    """The median over tokens, since a rounding may send a few of them to other experts."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


def float8_share(model):
    matrices = [p for n, p in model.named_parameters() if p.ndim > 1 and not n.endswith("bias")]
    reached = [p for p in matrices if isinstance(p, f8.Float8Tensor)]
    return sum(p.numel() for p in reached) / sum(p.numel() for p in matrices)


def from_pretrained(like, folder, **options):
    """Fails if a tensor is missing or left over."""
    model, found = type(like).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(found.values()), found
    return model
