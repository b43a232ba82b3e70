"""A guess at what each worker has cached, made without a tokenizer."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import pairwise
from zlib import crc32


def _cuts() -> list[int]:
    """Byte offsets at which a prefix is hashed. They lie further apart as the prompt grows."""
    cuts = [256]
    while cuts[-1] < 2**32:
        cuts.append(cuts[-1] + max(256, min(cuts[-1] // 4, 4096), cuts[-1] // 64))
    return cuts


_CUTS = _cuts()
_SPANS = [slice(start, end) for start, end in pairwise([0, *_CUTS])]


@dataclass(slots=True)
class Prompt:
    """A prompt as placement sees it. Prompts that share a hash are equal up to there."""

    prefix_hashes: list[int]
    size: int
    tokens: int

    @classmethod
    def of(
        cls, text: bytes | memoryview, tokens: int, salt: int = 0, head: bytes | memoryview = b""
    ) -> "Prompt":
        """`head` comes before the text. `salt` stands for whatever else decides a cache hit."""
        hashes, shift = [], len(head)
        size = shift + len(text)
        for span in _SPANS[: bisect_left(_CUTS, size) + 1]:
            if shift:
                salt = crc32(head[span], salt)
                span = slice(max(0, span.start - shift), max(0, span.stop - shift))
            salt = crc32(text[span], salt)
            hashes.append(salt)
        return cls(hashes, size, tokens or 1)

    def hash_after(self, cached_tokens: int) -> int:
        """The first hash that lies beyond so many tokens, or else the last."""
        depth = bisect_left(_CUTS, (cached_tokens + 1) * self.size // self.tokens + 1)
        return self.prefix_hashes[depth if depth < len(self.prefix_hashes) else -1]


class PrefixIndex:
    """The hashes that one worker has seen, forgotten roughly as its own cache evicts them."""

    __slots__ = ("_evicted", "_purged", "_seen", "_written", "capacity")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        """The worker's cache, in tokens."""
        self._written = self._purged = 0  # new tokens so far: the clock by which hashes age
        self._evicted = 0  # a hash last seen at this time or before is taken to be gone
        self._seen: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._seen)

    def uncached(self, prompt: Prompt) -> int:
        """How many of its tokens are not cached. The last is always computed."""
        seen, hashes, evicted = self._seen, prompt.prefix_hashes, self._evicted
        if seen.get(hashes[0], 0) <= evicted:
            return prompt.tokens
        low, high = 1, len(hashes)
        while low < high:  # a prefix is never older than what follows it
            middle = (low + high) // 2
            if seen.get(hashes[middle], 0) > evicted:
                low = middle + 1
            else:
                high = middle
        if low == len(hashes):
            return 1
        return prompt.tokens - prompt.tokens * _CUTS[low - 1] // prompt.size

    def add(self, prompt: Prompt, most_hashes: int) -> int:
        """Note that the worker will have the prompt, and return how many tokens it lacked."""
        new, seen = self.uncached(prompt), self._seen
        self._written = written = self._written + new
        for prefix in prompt.prefix_hashes:
            seen[prefix] = written
        if written - self.capacity > self._evicted:
            self._evicted = written - self.capacity
        if len(seen) > most_hashes:
            self._evicted = max(self._evicted, sorted(seen.values())[-most_hashes // 2 - 1])
        if len(seen) > most_hashes or written - self._purged > self.capacity:
            self._seen = {prefix: at for prefix, at in seen.items() if at > self._evicted}
            self._purged = written
        return new

    def clear(self) -> None:
        self._seen = {}
