"""Tiny configs for the families that transformers' classes run, and their random weights.

Each config turns on what is special about its family, with windows of 8 tokens. transformers saves
the weights, under the names that the family's published checkpoints have.
"""

import json

_WINDOW = {"sliding_window": 8}
_ALTERNATING = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_SHARED_EXPERT = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 32}
_GROUPED_EXPERTS = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
_LATENT = {
    "num_key_value_heads": 4,
    "head_dim": None,
    "q_lora_rank": 32,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
_DEEPSEEK = (
    _LATENT | _GROUPED_EXPERTS | {"rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
)
_DELTA_NET = {
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_MROPE = {"rope_type": "default", "mrope_interleaved": True}
_QWEN3_5 = _DELTA_NET | {
    "rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
}
_QWEN3_VL = {"rope_scaling": _MROPE | {"mrope_section": [4, 2, 2]}}
_GEMMA = {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 24}
_LFM2 = {"layer_types": ["conv", "full_attention"] * 2, "conv_L_cache": 3}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GRANITE_HYBRID = _EXPERTS | {
    "layer_types": ["mamba", "attention"] * 2,
    "position_embedding_type": "nope",
    "mamba_n_heads": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 8,
    "mamba_d_conv": 4,
    "mamba_chunk_size": 16,
}
"""With these changes, `granitemoehybrid` has Mamba layers and experts."""

TEXT_CONFIGS = {
    "afmoe": _QWEN_EXPERTS | _ALTERNATING,
    "cohere": {"use_qk_norm": True, "logit_scale": 0.5},
    "cohere2": _ALTERNATING | {"logit_scale": 0.5},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK,
    "dots1": _GROUPED_EXPERTS | _ALTERNATING,
    "ernie4_5_moe": {"moe_num_experts": 5, "moe_k": 2, "moe_intermediate_size": 32},
    "exaone4": _ALTERNATING,
    "gemma2": _GEMMA | _WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0},
    "gemma3_text": _GEMMA
    | _WINDOW
    | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text": _ALTERNATING
    | {
        "attention_k_eq_v": True,
        "global_head_dim": 24,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "final_logit_softcapping": 9.0,
    },
    "glm4_moe": _GROUPED_EXPERTS | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": _LATENT | _GROUPED_EXPERTS,
    "gpt_neox": {"num_key_value_heads": None, "head_dim": None},
    "gpt_oss": _EXPERTS | _ALTERNATING | {"rope_scaling": _YARN | {"truncate": False}},
    "granitemoe": GRANITE | _EXPERTS,
    "granitemoeshared": GRANITE | _EXPERTS | {"shared_intermediate_size": 32},
    "hunyuan_v1_moe": {"num_experts": 5, "moe_topk": 2},
    "kimi_k2": _DEEPSEEK,
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2 | _QWEN_EXPERTS,
    "minicpm3": _LATENT,
    "minimax_m2": _EXPERTS | {"rotary_dim": 8},
    "ministral": _ALTERNATING,
    "ministral3": {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5, "rope_theta": 1e4}},
    "mixtral": _EXPERTS | _WINDOW,
    "nemotron_h": _GROUPED_EXPERTS
    | {
        "hybrid_override_pattern": "M*E-",
        "mamba_num_heads": 8,
        "mamba_head_dim": 12,
        "n_groups": 2,
        "ssm_state_size": 8,
        "conv_kernel": 4,
        "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 32,
    },
    "olmo": {"clip_qkv": 2.0},
    "olmo3": _ALTERNATING,
    "olmoe": _QWEN_EXPERTS,
    "phi3": _WINDOW,
    "phimoe": _EXPERTS | _WINDOW | {"attention_bias": True, "lm_head_bias": True},
    "qwen2_moe": _SHARED_EXPERT | _ALTERNATING | {"use_sliding_window": True},
    "qwen3_5_moe_text": _QWEN3_5 | _SHARED_EXPERT,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": _QWEN_EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]},
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT,
    "qwen3_vl_moe_text": _QWEN3_VL | _QWEN_EXPERTS | {"norm_topk_prob": True},
    "qwen3_vl_text": _QWEN3_VL,
    "seed_oss": {"attention_out_bias": True},
    "smollm3": {"no_rope_layer_interval": 2},
    "starcoder2": _WINDOW,
}
"""What each family changes in the tiny Llama's config. None removes one of its fields."""

_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "image_size": 32,
    "patch_size": 2,
    "position_embedding_size": 16,
    # Qwen has its own names for these.
    "depth": 1,
    "num_heads": 1,
    "num_position_embeddings": 16,
    "out_hidden_size": 64,
    "deepstack_visual_indexes": [],
}


def wrap(family, text):
    """The config of a multimodal model around this text model."""
    tied = {"tie_word_embeddings": text["tie_word_embeddings"]}
    return {"model_type": family, "text_config": text, "vision_config": _VISION} | tied


def transformers_config(config):
    import transformers

    # Kimi-K2's own code is a copy of DeepSeek-V3's, and transformers has no other class for it.
    family = "deepseek_v3" if config["model_type"] == "kimi_k2" else config["model_type"]
    copy = json.loads(json.dumps(config | {"model_type": family}))
    return transformers.CONFIG_MAPPING[family].from_dict(copy)


def auto_class(config):
    import transformers

    wrapped = "text_config" in config
    return (
        transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    )


def save_random_weights(folder, config, seed):
    """Also writes a config.json and a generation_config.json, which the caller replaces."""
    import torch

    model = auto_class(config).from_config(transformers_config(config))
    generator = torch.Generator().manual_seed(seed)
    spread = config.get("text_config", config)["initializer_range"]
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            noise = torch.randn(tensor.shape, generator=generator) * spread
            if name.endswith(("A_log", "dt_bias")):
                noise -= 1.5  # A recurrent state then fades slowly enough to matter.
            elif "conv" in name.rpartition(".")[0].rpartition(".")[2]:
                noise *= 3
            elif tensor.dim() < 2 or "norm" in name:
                noise += tensor  # A norm's weight starts at 0 in some families, and at 1 in others.
            tensor.copy_(noise)
    model.save_pretrained(folder)
