"""The page table and prefix cache: which KV pages are in use, and which prefixes they hold."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile


def digest(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Hash `tokens` onto the prefix hash `parent`. It is cryptographic, to rule out collisions."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """Every page is free, held by one or more sequences, or unheld and cached."""

    def __init__(self, pages: int, page_size: int, caching: bool = True) -> None:
        self.size, self.page_size, self._caching = pages, page_size, caching
        self._holders = [0] * pages
        self._free = list(reversed(range(pages)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def in_use(self) -> int:
        return self.size - self.available

    @property
    def cached(self) -> int:
        return len(self._page_of)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def cached_part(self, prefix: Iterable[bytes]) -> list[bytes]:
        """The keys at the start of `prefix` whose pages are cached."""
        return list(takewhile(self._page_of.__contains__, prefix))

    def reserve(
        self, count: int, prefix: Iterable[bytes] = (), spare: int = 0
    ) -> tuple[list[int], int] | None:
        """Reserve `count` pages, reusing the cached pages at the start of `prefix`.

        Returns the pages and how many were cached. Returns None, and reserves nothing, if fewer
        than `spare` pages would be left.
        """
        pages = [self._page_of[key] for key in self.cached_part(prefix)]
        hits = len(pages)
        if count - hits + spare > self.available - sum(page in self._evictable for page in pages):
            return None
        for page in pages:
            self._evictable.pop(page, None)
        pages += [self._take() for _ in range(count - hits)]
        for page in pages:
            self._holders[page] += 1
        return pages, hits

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        page, _ = self._evictable.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A prefix's tail must be evicted before its head.
            if not self._holders[page]:
                raise RuntimeError(f"page {page} was released twice")
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                self._evictable[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Put a full page into the prefix cache."""
        if self._caching and key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def flush(self) -> None:
        """Forget every prefix. Sequences keep the pages that they hold."""
        self._free += self._evictable
        self._evictable.clear()
        self._page_of.clear()
        self._key_of.clear()
