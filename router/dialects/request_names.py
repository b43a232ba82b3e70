"""Which of the clients' own names for their requests an SGLang engine may be given."""

import heapq
import re
from bisect import bisect_left, insort

EARLY_ABORT_S = 35.0
"""The engine keeps an abort for an unknown name for 30 s, and applies it to the next request."""
AFTER_STREAM_S = 4.0
"""The engine aborts a stream's name 2 s after its end, even if another request has it by then."""
MOST_NAMES = 2**17
MOST_CHARACTERS = 256
_ENGINES_OWN = "HEALTH_CHECK"
_START_OF_A_RANDOM_NAME = re.compile(r"[0-9a-f]{0,31}")


class RequestNames:
    """The clients' names that are in use at each engine.

    An engine aborts every request whose name starts with the one given, also when a client hangs
    up. So a name is granted only if it neither starts, nor starts with, any other there.
    """

    def __init__(self) -> None:
        self._taken: list[tuple[str, str]] = []  # the worker's id and the name, sorted
        self._held: list[tuple[float, str, str]] = []  # a heap, by the time of release

    def claim(self, worker_id: str, name: str, now: float) -> bool:
        while self._held and self._held[0][0] <= now:
            del self._taken[bisect_left(self._taken, heapq.heappop(self._held)[1:])]
        if len(name) > MOST_CHARACTERS or len(self._taken) >= MOST_NAMES:
            return False
        if _START_OF_A_RANDOM_NAME.fullmatch(name) or _overlap(name, _ENGINES_OWN):
            return False
        # No two taken names overlap, so only a neighbour in the sorted list can.
        place = bisect_left(self._taken, (worker_id, name))
        neighbours = self._taken[max(0, place - 1) : place + 1]
        if any(worker == worker_id and _overlap(name, other) for worker, other in neighbours):
            return False
        insort(self._taken, (worker_id, name))
        return True

    def release(self, worker_id: str, name: str, at: float) -> None:
        """Free a claimed name at this time, when no abort of it can hit another request."""
        heapq.heappush(self._held, (at, worker_id, name))


def _overlap(one: str, other: str) -> bool:
    return one.startswith(other) or other.startswith(one)
