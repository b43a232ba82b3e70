"""Works out what each layer keeps between steps, for each kind of architecture.

The leader sizes pools and plans hand-offs from this, and cannot ask transformers, which imports
torch. At start-up each rank compares it with what transformers' layers really keep.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import msgspec

from pdcore.errors import FatalError
from workers.config.shape import Count, Fixed, LayerCount, LayerState, Paged

T = TypeVar("T")
_ATTENTION = ("attention", "full_attention", "sliding_attention")


@dataclass(frozen=True)
class Fields:
    """A config's fields, each checked as it is read. A null counts as a missing field."""

    raw: dict[str, Any]

    def get(self, name: str, kind: Any, default: T | None = None) -> T:
        value = default if self.raw.get(name) is None else self.raw[name]
        if value is None:
            raise FatalError(f"malformed config.json: it lacks {name}")
        try:
            checked: T = msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise FatalError(f"malformed config.json: {name}: {error}") from None
        return checked

    def count(self, name: str, default: int | None = None) -> int:
        return self.get(name, Count, default)

    @property
    def layers(self) -> int:
        return self.get("num_hidden_layers", LayerCount)

    @property
    def heads(self) -> int:
        return self.count("num_attention_heads")

    @property
    def kv_heads(self) -> int:
        return self.count("num_key_value_heads", self.heads)

    @property
    def head_dim(self) -> int:
        return self.count("head_dim", self.count("hidden_size") // self.heads)

    def layer_types(self, default: list[str] | None = None) -> list[str]:
        kinds = self.get("layer_types", list[str], default)
        if len(kinds) != self.layers:
            raise FatalError("malformed config.json: layer_types must name every layer")
        return kinds


class States(NamedTuple):
    """Each layer's state, and the number of KV heads that every paged layer has."""

    kv_heads: int
    layers: list[LayerState]


def attention(fields: Fields) -> States:
    return States(fields.kv_heads, [Paged(2, fields.head_dim)] * fields.layers)


def latent(fields: Fields) -> States:
    """DeepSeek's attention keeps one vector for all heads: the latent and the rotated key."""
    width = fields.count("kv_lora_rank") + fields.count("qk_rope_head_dim")
    return States(1, [Paged(1, width)] * fields.layers)


def gemma4(fields: Fields) -> States:
    """Gemma 4's layers differ in their KV heads, so each layer's heads count as one wide head."""
    wide = {"head_dim": fields.count("global_head_dim", 512)}
    if fields.raw.get("attention_k_eq_v"):
        wide["num_key_value_heads"] = fields.count("num_global_key_value_heads", fields.kv_heads)
    published = {i: wide for i, kind in enumerate(fields.layer_types()) if kind == "full_attention"}
    # transformers saves the same facts in another form, with the layers' numbers padded by zeros.
    saved = fields.get("per_layer_config", dict[str, dict[str, Any]], dict[str, Any]())
    changes = {int(i): own for i, own in saved.items() if i.isdecimal()} or published
    layers = [Fields(fields.raw | changes.get(i, {})) for i in range(fields.layers)]
    return States(1, [Paged(2, layer.kv_heads * layer.head_dim) for layer in layers])


def delta_net(fields: Fields) -> States:
    """Qwen's gated delta rule keeps a matrix for each head, and its convolution's last inputs."""
    key_dim = fields.count("linear_key_head_dim")
    keys = fields.count("linear_num_key_heads") * key_dim
    values = fields.count("linear_num_value_heads") * fields.count("linear_value_head_dim")
    size = (2 * keys + values) * fields.count("linear_conv_kernel_dim") + key_dim * values
    every = fields.count("full_attention_interval", 4)
    default = ["linear_attention" if (i + 1) % every else "attention" for i in range(fields.layers)]
    return _hybrid(fields, fields.layer_types(default), Fixed(size))


def granite_mamba(fields: Fields) -> States:
    inner = fields.count("mamba_expand", 2) * fields.count("hidden_size")
    sizes = (fields.count(name) for name in ("mamba_n_groups", "mamba_d_state", "mamba_d_conv"))
    return _hybrid(fields, fields.layer_types(["mamba"] * fields.layers), _mamba2(inner, *sizes))


def nemotron_mamba(fields: Fields) -> States:
    """Each layer is only one of Mamba, attention, an MLP or experts."""
    inner = fields.count("mamba_num_heads") * fields.count("mamba_head_dim")
    sizes = (fields.count(name) for name in ("n_groups", "ssm_state_size", "conv_kernel"))
    letters = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
    pattern = [letters.get(x, x) for x in fields.get("hybrid_override_pattern", str, "")]
    kinds = fields.get("layers_block_type", list[str], pattern or None)
    return _hybrid(fields, kinds, _mamba2(inner, *sizes))


def short_convolution(fields: Fields) -> States:
    """LFM2's layers without attention keep only their last few inputs."""
    full = fields.get("full_attn_idxs", list[int], list(range(fields.layers)))
    default = ["attention" if i in full else "conv" for i in range(fields.layers)]
    size = fields.count("hidden_size") * fields.count("conv_L_cache", 3)
    return _hybrid(fields, fields.layer_types(default), Fixed(size))


def _mamba2(inner: int, groups: int, state: int, kernel: int) -> Fixed:
    return Fixed((inner + 2 * groups * state) * kernel + inner * state)


def _hybrid(fields: Fields, kinds: list[str], recurrent: Fixed) -> States:
    states: dict[str, LayerState] = {"mlp": None, "moe": None}
    states |= dict.fromkeys(_ATTENTION, Paged(2, fields.head_dim))
    states |= dict.fromkeys(("linear_attention", "mamba", "conv"), recurrent)
    if unknown := [kind for kind in kinds if kind not in states]:
        raise FatalError(f"unsupported layer type {unknown[0]!r}")
    if not any(kind in _ATTENTION for kind in kinds):
        raise FatalError("models with no attention layer are not supported")
    return States(fields.kv_heads, [states[kind] for kind in kinds])
