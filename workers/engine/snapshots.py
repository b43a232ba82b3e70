"""The prefix cache's part for recurrent layers, whose state cannot be rewound to a shorter prefix.

Cached pages can be reused only up to a position at which a copy of that state was kept. Taking such
a snapshot ends a chunk early, so a prompt gets at most two. They are taken where later prompts are
likely to differ from it: near its end, and where it first differed from the cached pages.
"""

from collections import OrderedDict
from collections.abc import Iterable

from msgspec.structs import replace

from workers.engine.sequence import Sequence
from workers.messages import Chunk

LEAST_GAIN_TOKENS = 64
"""A snapshot that would save fewer tokens than this is not worth an extra step."""
TEMPLATE_TAIL_TOKENS = 8
"""Chat templates often end a prompt with a few tokens that the next turn's prompt lacks."""


class Snapshots:
    """The state slots that hold snapshots, by the keys of the prefixes that they follow.

    A snapshot is found only through cached pages, so flushing those is enough to forget a prefix.
    """

    def __init__(
        self,
        slots: range,
        page_size: int,
        least_gain: int = LEAST_GAIN_TOKENS,
        tail: int = TEMPLATE_TAIL_TOKENS,
    ) -> None:
        self._size, self._page_size = len(slots), page_size
        self._least_gain, self._tail = least_gain, tail
        self._free = list(slots)
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()  # least recently used first

    def match(self, sequence: Sequence, cached: list[bytes]) -> int:
        """Given the keys of a waiting sequence's cached pages, return how many it can reuse.

        This also notes in the sequence which snapshot it starts from, and where it takes its own.
        """
        size = self._page_size
        pages = next((n for n in range(len(cached), 0, -1) if cached[n - 1] in self._slot_of), 0)
        sequence.restore, sequence.snapshot_at = None, []
        if pages:
            self._slot_of.move_to_end(cached[pages - 1])
            sequence.restore = self._slot_of[cached[pages - 1]]
        tail = (len(sequence.tokens) - self._tail) // size * size
        latest = pages * size
        for position in (min(len(cached) * size, tail), tail) if self._size else ():
            if position - latest >= self._least_gain:
                sequence.snapshot_at.append(latest := position)
        return pages

    def mark(self, sequence: Sequence, chunk: Chunk, admitted: Iterable[Sequence]) -> Chunk:
        """Add to a prompt's chunk the copies of state that ranks make before and after it."""
        restore, sequence.restore, snapshot = sequence.restore, None, None
        if sequence.snapshot_at and sequence.snapshot_at[0] == chunk.end:
            pages = sequence.snapshot_at.pop(0) // self._page_size
            key = sequence.page_keys(pages, self._page_size)[pages - 1]
            snapshot = self._take(key, awaited={other.restore for other in admitted})
        return replace(chunk, restore=restore, snapshot=snapshot)

    def _take(self, key: bytes, awaited: set[int | None]) -> int | None:
        """Find a slot for a new snapshot. One that a sequence has yet to restore is not evicted."""
        if key in self._slot_of:
            self._slot_of.move_to_end(key)
            return None
        if not self._free:
            unused = (old for old, slot in self._slot_of.items() if slot not in awaited)
            if (oldest := next(unused, None)) is None:
                return None
            self._free.append(self._slot_of.pop(oldest))
        self._slot_of[key] = self._free.pop()
        return self._slot_of[key]
