"""A guess at what each worker has cached, made without a tokenizer."""

from bisect import bisect_left
from dataclasses import dataclass
from zlib import crc32


def _cuts() -> list[int]:
    """Byte offsets at which a prompt is marked: close together at first, sparse in a long one."""
    cuts = [256]
    while cuts[-1] < 2**32:
        cuts.append(cuts[-1] + max(256, min(cuts[-1] // 4, 4096), cuts[-1] // 64))
    return cuts


_CUTS = _cuts()


@dataclass(slots=True)
class Prompt:
    """A prompt as placement sees it. Prompts that share a mark are equal up to there."""

    marks: list[int]
    size: int
    tokens: int

    @classmethod
    def of(cls, text: bytes | memoryview, tokens: int, salt: int = 0) -> "Prompt":
        """`salt` stands for whatever else decides a cache hit, such as the tools."""
        marks, start, size = [], 0, len(text)
        for end in _CUTS[: bisect_left(_CUTS, size) + 1]:
            salt = crc32(text[start:end], salt)
            marks.append(salt)
            start = end
        return cls(marks, size, max(1, tokens))

    def tokens_after(self, depth: int) -> int:
        """How many tokens follow the first `depth` marks. The last is always computed."""
        if depth == 0:
            return self.tokens
        return max(1, self.tokens - self.tokens * _CUTS[depth - 1] // max(1, self.size))


class PrefixIndex:
    """The marks that one worker has seen, forgotten roughly as its own cache evicts them."""

    __slots__ = ("_purged", "_seen", "_written", "capacity")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        """The worker's cache, in tokens."""
        self._written = self._purged = 0  # new tokens so far: the clock by which marks age
        self._seen: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._seen)

    def depth(self, prompt: Prompt) -> int:
        """How many leading marks are cached. A prefix is never older than what follows it."""
        seen, marks, oldest = self._seen.get, prompt.marks, max(0, self._written - self.capacity)
        if seen(marks[0], 0) <= oldest:
            return 0
        low, high = 1, len(marks)
        while low < high:
            middle = (low + high) // 2
            if seen(marks[middle], 0) > oldest:
                low = middle + 1
            else:
                high = middle
        return low

    def add(self, prompt: Prompt, new_tokens: int, most_marks: int) -> None:
        self._written += new_tokens
        self._seen.update(dict.fromkeys(prompt.marks, self._written))
        if len(self._seen) > most_marks or self._written - self._purged > self.capacity:
            oldest = self._written - self.capacity
            if len(self._seen) > most_marks:
                oldest = max(oldest, sorted(self._seen.values())[-most_marks // 2 - 1])
            self._seen = {mark: at for mark, at in self._seen.items() if at > oldest}
            self._purged = self._written

    def clear(self) -> None:
        self._seen = {}
