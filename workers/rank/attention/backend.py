"""What a layer does between its matrix products, for one batch, in plain torch.

Each device has a faster subclass, which is checked against this one at start-up.
"""

from collections.abc import Iterator
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.messages import Setup
from workers.rank.batch import ForwardBatch, PrefillChunk
from workers.rank.pool import KvPool

_GATHERED_TOKENS = 2048
"""The most context tokens gathered at once for decode rows, unless one row alone has more."""


class AttentionBackend:
    """Attention, norms and the MLP's gate, for every layer of one forward pass.

    `qkv` is (row, head, dimension). A row has its query heads, then its keys, then its values.
    """

    capturable = False
    """Whether it suits a CUDA graph, in which `ForwardBatch.contexts` are all at their limit."""

    def __init__(self, setup: Setup, pool: KvPool, rotations: Tensor, batch: ForwardBatch) -> None:
        self.setup, self.pool, self.batch = setup, pool, batch
        self.heads = len(range(*setup.shard.heads))
        self.kv_heads = len(range(*setup.shard.kv_heads))
        self.scale = setup.config.attention_scale
        self.rotations = rotations[batch.positions]
        # These are computed once, and shared by all layers with the same sliding window.
        self._decode_groups: dict[int | None, list[tuple[slice, Tensor, Tensor]]] = {}
        self._prefill_masks: dict[tuple[int, int, int | None], Tensor] = {}

    def norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(hidden, weight.shape, weight, self.setup.config.norm_eps)

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return F.silu(gate).mul_(up)

    def rotate_and_store(self, layer: int, qkv: Tensor, head_norms: Tensor | None) -> None:
        """Norm and rotate the queries and keys in place, and write the KV to its slots."""
        rotated = qkv[:, : self.heads + self.kv_heads]
        exact = rotated.float()
        if head_norms is not None:
            exact = F.rms_norm(exact, exact.shape[-1:], eps=self.setup.config.norm_eps) * head_norms
        pairs = torch.view_as_complex(torch.unflatten(exact, -1, (-1, 2)))
        pairs.mul_(torch.view_as_complex(self.rotations)[:, None])
        if exact is not rotated:
            rotated.copy_(exact)
        self.store(layer, qkv)

    def store(self, layer: int, qkv: Tensor) -> None:
        self.pool.layers[layer].index_copy_(0, self.batch.slots, self._kv(qkv))

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        return self.attend_within(layer, qkv, self.setup.config.windows[layer])

    def attend_within(self, layer: int, qkv: Tensor, window: int | None) -> Tensor:
        cache = self.pool.layers[layer]
        parts = [
            *self.attend_decodes(qkv, cache, window),
            *self.attend_prefills(qkv, cache, window),
        ]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).flatten(1)

    def attend_decodes(self, qkv: Tensor, cache: Tensor, window: int | None) -> Iterator[Tensor]:
        """Yield the decode rows' results in order, each part as (row, head, dimension)."""
        for rows, slots, mask in self.decode_groups(window):
            context = cache.index_select(0, slots).view(len(mask), -1, *cache.shape[1:])
            keys, values = context.permute(2, 0, 3, 1, 4)
            # Query heads that share a KV head go on SDPA's token axis, so K and V need no copy.
            queries = self._queries(qkv[rows])
            out = F.scaled_dot_product_attention(queries, keys, values, mask, scale=self.scale)
            yield out.flatten(1, 2)

    def attend_prefills(self, qkv: Tensor, cache: Tensor, window: int | None) -> Iterator[Tensor]:
        """Yield the prefill chunks' results, in the same form as `attend_decodes`."""
        return (self.attend_prefill(chunk, qkv, cache, window) for chunk in self.batch.prefills)

    def attend_prefill(
        self, chunk: PrefillChunk, qkv: Tensor, cache: Tensor, window: int | None
    ) -> Tensor:
        if chunk.length == chunk.context_length <= (window or chunk.length):
            context, mask = self._kv(qkv[chunk.rows]), None
        else:  # SDPA's own causal mask would wrongly align the queries with the first keys.
            slots, mask = self.prefill_context(chunk, window)
            context = cache.index_select(0, slots)
        # KV heads go on SDPA's batch axis, so that their query heads can share them.
        queries = self._queries(qkv[chunk.rows]).permute(1, 2, 0, 3)
        shared = context.permute(1, 2, 0, 3)[:, :, None]
        keys, values = shared.expand(-1, -1, queries.shape[1], -1, -1)
        if self.pool.device.kind == "cuda":
            # With K and V broadcast over heads, torch's memory-efficient kernel reads the wrong
            # row of the mask when its last block has one query (pytorch issue 191937).
            keys, values = keys.contiguous(), values.contiguous()
        out = F.scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=mask is None, scale=self.scale
        )
        return out.permute(2, 0, 1, 3).flatten(1, 2)

    def decode_groups(self, window: int | None) -> list[tuple[slice, Tensor, Tensor]]:
        """Groups of decode rows, their contexts' slots padded to one width, and a mask."""
        if window not in self._decode_groups:
            self._decode_groups[window] = list(self._group_decodes(window))
        return self._decode_groups[window]

    def prefill_context(self, chunk: PrefillChunk, window: int | None) -> tuple[Tensor, Tensor]:
        """The slots that a chunk's queries can see, and the mask over them."""
        mask = self._prefill_mask(chunk, window)
        return self.batch.context_slots[chunk.context][-mask.shape[1] :], mask

    def _queries(self, qkv: Tensor) -> Tensor:
        """(row, KV head, query head within its group, dimension)"""
        return torch.unflatten(qkv[:, : self.heads], 1, (self.kv_heads, -1))

    def _kv(self, qkv: Tensor) -> Tensor:
        """(row, key or value, KV head, dimension)"""
        return torch.unflatten(qkv[:, self.heads :], 1, (2, self.kv_heads))

    def _group_decodes(self, window: int | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        batch, size = self.batch, self.setup.page_size
        widths = [min(context, window or context) for context in accumulate(batch.contexts, max)]
        first = 0
        for last, width in enumerate(widths, 1):
            if last < len(widths) and (last + 1 - first) * widths[last] <= _GATHERED_TOKENS:
                continue
            rows, first = slice(first, last), last
            back = torch.arange(1 - width, 1, device=batch.positions.device)
            wanted = batch.positions[rows, None] + back
            # Padding repeats the first token, since a NaN in an unwritten slot survives a mask.
            positions = wanted.clamp(min=0)
            slots = (
                batch.pages[batch.tables[rows, None] + positions // size] * size + positions % size
            )
            yield rows, slots.flatten(), self._mask(wanted < 0)[:, None, None]

    def _prefill_mask(self, chunk: PrefillChunk, window: int | None) -> Tensor:
        """The causal mask over the context's end, as far back as the chunk's first token sees."""
        width = min(chunk.context_length, (window or chunk.context_length) + chunk.length - 1)
        key = (chunk.length, width, window)
        if key not in self._prefill_masks:
            every = torch.ones(chunk.length, width, dtype=torch.bool, device=self.rotations.device)
            start = width - chunk.length
            seen = every.tril(start).triu(start + 1 - (window or width))
            self._prefill_masks[key] = self._mask(~seen)
        return self._prefill_masks[key]

    def _mask(self, unseen: Tensor) -> Tensor:
        zeros = torch.zeros_like(unseen, dtype=self.pool.device.dtype)
        return zeros.masked_fill_(unseen, -torch.inf)
