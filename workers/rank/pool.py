"""What this rank's layers keep between steps: pages of KV, and fixed states of recurrent layers.

Here a slot is one token's place in the pages: `page * page_size + offset`. A sequence's own slot,
`Chunk.slot`, is its row of the fixed states. `ModelConfig.states` says what each layer keeps.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.config import Fixed, Paged
from workers.messages import Chunk, Route, Span
from workers.rank.device import Device


def slots_of(pages: Sequence[int], tokens: Span, page_size: int) -> NDArray[np.int64]:
    """The slots of a span of a sequence's tokens, given the sequence's pages."""
    first = tokens[0] // page_size
    page, offset = np.divmod(np.arange(*tokens), page_size)
    used = np.array(pages[first : -(-tokens[1] // page_size)], dtype=np.int64)
    slots: NDArray[np.int64] = used[page - first] * page_size + offset
    return slots


class KvPool:
    """The KV cache. Unwritten slots hold garbage, so a layer must never read one."""

    def __init__(self, device: Device, pages: int, states: int = 0) -> None:
        setup, self.device = device.setup, device
        self.spare_page, self.spare_state = pages, states
        """No sequence is given these, so padding rows and warm-ups may write there."""
        self._kept = {layer: setup.config.states[layer] for layer in range(*setup.shard.layers)}
        slots, heads = (pages + 1) * setup.page_size, len(range(*setup.shard.kv_heads))
        self._stacks: dict[Paged, Tensor] = {}
        """The layers of one shape share a tensor, so that one call copies them all."""
        self.layers: dict[int, Tensor] = {}
        """Each paged layer's cache, by global index: (slot, part, KV head, dimension)."""
        for shape, layers in self._paged_in(setup.shard.layers).items():
            size = (len(layers), slots, shape.parts, heads, shape.width)
            self._stacks[shape] = device.empty(size, device.dtype)
            self.layers.update(zip(layers, self._stacks[shape], strict=True))
        no_pages = torch.empty(0, dtype=device.dtype, device=device.where)
        self.kv = next(iter(self._stacks.values()), no_pages)
        """The layers of the first shape, which for most models is every layer."""
        sizes = self._fixed_in(setup.shard.layers)
        self.states = device.empty((states + 1, sum(sizes.values())), torch.float32)
        """A row for each state slot, in which the recurrent layers lie end to end."""
        columns = self.states.split_with_sizes(list(sizes.values()), dim=1)
        self.fixed = dict(zip(sizes, columns, strict=True))
        """Each recurrent layer's columns of `states`, by global index."""

    @property
    def token_bytes(self) -> int:
        return sum(stack[:, 0].nbytes for stack in self._stacks.values())

    @property
    def state_bytes(self) -> int:
        return self.states[0].nbytes

    def clear(self) -> None:
        for memory in (*self._stacks.values(), self.states):
            memory.zero_()

    def restore(self, chunks: Iterable[Chunk]) -> None:
        """Before a step, start the sequences that have a cached prefix from its snapshot."""
        for chunk in chunks:
            if chunk.restore is not None and chunk.slot is not None:
                self.states[chunk.slot] = self.states[chunk.restore]

    def snapshot(self, chunks: Iterable[Chunk]) -> None:
        """After a step, copy the states that the prefix cache is to keep.

        The chunks must be in the leader's order, since a later one may evict an earlier snapshot.
        """
        for chunk in chunks:
            if chunk.snapshot is not None and chunk.slot is not None:
                self.states[chunk.snapshot] = self.states[chunk.slot]

    def route_bytes(self, route: Route) -> int:
        """The bytes of one token's KV that travel on this route."""
        values = sum(len(x) * s.parts * s.width for s, x in self._paged_in(route.layers).items())
        return values * len(range(*route.kv_heads)) * self.device.dtype.itemsize

    def route_states(self, route: Route) -> Tensor:
        """The columns of `states` that belong to this route's layers."""
        before = self._fixed_in((self.device.setup.shard.layers[0], route.layers[0]))
        width = sum(self._fixed_in(route.layers).values())
        return self.states.narrow(1, sum(before.values()), width)

    def gather(self, route: Route, slots: Tensor, staged: Tensor) -> None:
        for vectors, rows, wire in self._places(route, slots, staged):
            torch.index_select(vectors, 0, rows, out=wire)

    def scatter(self, route: Route, slots: Tensor, staged: Tensor) -> None:
        for vectors, rows, wire in self._places(route, slots, staged):
            vectors.index_copy_(0, rows, wire)

    def _places(
        self, route: Route, slots: Tensor, staged: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each shape, yield its vectors, the route's indices into them, and its staged ones.

        The order on the wire is (shape, layer, token, part, KV head).
        """
        shard, where = self.device.setup.shard, slots.device
        heads = torch.arange(*route.kv_heads, device=where) - shard.kv_heads[0]
        rest = staged.view(self.device.dtype)
        for shape, layers in self._paged_in(route.layers).items():
            stack = self._stacks[shape]
            first = len(self._paged_in((shard.layers[0], route.layers[0])).get(shape, ()))
            tokens = torch.arange(first, first + len(layers), device=where)[:, None]
            tokens = tokens * stack.shape[1] + slots
            parts = tokens[..., None] * shape.parts + torch.arange(shape.parts, device=where)
            rows = (parts[..., None] * stack.shape[3] + heads).flatten()
            size = len(rows) * shape.width
            yield stack.view(-1, shape.width), rows, rest[:size].view(-1, shape.width)
            rest = rest[size:]

    def _paged_in(self, layers: Span) -> dict[Paged, list[int]]:
        """The paged layers of a span by their shape, in the order of the shapes' first layers."""
        found: dict[Paged, list[int]] = {}
        for layer in range(*layers):
            if isinstance(kept := self._kept[layer], Paged):
                found.setdefault(kept, []).append(layer)
        return found

    def _fixed_in(self, layers: Span) -> dict[int, int]:
        """The size of each recurrent layer of a span."""
        kept = {layer: self._kept[layer] for layer in range(*layers)}
        return {layer: state.size for layer, state in kept.items() if isinstance(state, Fixed)}
