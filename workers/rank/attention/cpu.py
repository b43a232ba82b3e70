"""Attention on a CPU, where SDPA's own products are slow and gathering a context is a copy."""

import functools
import warnings
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.rank.attention.backend import AttentionBackend
from workers.rank.batch import PrefillChunk
from workers.rank.linear import has_onednn, onednn_product

_QUERY_BLOCK = 128
_LEAST_SCORES = 128 * 256
"""oneDNN compiles a kernel for each new shape, which pays off only from this many scores on."""


class CpuAttention(AttentionBackend):
    """Uses sparse products for decode rows, and oneDNN for long prefill chunks."""

    def attend_decodes(self, qkv: Tensor, cache: Tensor, window: int | None) -> Iterator[Tensor]:
        """Read the KV where it lies: keys by a sampled product, and values by a weighted sum."""
        if qkv.dtype != torch.float32:  # The sampled product supports no 16-bit type.
            yield from super().attend_decodes(qkv, cache, window)
            return
        dim = qkv.shape[2]
        vectors = cache.view(-1, dim)
        if window not in self._patterns:
            groups = self.decode_groups(window)
            self._patterns[window] = [self._pattern(*group, len(vectors)) for group in groups]
        for rows, masks, values_at in self._patterns[window]:
            queries = qkv[rows, : self.heads].reshape(-1, dim)
            scores = torch.sparse.sampled_addmm(masks, queries, vectors.t(), alpha=self.scale)
            weights = scores.values().view(values_at.shape).softmax(dim=1)
            summed = F.embedding_bag(values_at, vectors, mode="sum", per_sample_weights=weights)
            yield summed.view(-1, self.heads, dim)

    def attend_prefill(
        self, chunk: PrefillChunk, qkv: Tensor, cache: Tensor, window: int | None
    ) -> Tensor:
        """Take a block of queries at a time, and skip the keys that come after the block."""
        if chunk.length * chunk.context_length < _LEAST_SCORES or not has_onednn(qkv.dtype):
            return super().attend_prefill(chunk, qkv, cache, window)
        (slots, mask), dim = self.prefill_context(chunk, window), qkv.shape[2]
        past = len(slots) - chunk.length
        queries = self._queries(qkv[chunk.rows]) * self.scale
        attended = torch.empty_like(queries)
        for head in range(self.kv_heads):
            keys, values = (cache[:, half, head].index_select(0, slots) for half in (0, 1))
            for start in range(0, chunk.length, _QUERY_BLOCK):
                rows = slice(start, min(start + _QUERY_BLOCK, chunk.length))
                block, end = queries[rows, head], past + rows.stop
                scores = onednn_product(block.reshape(-1, dim), keys[:end])
                masked = slice(0 if window else past + start, end)
                scores.view(len(block), -1, end)[:, :, masked] += mask[rows, None, masked]
                summed = onednn_product(scores.softmax(dim=1), values[:end].t())
                attended[rows, head] = summed.view_as(block)
        return attended.flatten(1, 2)

    @functools.cached_property
    def _patterns(self) -> dict[int | None, list[tuple[slice, Tensor, Tensor]]]:
        return {}

    def _pattern(
        self, rows: slice, slots: Tensor, mask: Tensor, vectors: int
    ) -> tuple[slice, Tensor, Tensor]:
        """For each row and head, a sparse mask at its keys' indices, and its values' indices."""
        width = mask.shape[-1]
        kv_head = torch.arange(self.heads) // (self.heads // self.kv_heads)
        keys_at = (slots.view(-1, 1, width) * 2 * self.kv_heads + kv_head[:, None]).view(-1, width)
        with warnings.catch_warnings(action="ignore"):  # torch warns that CSR is in beta.
            masks = torch.sparse_csr_tensor(
                torch.arange(0, keys_at.numel() + 1, width),
                keys_at.flatten(),
                mask[:, 0].expand(-1, self.heads, -1).flatten().contiguous(),
                size=(len(keys_at), vectors),
                check_invariants=False,  # This product does not need sorted indices.
            )
        return rows, masks, keys_at + self.kv_heads
