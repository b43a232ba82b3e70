"""One rank's shard of a Llama-family model."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.handoff.layout import split
from workers.messages import Setup, Span
from workers.rank.attention.backend import AttentionBackend
from workers.rank.device import Device
from workers.rank.groups import Groups
from workers.rank.linear import linear
from workers.rank.models.weights import Weights
from workers.rank.node import Progress


class Layer:
    def __init__(self, index: int, setup: Setup, weights: Weights, groups: Groups) -> None:
        self.index, self._config, self._groups = index, setup.config, groups
        name, dim = f"model.layers.{index}", setup.config.head_dim
        queries, keys = _times(setup.shard.heads, dim), _times(setup.shard.kv_heads, dim)
        inner = _inner_share(setup)
        self._attention_norm = weights.read(f"{name}.input_layernorm.weight")
        self._qkv = weights.split_by_output(
            name, {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        )
        self._head_norms: Tensor | None = None
        if setup.config.family == "qwen3":
            self._head_norms = torch.cat(
                [
                    weights.read(f"{name}.self_attn.{norm}.weight").expand(last - first, dim)
                    for norm, (first, last) in (
                        ("q_norm", setup.shard.heads),
                        ("k_norm", setup.shard.kv_heads),
                    )
                ]
            )
        self._out = weights.split_by_input(name, "self_attn.o_proj", queries)
        self._mlp_norm = weights.read(f"{name}.post_attention_layernorm.weight")
        self._gate_up = weights.split_by_output(
            name, {"mlp.gate_proj": inner, "mlp.up_proj": inner}
        )
        self._down = weights.split_by_input(name, "mlp.down_proj", inner)

    def forward(self, hidden: Tensor, step: AttentionBackend, rows: Tensor | None) -> Tensor:
        """Stores every token's KV, but carries only `rows` on, if they are given."""
        qkv = self._qkv(step.norm(hidden, self._attention_norm))
        qkv = qkv.view(len(hidden), -1, self._config.head_dim)
        step.rotate_and_store(self.index, qkv, self._head_norms)
        attended = step.attend(self.index, qkv)
        if rows is not None:
            hidden, attended = hidden[rows], attended[rows]
        hidden = self._groups.sum(self._out(attended)).add_(hidden)
        gated = step.gate(self._gate_up(step.norm(hidden, self._mlp_norm)))
        return self._groups.sum(self._down(gated)).add_(hidden)


class Model:
    """The first stage has the embeddings and the last the head, both split by vocabulary."""

    def __init__(self, device: Device, groups: Groups, progress: Progress) -> None:
        setup, weights = device.setup, Weights(device)
        self._setup, self._groups, self._progress = setup, groups, progress
        self.first, self.last = setup.shard.pp_rank == 0, setup.shard.pp_rank == setup.pp_size - 1
        self._layers = []
        for progress.layer in range(*setup.shard.layers):
            self._layers.append(Layer(progress.layer, setup, weights, groups))
        if self.first:
            self._embeddings = self._vocabulary_share(weights, "model.embed_tokens.weight")
        if self.last:
            self._norm = weights.read("model.norm.weight")
            if not setup.config.tied_embeddings:
                head = self._vocabulary_share(weights, "lm_head.weight")
            elif self.first:
                head = self._embeddings
            else:
                head = self._vocabulary_share(weights, "model.embed_tokens.weight")
            self._head = linear(head)

    def forward(
        self, step: AttentionBackend, hidden: Tensor | None, rows: Tensor | None = None
    ) -> Tensor:
        """From the previous stage's hidden states, if any, to this one's, of `rows` or of all."""
        if hidden is None:
            hidden = self._embed(step.batch.tokens)
        for layer in self._layers:
            self._progress.layer = layer.index
            hidden = layer.forward(hidden, step, rows if layer is self._layers[-1] else None)
        return step.norm(hidden, self._norm) if self.last else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        whole = self._groups.concatenate(self._head(hidden))
        return whole[:, : self._setup.config.vocab_size]

    def _embed(self, tokens: Tensor) -> Tensor:
        if self._setup.tp_size == 1:
            return F.embedding(tokens, self._embeddings)
        width = len(self._embeddings)
        elsewhere = tokens // width != self._setup.shard.tp_rank
        found = F.embedding(tokens % width, self._embeddings)
        return self._groups.sum(found.masked_fill_(elsewhere[:, None], 0))

    def _vocabulary_share(self, weights: Weights, name: str) -> Tensor:
        """Equally many rows on each rank, the last padded with zeros."""
        size, tp_rank = self._setup.config.vocab_size, self._setup.shard.tp_rank
        width = -(-size // self._setup.tp_size)
        share = weights.read(name, (tp_rank * width, min((tp_rank + 1) * width, size)))
        return share if len(share) == width else F.pad(share, (0, 0, 0, width - len(share)))


def _times(span: Span, factor: int) -> Span:
    return span[0] * factor, span[1] * factor


def _inner_share(setup: Setup) -> Span:
    """Split in blocks where the MLP is wide enough, since products want aligned rows."""
    size = setup.config.intermediate_size
    block = math.gcd(size, 16) if size >= 16 * setup.tp_size else 1
    return _times(split(size // block, setup.tp_size, setup.shard.tp_rank), block)
