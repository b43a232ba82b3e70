"""The families that transformers' own classes run.

Some of its classes give wrong logits on packed batches and raise no error. A family therefore
belongs here only if it passes the tests, which compare every line below with transformers.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from workers.config import states
from workers.config.states import Fields, States


@dataclass(frozen=True)
class Family:
    """How a family differs from one with ordinary attention in every layer."""

    states: Callable[[Fields], States] = states.attention
    splits: bool = True
    """False if its attention cannot be split by heads, such as when one norm spans all heads."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """transformers' defaults for the fields that we read and that published configs leave out."""
    refused: tuple[str, ...] = ()
    """Fields that turn on something that workers lack."""


_GEMMA_3 = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
}

LIBRARY_FAMILIES = {
    "afmoe": Family(splits=False),
    "apertus": Family(),
    "arcee": Family(),
    "cohere": Family(splits=False),
    "cohere2": Family(),
    "deepseek_v2": Family(states.latent),
    "deepseek_v3": Family(states.latent),
    "dots1": Family(),
    "ernie4_5": Family(),
    "ernie4_5_moe": Family(),
    "exaone4": Family(),
    "gemma": Family(),
    "gemma2": Family(),
    "gemma3_text": Family(defaults=_GEMMA_3),
    "gemma4_text": Family(
        states.gemma4,
        splits=False,
        defaults={"hidden_size_per_layer_input": 256},
        refused=("hidden_size_per_layer_input", "num_kv_shared_layers"),
    ),
    "glm": Family(),
    "glm4": Family(),
    "glm4_moe": Family(),
    "glm4_moe_lite": Family(states.latent),
    "gpt_neox": Family(splits=False),
    "gpt_oss": Family(),
    "granitemoe": Family(),
    "granitemoehybrid": Family(states.granite_mamba),
    "granitemoeshared": Family(),
    "hunyuan_v1_dense": Family(),
    "hunyuan_v1_moe": Family(),
    "lfm2": Family(states.short_convolution, splits=False),
    "lfm2_moe": Family(states.short_convolution, splits=False),
    "minicpm3": Family(states.latent),
    "minimax_m2": Family(splits=False),
    "ministral": Family(),
    "ministral3": Family(),
    "mixtral": Family(),
    "nemotron": Family(),
    "nemotron_h": Family(states.nemotron_mamba),
    "olmo": Family(),
    "olmo2": Family(splits=False),
    "olmo3": Family(splits=False),
    "olmoe": Family(splits=False),
    "phi": Family(splits=False),
    "phi3": Family(splits=False),
    "phimoe": Family(),
    "qwen2_moe": Family(),
    "qwen3_5_moe_text": Family(states.delta_net),
    "qwen3_5_text": Family(states.delta_net),
    "qwen3_moe": Family(),
    "qwen3_next": Family(states.delta_net),
    "seed_oss": Family(),
    "smollm3": Family(),
    "stablelm": Family(splits=False),
    "starcoder2": Family(),
}

WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
"""Multimodal families, each with the text model that it has unless its config names another."""

ALIASES = {"kimi_k2": "deepseek_v3", "qwen3_vl_text": "qwen3", "qwen3_vl_moe_text": "qwen3_moe"}
"""Families that treat text exactly as another one does."""
