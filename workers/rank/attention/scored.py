"""Paged attention with its scores written out, for the layers that no fused kernel serves.

Those have a soft cap on their scores, attention sinks, latent KV, or heads of their own shape.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from workers.rank.attention.backend import AttentionBackend

_MOST_SCORES = 2**24
"""A prefill chunk's queries are taken in blocks, so that their scores stay within this."""


@dataclass(frozen=True)
class Scoring:
    """How a layer turns its queries' products with the keys into weights."""

    scale: float
    window: int | None = None
    soft_cap: float | None = None
    sinks: Tensor | None = None
    """For each head, the score of one more key, whose value is zero."""


def attend_scored(
    backend: AttentionBackend, queries: Tensor, cache: Tensor, value_width: int, scoring: Scoring
) -> Tensor:
    """Attend from (row, head, dimension) over a cache of (slot, part, KV head, dimension).

    Keys are the cache's first part, and values begin its last. A latent has only one part.
    """
    queries = torch.unflatten(queries, 1, (cache.shape[2], -1))
    attended = queries.new_empty(*queries.shape[:3], value_width)
    for rows, slots, mask in backend.decode_groups(scoring.window):
        context = torch.unflatten(cache.index_select(0, slots), 0, (len(mask), -1))
        found = _attend(queries[rows, None], context, mask[:, 0], value_width, scoring)
        attended[rows] = found[:, 0]
    for chunk in backend.batch.prefills:
        slots, mask = backend.prefill_context(chunk, scoring.window)
        context, past = cache.index_select(0, slots), len(slots) - chunk.length
        block = max(1, _MOST_SCORES // (len(slots) * queries.shape[1] * queries.shape[2]))
        for start in range(0, chunk.length, block):
            rows, seen = slice(start, start + block), slice(past + start + block)
            own, visible = queries[chunk.rows][None, rows], mask[None, rows, seen]
            found = _attend(own, context[None, seen], visible, value_width, scoring)
            attended[chunk.rows][rows] = found[0]
    return attended.flatten(1, 2)


def _attend(
    queries: Tensor, context: Tensor, mask: Tensor, value_width: int, scoring: Scoring
) -> Tensor:
    """The axes are sequence, query, token of the context, KV head, group member and dimension."""
    keys, values = context[:, :, 0], context[:, :, -1, :, :value_width]
    scores = torch.einsum("sqkgd,stkd->skgqt", queries * scoring.scale, keys).float()
    if scoring.soft_cap:
        scores.div_(scoring.soft_cap).tanh_().mul_(scoring.soft_cap)
    scores += mask[:, None, None]
    weights = scores.softmax(dim=-1)
    if scoring.sinks is not None:
        sinks = scoring.sinks.view(*scores.shape[1:3], 1, 1)
        weights *= torch.sigmoid(scores.logsumexp(dim=-1, keepdim=True) - sinks)
    return torch.einsum("skgqt,stkd->sqkgd", weights.to(values.dtype), values)
