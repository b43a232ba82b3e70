"""The shape of a Llama-family model, read from its `config.json`."""

from typing import Any

import msgspec

from pdcore.errors import FatalError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


class ModelConfig(msgspec.Struct, frozen=True):
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    """The longest context, with any RoPE scaling counted."""
    norm_eps: float
    rope: dict[str, Any]
    """`rope_type`, `rope_theta` and that type's own parameters."""
    windows: tuple[int | None, ...]
    """Each layer's sliding window."""
    tied_embeddings: bool
    dtype: str
    """What the checkpoint was saved in."""


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    """Raises FatalError, naming what is not supported."""
    family = raw.get("model_type")
    if family not in FAMILIES:
        raise FatalError(f"unsupported architecture {family!r}")
    heads, layers = raw["num_attention_heads"], raw["num_hidden_layers"]
    return ModelConfig(
        family=family,
        vocab_size=raw["vocab_size"],
        hidden_size=raw["hidden_size"],
        intermediate_size=raw["intermediate_size"],
        layers=layers,
        heads=heads,
        kv_heads=raw.get("num_key_value_heads") or heads,
        head_dim=raw.get("head_dim") or raw["hidden_size"] // heads,
        max_positions=raw["max_position_embeddings"],
        norm_eps=raw["rms_norm_eps"],
        rope=raw.get("rope_parameters")
        or {"rope_type": "default", "rope_theta": raw.get("rope_theta", 10000.0)},
        windows=(None,) * layers,
        tied_embeddings=raw.get("tie_word_embeddings", False),
        dtype=raw.get("dtype") or raw.get("torch_dtype") or "float32",
    )
