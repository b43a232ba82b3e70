"""One rank's shard of a Llama-family model."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.messages import Setup
from workers.rank.attention.backend import AttentionBackend
from workers.rank.device import Device
from workers.rank.groups import Collectives
from workers.rank.linear import Linear, linear
from workers.rank.models.shares import (
    embed_share,
    inner_share,
    padded_share,
    times,
    vocabulary_share,
)
from workers.rank.models.weights import Weights
from workers.rank.node import RankProgress


class Layer:
    """This rank's share of one decoder layer: some attention heads and some of the MLP."""

    def __init__(self, index: int, setup: Setup, weights: Weights, groups: Collectives) -> None:
        self.index, self._config, self._groups = index, setup.config, groups
        name, dim = f"model.layers.{index}", setup.config.head_dim
        queries, keys = times(setup.shard.heads, dim), times(setup.shard.kv_heads, dim)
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
        self._gate_up, self._down = _load_mlp(name, setup, weights)

    def forward(self, hidden: Tensor, backend: AttentionBackend, rows: Tensor | None) -> Tensor:
        """Store every token's KV, and return the hidden states of `rows`, or of all if None."""
        qkv = self._qkv(backend.norm(hidden, self._attention_norm))
        qkv = qkv.view(len(hidden), -1, self._config.head_dim)
        backend.rotate_and_store(self.index, qkv, self._head_norms)
        attended = backend.attend(self.index, qkv)
        if rows is not None:
            hidden, attended = hidden[rows], attended[rows]
        hidden = self._add_residual(hidden, self._out(attended))
        gated = backend.gate(self._gate_up(backend.norm(hidden, self._mlp_norm)))
        return self._add_residual(hidden, self._down(gated))

    def _add_residual(self, hidden: Tensor, part: Tensor) -> Tensor:
        """Sum the ranks' parts of a block's output, and add that to the hidden state."""
        output = self._groups.sum(part)
        return torch.add(hidden, output, alpha=self._config.multipliers.residual, out=output)


class ModelShard:
    """This rank's share of the layers of one pipeline stage.

    The first stage also has the embeddings, and the last the head. Both are split by vocabulary.
    """

    capturable = True
    """Whether a pass reads nothing back from the device, so that a CUDA graph can hold it."""

    def __init__(self, device: Device, groups: Collectives, progress: RankProgress) -> None:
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
            # As in transformers, a head that is stored wins over a config that ties it.
            if not setup.config.tied_embeddings or weights.has("lm_head.weight"):
                head = self._vocabulary_share(weights, "lm_head.weight")
            elif self.first:
                head = self._embeddings
            else:
                head = self._vocabulary_share(weights, "model.embed_tokens.weight")
            self._head = linear(head)

    def forward(
        self, backend: AttentionBackend, hidden: Tensor | None, rows: Tensor | None = None
    ) -> Tensor:
        """Run this stage on the previous one's output, or on the batch's tokens if it is first."""
        if hidden is None:
            hidden = self._embed(backend.batch.tokens).mul_(
                self._setup.config.multipliers.embedding
            )
        for layer in self._layers:
            self._progress.layer = layer.index
            hidden = layer.forward(hidden, backend, rows if layer is self._layers[-1] else None)
        return backend.norm(hidden, self._norm) if self.last else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        config = self._setup.config
        # The head has no bias, so scaling its narrow input is the same as scaling its output.
        whole = self._groups.concatenate(self._head(hidden * config.multipliers.logits))
        return whole[:, : config.vocab_size]

    def _embed(self, tokens: Tensor) -> Tensor:
        look_up = functools.partial(F.embedding, weight=self._embeddings)
        return embed_share(look_up, tokens, self._setup, self._groups)

    def _vocabulary_share(self, weights: Weights, name: str) -> Tensor:
        return padded_share(weights.read(name, vocabulary_share(self._setup)), self._setup)


def _load_mlp(layer: str, setup: Setup, weights: Weights) -> tuple[Linear, Linear]:
    """This rank's share of the gate and up projections as one product, and of the down one."""
    share = inner_share(setup.config.intermediate_size, setup)
    if not setup.config.fused_mlp:
        gate_up = weights.split_by_output(layer, {"mlp.gate_proj": share, "mlp.up_proj": share})
        return gate_up, weights.split_by_input(layer, "mlp.down_proj", share)
    name, size = f"{layer}.shared_mlp.input_linear.weight", setup.config.intermediate_size
    halves = [weights.read(name, (start + share[0], start + share[1])) for start in (0, size)]
    down = weights.split_by_input(layer, "shared_mlp.output_linear", share)
    return linear(torch.cat(halves)), down
