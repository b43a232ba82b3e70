"""What a layer does between its matrix products, for one batch, in plain torch.

Each device has a faster subclass, which is checked against this one at start-up.
"""

from collections.abc import Iterator
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.messages import Setup
from workers.rank.batch import Batch, Run
from workers.rank.pool import Pool

_GATHERED_TOKENS = 2048
"""How much context singles gather at once, unless one alone has more."""


class AttentionBackend:
    """`qkv` is (row, head, dimension): a row's query heads, then its key heads, then its values."""

    capturable = False
    """Whether it is fast with `Batch.contexts` at their limit, as they are in a CUDA graph."""

    def __init__(self, setup: Setup, pool: Pool, rotations: Tensor, batch: Batch) -> None:
        self.setup, self.pool, self.batch = setup, pool, batch
        self.heads = len(range(*setup.shard.heads))
        self.kv_heads = len(range(*setup.shard.kv_heads))
        self.scale = setup.config.attention_scale
        self.rotations = rotations[batch.positions]
        # What all the layers with one window share.
        self._single_groups: dict[int | None, list[tuple[slice, Tensor, Tensor]]] = {}
        self._run_masks: dict[tuple[int, int, int | None], Tensor] = {}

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
        self.pool.layers[layer].index_copy_(0, self.batch.slots, self._kv(qkv))

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        cache, window = self.pool.layers[layer], self.setup.config.windows[layer]
        parts = [*self.attend_singles(qkv, cache, window), *self.attend_runs(qkv, cache, window)]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).flatten(1)

    def attend_singles(self, qkv: Tensor, cache: Tensor, window: int | None) -> Iterator[Tensor]:
        """Yields (row, head, dimension) for the singles, in order, as `attend_runs` does."""
        if window not in self._single_groups:
            self._single_groups[window] = list(self._group_singles(window))
        for rows, slots, mask in self._single_groups[window]:
            context = cache.index_select(0, slots).view(len(mask), -1, *cache.shape[1:])
            keys, values = context.permute(2, 0, 3, 1, 4)
            # The heads that share a KV head take the place of a query's tokens.
            queries = self._queries(qkv[rows])
            out = F.scaled_dot_product_attention(queries, keys, values, mask, scale=self.scale)
            yield out.flatten(1, 2)

    def attend_runs(self, qkv: Tensor, cache: Tensor, window: int | None) -> Iterator[Tensor]:
        return (self.attend_run(run, qkv, cache, window) for run in self.batch.runs)

    def attend_run(self, run: Run, qkv: Tensor, cache: Tensor, window: int | None) -> Tensor:
        if run.length == run.context_length <= (window or run.length):
            context, mask = self._kv(qkv[run.rows]), None
        else:  # SDPA's own causal mask would align the queries with the first keys
            mask = self._run_mask(run, window)
            slots = self.batch.context_slots[run.context][-mask.shape[1] :]
            context = cache.index_select(0, slots)
        # KV heads take the place of the batch, so that their query heads can share them.
        queries = self._queries(qkv[run.rows]).permute(1, 2, 0, 3)
        shared = context.permute(1, 2, 0, 3)[:, :, None]
        keys, values = shared.expand(-1, -1, queries.shape[1], -1, -1)
        out = F.scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=mask is None, scale=self.scale
        )
        return out.permute(2, 0, 1, 3).flatten(1, 2)

    def _queries(self, qkv: Tensor) -> Tensor:
        """(row, KV head, query head of that one, dimension)"""
        return torch.unflatten(qkv[:, : self.heads], 1, (self.kv_heads, -1))

    def _kv(self, qkv: Tensor) -> Tensor:
        """(row, key or value, KV head, dimension)"""
        return torch.unflatten(qkv[:, self.heads :], 1, (2, self.kv_heads))

    def _group_singles(self, window: int | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Neighbouring singles, the slots of their contexts padded to one width, and a mask."""
        batch, size = self.batch, self.setup.page_size
        widths = [min(context, window or context) for context in accumulate(batch.contexts, max)]
        first = 0
        for last, width in enumerate(widths, 1):
            if last < len(widths) and (last + 1 - first) * widths[last] <= _GATHERED_TOKENS:
                continue
            rows, first = slice(first, last), last
            back = torch.arange(1 - width, 1, device=batch.positions.device)
            wanted = batch.positions[rows, None] + back
            # Padding repeats the first token: a masked slot that held a NaN would still spread it.
            positions = wanted.clamp(min=0)
            slots = (
                batch.pages[batch.tables[rows, None] + positions // size] * size + positions % size
            )
            yield rows, slots.flatten(), self._mask(wanted < 0)[:, None, None]

    def _run_mask(self, run: Run, window: int | None) -> Tensor:
        """Over the end of the run's context, as far back as its first token sees."""
        width = min(run.context_length, (window or run.context_length) + run.length - 1)
        key = (run.length, width, window)
        if key not in self._run_masks:
            every = torch.ones(run.length, width, dtype=torch.bool, device=self.rotations.device)
            start = width - run.length
            seen = every.tril(start).triu(start + 1 - (window or width))
            self._run_masks[key] = self._mask(~seen)
        return self._run_masks[key]

    def _mask(self, hidden: Tensor) -> Tensor:
        return torch.zeros_like(hidden, dtype=self.pool.kv.dtype).masked_fill_(hidden, -torch.inf)
