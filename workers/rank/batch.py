"""A forward pass's chunks as flat tensors: one row for each token."""

from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
from torch import Tensor

from workers.messages import Chunk
from workers.rank.device import Device
from workers.rank.pool import slots_of


def end_of(chunk: Chunk) -> int:
    return chunk.start + len(chunk.tokens)


def batch_order(chunks: list[Chunk]) -> list[int]:
    """Chunks of one token come first, and contexts of like length side by side."""
    return sorted(range(len(chunks)), key=lambda i: (len(chunks[i].tokens) > 1, end_of(chunks[i])))


@dataclass(frozen=True)
class Run:
    """A chunk of several tokens."""

    rows: slice
    context: slice
    """Its part of `Batch.context_slots`."""

    @property
    def length(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @property
    def context_length(self) -> int:
        return int(self.context.stop - self.context.start)


class Batch:
    """Its first rows are the singles: chunks of one token, which attend through page tables.

    All that a batch of singles needs is in `packed`, at offsets that follow from their number
    alone, so a CUDA graph can read it from a buffer that never moves.
    """

    def __init__(self, packed: Tensor, rows: int, contexts: list[int]) -> None:
        self.packed = packed
        self.contexts = contexts
        """For each single, an upper bound on the tokens that it attends to."""
        self.tokens, self.positions, self.slots = packed[: 3 * rows].view(3, rows)
        self.tables = packed[3 * rows : 3 * rows + len(contexts)]
        """Where in `pages` each single's own begin."""
        self.pages = packed[3 * rows + len(contexts) :]
        self.runs: list[Run] = []
        self.context_slots = self.run_bounds = packed[:0]


def make_batch(chunks: list[Chunk], device: Device) -> Batch:
    """`chunks` are in `batch_order`."""
    size = device.setup.page_size
    singles = [chunk for chunk in chunks if len(chunk.tokens) == 1]
    runs = chunks[len(singles) :]
    tables = [chunk.pages[: chunk.start // size + 1] for chunk in singles]
    contexts = [slots_of(chunk.pages, (0, end_of(chunk)), size) for chunk in runs]
    tokens = list(chain.from_iterable(chunk.tokens for chunk in chunks))
    parts = [
        tokens,
        [chunk.start for chunk in singles],
        *(np.arange(chunk.start, end_of(chunk)) for chunk in runs),
        [chunk.pages[chunk.start // size] * size + chunk.start % size for chunk in singles],
        *(slots[chunk.start :] for chunk, slots in zip(runs, contexts, strict=True)),
        list(accumulate(map(len, tables), initial=0))[:-1],
        list(chain.from_iterable(tables)),
    ]
    packed = np.concatenate([np.asarray(part, dtype=np.int64) for part in parts])
    batch = Batch(device.upload(packed), len(tokens), [end_of(chunk) for chunk in singles])
    if runs:
        rows = list(accumulate((len(chunk.tokens) for chunk in runs), initial=len(singles)))
        keys = list(accumulate(map(len, contexts), initial=0))
        batch.runs = [
            Run(slice(*rows[i : i + 2]), slice(*keys[i : i + 2])) for i in range(len(runs))
        ]
        batch.context_slots = device.upload(np.concatenate(contexts))
        batch.run_bounds = device.upload(np.array([rows, keys], dtype=np.int32))
    return batch
