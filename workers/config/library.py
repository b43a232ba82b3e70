"""Reads what the leader must know of a model that one of transformers' classes runs."""

import json
from typing import Any

from pdcore.errors import FatalError
from workers.config.families import LIBRARY_FAMILIES
from workers.config.shape import ModelConfig, Positive
from workers.config.states import Fields

_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional")
_IGNORED = ("_name_or_path", "architectures", "auto_map", "transformers_version", "use_cache")
"""Fields that do not change the output, and so must not change the fingerprint."""


def read_library(raw: dict[str, Any]) -> ModelConfig:
    name = raw["model_type"]
    family = LIBRARY_FAMILIES[name]
    fields = Fields(family.defaults | raw)
    if refused := [field for field in family.refused if fields.raw.get(field)]:
        raise FatalError(f"{name} models with {refused[0]} are not supported")
    if raw.get("use_bidirectional_attention") in (True, "all") or raw.get("is_causal") is False:
        raise FatalError(f"this {name} model attends both ways, so it does not generate text")
    if fields.heads % fields.kv_heads:
        heads = fields.heads
        raise FatalError(f"malformed config.json: num_key_value_heads must divide {heads} heads")
    kv_heads, states = family.states(fields)
    return ModelConfig(
        family=name,
        vocab_size=fields.count("vocab_size"),
        hidden_size=fields.count("hidden_size"),
        intermediate_size=0,
        layers=len(states),
        heads=fields.heads,
        kv_heads=kv_heads,
        head_dim=fields.head_dim,
        max_positions=_max_positions(fields),
        norm_eps=0.0,
        rope={},
        windows=(None,) * len(states),
        tied_embeddings=False,
        dtype=fields.get("dtype", str, fields.get("torch_dtype", str, "float32")),
        layer_states=tuple(states),
        library=json.dumps({k: v for k, v in raw.items() if _is_passed_on(k)}, sort_keys=True),
        splits=family.splits,
    )


def _is_passed_on(name: str) -> bool:
    """Whether transformers sees a field. It must not download kernels or quantize the model."""
    return name not in _IGNORED and "implementation" not in name and "quantization" not in name


def _max_positions(fields: Fields) -> int:
    given = fields.get("rope_scaling", dict, fields.get("rope_parameters", dict, dict[str, Any]()))
    by_layer_type = [value for value in given.values() if isinstance(value, dict)]
    reaches = [_reach(fields, Fields(rope)) for rope in by_layer_type or [given]]
    # YaRN on one type of layer extends the context, since the other types have sliding windows.
    # A longrope on any type shortens it.
    is_cut = min(reaches) < fields.count("max_position_embeddings")
    return min(reaches) if is_cut else max(reaches)


def _reach(fields: Fields, rope: Fields) -> int:
    """The positions that one kind of RoPE covers."""
    longest = fields.count("max_position_embeddings")
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    if fields.raw["model_type"] == "phi3" and kind in ("su", "yarn"):
        kind = "longrope"  # These are its names in early checkpoints.
    if kind not in _ROPE_TYPES:
        raise FatalError(f"unsupported RoPE scaling {kind!r}: use one of {', '.join(_ROPE_TYPES)}")
    original = "original_max_position_embeddings"
    if kind == "longrope":
        # Past this length it rotates all earlier keys differently, which a KV cache cannot do.
        return fields.count(original, rope.count(original, longest))
    if kind == "yarn" and original in rope.raw:
        return max(longest, int(rope.count(original) * rope.get("factor", Positive, 1.0)))
    return longest
