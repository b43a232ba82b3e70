"""The shape of a Llama-family model, read from its `config.json`."""

from typing import Annotated, Any

import msgspec

from pdcore.errors import FatalError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "granite", "granitemoehybrid")
_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}

Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


class Multipliers(msgspec.Struct, frozen=True):
    """The constants by which Granite differs from Llama. The defaults are Llama's."""

    embedding: float = 1.0
    attention: float | None = None
    """Scales attention scores in place of `1 / sqrt(head_dim)`."""
    residual: float = 1.0
    """Scales the output of attention and of the MLP before it is added to the hidden state."""
    logits: float = 1.0


class Paged(msgspec.Struct, frozen=True, tag=True):
    """A layer that keeps `parts` vectors of `width` values for each token and KV head.

    They are in the model's type. Ordinary attention has two parts, a key and a value. Latent
    attention has one part and one KV head, which every rank of a stage therefore holds.
    """

    parts: int
    width: int


class Fixed(msgspec.Struct, frozen=True, tag=True):
    """A recurrent layer, which keeps `size` float32 values for a sequence of any length.

    Every rank of a stage holds the whole of it.
    """

    size: int


LayerState = Paged | Fixed | None
"""What one layer keeps between steps. A layer that is only an MLP keeps nothing."""


class ModelConfig(msgspec.Struct, frozen=True):
    """What a rank needs to know of a model, checked and in one form for all families."""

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
    biased: tuple[str, ...] = ()
    """The projections that have a bias, such as `self_attn.q_proj`."""
    multipliers: Multipliers = Multipliers()
    layer_states: tuple[LayerState, ...] = ()
    """Read this through `states`. It is empty if every layer keeps plain keys and values."""

    @property
    def states(self) -> tuple[LayerState, ...]:
        """What each layer keeps between steps."""
        return self.layer_states or (Paged(2, self.head_dim),) * self.layers

    @property
    def attention_scale(self) -> float:
        return self.multipliers.attention or float(self.head_dim**-0.5)

    @property
    def fused_mlp(self) -> bool:
        """Whether the checkpoint stores the gate and up projections as one tensor."""
        return self.family == "granitemoehybrid"

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the checkpoint must hold."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        parts: dict[str, tuple[int, ...]] = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "post_attention_layernorm": (hidden,),
        }
        if self.fused_mlp:
            parts["shared_mlp.input_linear"] = (2 * inner, hidden)
            parts["shared_mlp.output_linear"] = (hidden, inner)
        else:
            parts["mlp.gate_proj"] = parts["mlp.up_proj"] = (inner, hidden)
            parts["mlp.down_proj"] = (hidden, inner)
        if self.family == "qwen3":
            parts["self_attn.q_norm"] = parts["self_attn.k_norm"] = (self.head_dim,)
        shapes: dict[str, tuple[int, ...]] = {"model.norm.weight": (hidden,)}
        shapes["model.embed_tokens.weight"] = (self.vocab_size, hidden)
        if not self.tied_embeddings:
            shapes["lm_head.weight"] = (self.vocab_size, hidden)
        for layer in range(self.layers):
            for part, shape in parts.items():
                shapes[f"model.layers.{layer}.{part}.weight"] = shape
                if part in self.biased:
                    shapes[f"model.layers.{layer}.{part}.bias"] = shape[:1]
        return shapes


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
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=10_000)]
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
    num_local_experts: int | None = 8


def parse_config(raw: Any) -> ModelConfig:
    """Raises FatalError, naming what is malformed or not supported."""
    _check_architecture(raw)
    try:
        file = msgspec.convert(raw, _File)
        rope = _rope(file)
    except msgspec.ValidationError as error:
        raise FatalError(f"malformed config.json: {error}") from None
    if file.hidden_act not in ("silu", "swish"):
        raise FatalError(f"unsupported hidden_act {file.hidden_act!r}: only silu is supported")
    if file.model_type == "granitemoehybrid":
        _check_dense(file)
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


def _check_architecture(raw: Any) -> None:
    if not isinstance(raw, dict):
        raise FatalError("malformed config.json: not a JSON object")
    if (family := raw.get("model_type")) not in FAMILIES:
        raise FatalError(f"unsupported architecture {family!r}: use one of {', '.join(FAMILIES)}")
    names = raw.get("architectures")
    if isinstance(names, list) and names and "ForCausalLM" not in str(names):
        raise FatalError(f"unsupported architecture {names[0]!r}: it does not generate text")
    if quantization := raw.get("quantization_config") or raw.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise FatalError(f"quantized models ({method or 'this one'!r}) are not supported")


def _check_dense(file: _File) -> None:
    """Granite 4 has one model type for its dense models and for those with experts or Mamba."""
    if file.num_local_experts:
        raise FatalError(
            f"mixtures of experts are not supported (num_local_experts is {file.num_local_experts})"
        )
    kinds = set(file.layer_types or ["mamba"])  # Every layer is Mamba by default.
    if others := sorted(kinds - {"attention", "full_attention"}):
        raise FatalError(
            f"Mamba layers are not supported (layer_types has {others[0]!r}): "
            "every layer must be 'attention'"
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
