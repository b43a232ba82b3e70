"""Shares a worker among requests, so that one with many samples cannot keep the others waiting.

A request may fill an idle worker with its samples. Suppose that another request then waits to run
its k-th sample. Every request's samples after its first k are called the surplus.

- If the surplus takes half of the worker or more, the waiting sample goes ahead of it in the queue,
  and preempts it if there is no room.
- If it takes less, it is not preempted, and gets every second admission. So it never starves.

Requests with one sample each have no surplus, and are served in the order of their arrival.

All of that holds among the waiting sequences of the highest priority, which go before the others.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from workers.engine.pages import PagePool
from workers.engine.sequence import Sequence

GROWTH_TOKENS = 256
"""A decode leg cannot be preempted, so it leaves running sequences room for this many tokens."""
PROMPT_TOKENS_PER_GROWTH = 16
"""A long prompt's leg waits longer, so it leaves one more token for each this many of its own."""
MOST_OVERTAKES = 8
"""After this many admissions out of order, priorities are ignored until one is in order."""


def pages_soon(sequence: Sequence, pool: PagePool, tokens: int = GROWTH_TOKENS) -> int:
    """How many pages a sequence will hold after at most `tokens` more tokens."""
    ahead = min(sequence.job.max_tokens - sequence.generated, tokens)
    return pool.pages_for(len(sequence.tokens) + ahead)


def least_served(sequences: Iterable[Sequence]) -> Sequence | None:
    """The earliest of the sequences that have the fewest samples of their request before them."""
    return min(sequences, key=lambda sequence: sequence.ordinal, default=None)


@dataclass(slots=True)
class _SampleCounts:
    live: int = 0
    arrived: int = 0


class Shares:
    """Orders admissions. It groups samples by `request_id`, since a router sends each by itself."""

    def __init__(self, pool: PagePool, max_running: int, holding: Collection[Sequence]) -> None:
        self._pool, self._max_running, self._holding = pool, max_running, holding
        self._requests: dict[str, _SampleCounts] = {}
        self._siblings = 0
        """How many live sequences there are beyond one for each request."""
        self._may_overtake = False
        self._overtakes = self._with_priority = 0

    def add(self, sequence: Sequence) -> None:
        self._with_priority += sequence.job.priority != 0
        if name := sequence.job.request_id:
            request = self._requests.setdefault(name, _SampleCounts())
            self._siblings += request.live > 0
            sequence.ordinal = request.arrived
            request.live += 1
            request.arrived += 1

    def remove(self, sequence: Sequence) -> None:
        self._with_priority -= sequence.job.priority != 0
        if name := sequence.job.request_id:
            self._requests[name].live -= 1
            if self._requests[name].live:
                self._siblings -= 1
            else:
                del self._requests[name]

    def most_urgent(self, waiting: Collection[Sequence]) -> Collection[Sequence]:
        """The sequences of the highest priority, or all if the oldest has been passed too often."""
        if not self._with_priority or self._overtakes >= MOST_OVERTAKES:
            return waiting
        highest = max((sequence.job.priority for sequence in waiting), default=0)
        return [sequence for sequence in waiting if sequence.job.priority == highest]

    def choose(self, queue: Collection[Sequence]) -> Sequence:
        """The sequence to admit next. No other may take the pages that it waits for."""
        head = next(iter(queue := self.most_urgent(queue)))
        if head.ordinal == 0 or (fairest := least_served(queue) or head) is head:
            return head
        # The head is counted too, or it would be admitted only to be preempted again.
        self._may_overtake |= bool(
            self._surplus([*self._holding, head], self._running_with(fairest))
        )
        return fairest if self._may_overtake else head

    def admitted(self, in_order: bool) -> None:
        """After an admission from the head of the queue, the next one may overtake."""
        self._may_overtake = in_order
        self._overtakes = 0 if in_order else self._overtakes + 1

    def surplus(self, waiting: Sequence | None = None) -> list[Sequence]:
        """The sequences that must give way to `waiting`, or without it to any running sequence.

        The last of them is the first to be preempted.
        """
        if not self._siblings:
            return []
        return self._surplus(self._holding, self._running_with(waiting) if waiting else 1)

    def _running_with(self, waiting: Sequence) -> int:
        """How many samples a request would have running with this one."""
        name = waiting.job.request_id
        return 1 + sum(s.job.request_id == name for s in self._holding) if name else 1

    def _surplus(self, sequences: Iterable[Sequence], kept: int) -> list[Sequence]:
        """Each request's samples after its first `kept`, if they take at least half the worker."""
        seen: Counter[str] = Counter()
        places: dict[Sequence, int] = {}
        for sequence in sequences:
            if name := sequence.job.request_id:
                seen[name] += 1
                if seen[name] > kept:
                    places[sequence] = seen[name]
        pages = sum(pages_soon(sequence, self._pool) for sequence in places)
        if 2 * len(places) < self._max_running and 2 * pages < self._pool.size:
            return []
        return sorted(places, key=places.__getitem__)
