"""The families of `tests.integrations.huggingface.families`, wide enough for blocks of 128."""

from functools import partial

from tests.integrations.huggingface.families import TEXT, text

WIDE = {"hidden_size": 256, "intermediate_size": 256}
_MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 128}
_FINE = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_VISION = WIDE | {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 4,
    "patch_size": 2,
}


def wide(kind="Llama", head="ForCausalLM", **more):
    return text(kind, head, **WIDE | more)


def wide_moe(**more):
    return wide("Qwen3Moe", **_FINE | {"num_experts": 4, "head_dim": 128} | more)


def wide_deepseek(**more):
    """As in DeepSeek's own files, `kv_a_proj_with_mqa` ends inside a block."""
    ranks = {"kv_lora_rank": 256, "q_lora_rank": 128, "v_head_dim": 64}
    heads = {"qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "num_hidden_layers": 2}
    routing = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    routing |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # vLLM reads these
    return wide("DeepseekV3", **_FINE | ranks | heads | routing | more)


def _dbrx():
    sizes = {"d_model": 256, "n_heads": 2, "n_layers": 1, "vocab_size": 64}
    attention = {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}
    ffn = {"hidden_size": 256, "ffn_hidden_size": 128, "moe_num_experts": 4, "moe_top_k": 2}
    return text("Dbrx", sizes=sizes, attn_config=attention, ffn_config=ffn)


def _seeing(kind, vision, **more):
    parts = {"text_config": TEXT | WIDE | {"head_dim": 128}, "vision_config": _VISION | vision}
    return text(kind, "ForConditionalGeneration", sizes=parts, image_token_index=63, **more)


_GPT2 = {"vocab_size": 64, "n_embd": 256, "n_layer": 1, "n_head": 2, "n_positions": 16}
_T5 = {"vocab_size": 64, "d_model": 256, "d_kv": 128, "d_ff": 256, "num_layers": 1, "num_heads": 2}
WIDE_FAMILIES = {
    "llama": wide,
    "gpt2": partial(text, "GPT2", "LMHeadModel", sizes=_GPT2, bos_token_id=1, eos_token_id=1),
    "phi3": partial(wide, "Phi3"),
    "gpt_neox": partial(wide, "GPTNeoX"),
    "qwen3_moe": wide_moe,
    "mixtral": partial(wide, "Mixtral", **_MIXTURE),
    "deepseek_v3": wide_deepseek,
    "gpt_oss": partial(wide, "GptOss", **_MIXTURE),
    "llama4": partial(wide, "Llama4", config="TextConfig", intermediate_size_mlp=256, **_MIXTURE),
    "granite_moe": partial(wide, "GraniteMoe", **_MIXTURE),
    "jetmoe": partial(wide, "JetMoe", kv_channels=128, num_local_experts=4, num_experts_per_tok=1),
    "dbrx": _dbrx,
    "gemma3": partial(_seeing, "Gemma3", {"vision_use_head": False}, mm_tokens_per_image=4),
    "llava": partial(_seeing, "Llava", {}, vision_feature_layer=-1),
    "bert": partial(wide, "Bert", "ForMaskedLM", max_position_embeddings=16),
    "vit": partial(text, "ViT", "ForImageClassification", sizes=_VISION),
    "t5": partial(text, "T5", "ForConditionalGeneration", sizes=_T5),
}
