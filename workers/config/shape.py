"""The shape of a model, in one form for all families."""

from typing import Annotated, Any, Literal

import msgspec

Count = Annotated[int, msgspec.Meta(gt=0)]
LayerCount = Annotated[int, msgspec.Meta(gt=0, le=10_000)]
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


class Quantization(msgspec.Struct, frozen=True):
    """How a checkpoint stores its narrow weights, which ranks widen as they load them."""

    format: Literal["fp8", "mxfp4"]
    block: tuple[Count, Count] | None = None
    """The rows and columns that share one FP8 scale, unless each row or tensor has its own."""


class ModelConfig(msgspec.Struct, frozen=True):
    """What a worker needs to know of a model.

    If `library` is set, transformers reads the layers' details from there. The fields for the MLP,
    norms, RoPE, windows, ties, biases and multipliers then mean nothing.
    """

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
    library: str = ""
    """The text model's config as JSON, if transformers' class runs the model in place of ours."""
    splits: bool = True
    """Whether the family supports tensor parallelism."""
    quantization: Quantization | None = None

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
        """Every tensor that the checkpoint must hold, for a family that our own model runs."""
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
