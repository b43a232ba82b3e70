"""Reads the config of a Llama-family model, which our own layers run."""

from typing import Any

import msgspec

from pdcore.errors import FatalError
from workers.config.shape import Count, LayerCount, ModelConfig, Multipliers, Positive

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "granite", "granitemoehybrid")
_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}


class _Rope(msgspec.Struct, omit_defaults=True):
    rope_type: str
    rope_theta: Positive
    original_max_position_embeddings: Count
    partial_rotary_factor: float | None = None
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True


class _File(msgspec.Struct):
    """What we read of `config.json`, in its old form and its new, with transformers' defaults."""

    model_type: str
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: LayerCount
    num_attention_heads: Count
    max_position_embeddings: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"
    rope_theta: Positive = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    sliding_window: Count | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    dtype: str | None = None
    torch_dtype: str | None = None
    # Only Granite has the rest.
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0
    shared_intermediate_size: Count = 1024
    position_embedding_type: str | None = None


def is_llama_like(raw: dict[str, Any]) -> bool:
    if raw["model_type"] != "granitemoehybrid":
        return raw["model_type"] in FAMILIES
    # Granite 4 has one model type for its dense models and for those with experts or Mamba.
    kinds = raw.get("layer_types")
    if raw.get("num_local_experts", 8) or not kinds or not isinstance(kinds, list):
        return False
    return all(kind in ("attention", "full_attention") for kind in kinds)


def read_llama(raw: dict[str, Any]) -> ModelConfig:
    try:
        file = msgspec.convert(raw, _File)
        rope = _rope(file)
    except msgspec.ValidationError as error:
        raise FatalError(f"malformed config.json: {error}") from None
    if file.hidden_act not in ("silu", "swish"):
        raise FatalError(f"unsupported hidden_act {file.hidden_act!r}: only silu is supported")
    if file.model_type == "granitemoehybrid":
        file.intermediate_size = file.shared_intermediate_size  # The other one is the experts'.
    heads = file.num_attention_heads
    kv_heads = file.num_key_value_heads or heads
    head_dim = file.head_dim or (128 if file.model_type == "qwen3" else file.hidden_size // heads)
    if heads % kv_heads:
        raise FatalError(f"malformed config.json: num_key_value_heads must divide {heads} heads")
    if head_dim % 2 or not head_dim:
        raise FatalError(f"malformed config.json: head_dim {head_dim} must be even and positive")
    return ModelConfig(
        family=file.model_type,
        vocab_size=file.vocab_size,
        hidden_size=file.hidden_size,
        intermediate_size=file.intermediate_size,
        layers=file.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=_max_positions(file, rope),
        norm_eps=file.rms_norm_eps,
        rope=msgspec.to_builtins(rope),
        windows=_windows(file),
        tied_embeddings=file.tie_word_embeddings,
        dtype=file.dtype or file.torch_dtype or "float32",
        biased=_biased(file),
        multipliers=_multipliers(file),
    )


def _multipliers(file: _File) -> Multipliers:
    if file.model_type not in ("granite", "granitemoehybrid"):
        return Multipliers()
    return Multipliers(
        embedding=file.embedding_multiplier,
        attention=file.attention_multiplier,
        residual=file.residual_multiplier,
        logits=1 / file.logits_scaling,
    )


def _rope(file: _File) -> _Rope:
    if file.model_type == "granitemoehybrid" and file.position_embedding_type != "rope":
        return _Rope("none", file.rope_theta, file.max_position_embeddings)
    given = file.rope_scaling or file.rope_parameters or {}
    defaults = {
        "rope_type": given.get("type", "default"),
        "rope_theta": file.rope_theta,
        "original_max_position_embeddings": file.max_position_embeddings,
        "partial_rotary_factor": file.partial_rotary_factor,
    }
    rope = msgspec.convert(defaults | {k: v for k, v in given.items() if v is not None}, _Rope)
    if rope.rope_type not in _ROPE_NEEDS:
        known = ", ".join(_ROPE_NEEDS)
        raise FatalError(f"unsupported RoPE scaling {rope.rope_type!r}: use one of {known}")
    if rope.partial_rotary_factor not in (None, 1):
        raise FatalError(f"unsupported partial_rotary_factor {rope.partial_rotary_factor}")
    for name in _ROPE_NEEDS[rope.rope_type]:
        if getattr(rope, name) is None:
            raise FatalError(f"malformed config.json: {rope.rope_type} RoPE scaling needs {name}")
    return rope


def _max_positions(file: _File, rope: _Rope) -> int:
    # Past the trained length, dynamic scaling rotates all earlier keys again for every token,
    # which a KV cache cannot do. Up to that length it changes nothing, so the context ends there.
    if rope.factor and rope.rope_type in ("linear", "yarn"):
        scaled = int(rope.original_max_position_embeddings * rope.factor)
        return max(file.max_position_embeddings, scaled)
    return file.max_position_embeddings


def _windows(file: _File) -> tuple[int | None, ...]:
    layers = range(file.num_hidden_layers)
    mistral = file.model_type == "mistral"
    if not (mistral or (file.model_type in ("qwen2", "qwen3") and file.use_sliding_window)):
        sliding = [False for _ in layers]
    elif file.layer_types is None:
        sliding = [mistral or layer >= file.max_window_layers for layer in layers]
    elif len(file.layer_types) == len(layers):
        sliding = [kind == "sliding_attention" for kind in file.layer_types]
    else:
        raise FatalError("malformed config.json: layer_types must name every layer")
    return tuple(file.sliding_window if slides else None for slides in sliding)


def _biased(file: _File) -> tuple[str, ...]:
    attention = ""
    if file.model_type == "qwen2":
        attention = "qkv"
    elif file.attention_bias and file.model_type != "mistral":
        attention = "qkvo"
    mlp_bias = file.mlp_bias and file.model_type in ("llama", "granite")
    mlp = ("gate", "up", "down") if mlp_bias else ()
    return (*(f"self_attn.{x}_proj" for x in attention), *(f"mlp.{x}_proj" for x in mlp))
