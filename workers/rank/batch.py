"""A forward pass's chunks as flat tensors: one row for each token."""

from array import array
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
from torch import Tensor

from workers.config import Fixed
from workers.messages import Chunk
from workers.rank.device import Device
from workers.rank.pool import slots_of


def end_of(chunk: Chunk) -> int:
    return chunk.start + len(chunk.tokens)


def batch_order(chunks: list[Chunk]) -> list[int]:
    """Decode rows come first, and each kind is sorted by context length to lessen padding."""
    return sorted(range(len(chunks)), key=lambda i: (len(chunks[i].tokens) > 1, end_of(chunks[i])))


@dataclass(frozen=True)
class PrefillChunk:
    """Where a chunk of several tokens lies in a batch."""

    rows: slice
    context: slice
    """Its part of `ForwardBatch.context_slots`."""

    @property
    def length(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @property
    def context_length(self) -> int:
        return int(self.context.stop - self.context.start)


class ForwardBatch:
    """The inputs of one forward pass: first the decode rows, and then the prefill chunks.

    A decode row is any chunk of one token, and it attends through a page table. All inputs of a
    batch that only decodes are in `packed`, at offsets that depend only on the number of rows. A
    CUDA graph can therefore read them from a buffer that never moves.
    """

    def __init__(self, packed: Tensor, rows: int, contexts: list[int]) -> None:
        self.packed = packed
        self.contexts = contexts
        """For each decode row, an upper bound on the tokens that it attends to."""
        self.tokens, self.positions, self.slots = packed[: 3 * rows].view(3, rows)
        self.tables = packed[3 * rows : 3 * rows + len(contexts)]
        """Where each decode row's page table begins in `pages`."""
        self.pages = packed[3 * rows + len(contexts) :]
        self.prefills: list[PrefillChunk] = []
        self.context_slots = self.prefill_bounds = packed[:0]
        self.states = packed[:0]
        """Each chunk's row in the pool's fixed states. It is empty if no layer is recurrent."""


def make_batch(chunks: list[Chunk], device: Device, spare_state: int = 0) -> ForwardBatch:
    """Pack and upload chunks that are already in `batch_order`.

    A chunk gets the spare state if it has no slot, or if the pool has no row for its slot yet.
    """
    size = device.setup.page_size
    decodes = [chunk for chunk in chunks if len(chunk.tokens) == 1]
    prefills = chunks[len(decodes) :]
    tables, table_starts = array("q"), []
    for chunk in decodes:
        table_starts.append(len(tables))
        tables.extend(chunk.pages[: chunk.start // size + 1])
    contexts = [slots_of(chunk.pages, (0, end_of(chunk)), size) for chunk in prefills]
    tokens = list(chain.from_iterable(chunk.tokens for chunk in chunks))
    parts = [
        tokens,
        [chunk.start for chunk in decodes],
        *(np.arange(chunk.start, end_of(chunk)) for chunk in prefills),
        [chunk.pages[chunk.start // size] * size + chunk.start % size for chunk in decodes],
        *(slots[chunk.start :] for chunk, slots in zip(prefills, contexts, strict=True)),
        table_starts,
        tables,
    ]
    packed = np.concatenate([np.asarray(part, dtype=np.int64) for part in parts])
    batch = ForwardBatch(device.upload(packed), len(tokens), [end_of(chunk) for chunk in decodes])
    if prefills:
        rows = list(accumulate((len(chunk.tokens) for chunk in prefills), initial=len(decodes)))
        keys = list(accumulate(map(len, contexts), initial=0))
        batch.prefills = [
            PrefillChunk(slice(*rows[i : i + 2]), slice(*keys[i : i + 2]))
            for i in range(len(prefills))
        ]
        batch.context_slots = device.upload(np.concatenate(contexts))
        batch.prefill_bounds = device.upload(np.array([rows, keys], dtype=np.int32))
    if any(isinstance(state, Fixed) for state in device.setup.config.layer_states):
        slots = [spare_state if chunk.slot is None else chunk.slot for chunk in chunks]
        batch.states = device.upload(np.minimum(np.array(slots, dtype=np.int64), spare_state))
    return batch
