"""This rank's pages of KV. A slot is one token's place: `page * page_size + offset`."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.messages import Route, Span
from workers.rank.device import Device


def slots_of(pages: list[int], tokens: Span, page_size: int) -> NDArray[np.int64]:
    """The slots of a span of a sequence's tokens, given the sequence's pages."""
    first = tokens[0] // page_size
    page, offset = np.divmod(np.arange(*tokens), page_size)
    used = np.array(pages[first : -(-tokens[1] // page_size)], dtype=np.int64)
    slots: NDArray[np.int64] = used[page - first] * page_size + offset
    return slots


class KvPool:
    """The KV cache. Unwritten slots hold garbage, so attention must never read one."""

    def __init__(self, device: Device, pages: int) -> None:
        setup, self.device = device.setup, device
        self.spare_page = pages
        """No sequence is given this page, so padding rows and warm-ups may write there."""
        layers, kv_heads = len(range(*setup.shard.layers)), len(range(*setup.shard.kv_heads))
        shape = (layers, (pages + 1) * setup.page_size, 2, kv_heads, setup.config.head_dim)
        self.kv = device.empty(shape, device.dtype)
        self.layers = dict(enumerate(self.kv, setup.shard.layers[0]))
        """Each layer's cache, by global index: (slot, key or value, KV head, dimension)."""

    @property
    def token_bytes(self) -> int:
        return self.kv[:, 0].numel() * self.kv.element_size()

    def route_bytes(self, route: Route) -> int:
        """The bytes of one token's KV that travel on this route."""
        vectors = len(range(*route.layers)) * 2 * len(range(*route.kv_heads))
        return vectors * self.kv.shape[-1] * self.kv.element_size()

    def gather(self, route: Route, slots: Tensor, staged: Tensor) -> None:
        torch.index_select(
            self._vectors(self.kv), 0, self._rows(route, slots), out=self._vectors(staged)
        )

    def scatter(self, route: Route, slots: Tensor, staged: Tensor) -> None:
        self._vectors(self.kv).index_copy_(0, self._rows(route, slots), self._vectors(staged))

    def _vectors(self, memory: Tensor) -> Tensor:
        return memory.view(self.kv.dtype).view(-1, self.kv.shape[-1])

    def _rows(self, route: Route, slots: Tensor) -> Tensor:
        """Indices into `_vectors`, in wire order: (layer, token, key or value, KV head)."""
        shard, (_, slot_count, _, head_count, _) = self.device.setup.shard, self.kv.shape
        layers = torch.arange(*route.layers, device=slots.device) - shard.layers[0]
        heads = torch.arange(*route.kv_heads, device=slots.device) - shard.kv_heads[0]
        keys = (layers[:, None] * slot_count + slots) * 2
        halves = torch.stack([keys, keys + 1], dim=-1)
        return (halves[..., None] * head_count + heads).flatten()
