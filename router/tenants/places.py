"""Who gets the router's next running place, and who is refused first when it is full."""

import sys
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from router.scheduler.shares import Arrears, Share

T = TypeVar("T", bound=Hashable)


class Holdings:
    """How much of one thing each tenant holds. Requests with no tenant count as one, named ""."""

    def __init__(self) -> None:
        self.total = self._named = 0
        self._held: dict[str, tuple[int, float]] = {}  # by name: the amount, and the weight

    def add(self, share: Share, amount: int) -> None:
        """A negative amount is given back."""
        self.total += amount
        if share.name:
            self._named += amount
            if held := self._held.pop(share.name, (0,))[0] + amount:
                self._held[share.name] = held, share.weight

    def load(self, share: Share, more: int = 0) -> float:
        """What a tenant holds for each unit of its weight."""
        held = self._held.get(share.name, (0,))[0] if share.name else self.total - self._named
        return (held + more) / share.weight

    def further_over(self, share: Share, more: int) -> list[str]:
        """The tenants with a higher load than this one would have with `more`, highest first."""
        loads = {name: held / weight for name, (held, weight) in self._held.items()}
        loads[""], own = self.total - self._named, self.load(share, more)
        over = (name for name, load in loads.items() if load > own and name != share.name)
        return sorted(over, key=loads.__getitem__, reverse=True)


class Places(Generic[T]):
    """The running places, the rate at which they are given out, and the queue for them.

    A free place goes to the highest priority, and then to the tenant that runs least for its
    weight. Lower priorities that wait get one place in 20. One tenant's requests go by their own
    priority, and then in the order of their arrival.
    """

    def __init__(self, most_running: int, per_second: float | None, now: float) -> None:
        self.running, self.queued = Holdings(), 0
        self._claimed = Holdings()  # running or waiting
        self._most_running, self._per_second = most_running, per_second
        self._credit, self._credited_at = max(1.0, per_second or 0), now
        self._lanes: dict[Share, OrderedDict[T, int]] = {}  # least recently served first
        self._arrears = Arrears()

    def enter(self, share: Share, samples: int, now: float) -> bool:
        """Take a place if there is one and nobody waits."""
        if self.queued or not self._take(share, samples, now):
            return False
        self._claimed.add(share, samples)
        return True

    def leave(self, share: Share, samples: int) -> None:
        self.running.add(share, -samples)
        self._claimed.add(share, -samples)

    def join(self, waiter: T, share: Share, samples: int) -> None:
        self._lanes.setdefault(share, OrderedDict())[waiter] = samples
        self._claimed.add(share, samples)
        self.queued += 1

    def withdraw(self, waiter: T, share: Share) -> None:
        """Leave the queue without a place."""
        self._claimed.add(share, -self._dequeue(waiter, share))

    def next(self, now: float) -> T | None:
        """Give a place to the waiter whose turn it is. None may pass one that does not fit."""
        if not self._lanes:
            return None
        levels = {share.level for share in self._lanes}
        share = self._first(max(levels))
        for lower in sorted(levels, reverse=True)[1:]:
            lane = self._first(lower)
            if self._arrears.covers(lower, next(iter(self._lanes[lane].values()))):
                share = lane
                break
        waiter, samples = next(iter(self._lanes[share].items()))
        if not self._take(share, samples, now):
            return None
        self._arrears.served(share.level, samples, levels)
        for lane in [lane for lane in self._lanes if lane.name == share.name]:
            self._lanes[lane] = self._lanes.pop(lane)
        self._dequeue(waiter, share)
        return waiter

    def further_over(self, share: Share, samples: int) -> list[str]:
        """The tenants that must be refused before this request is, in that order."""
        return self._claimed.further_over(share, samples)

    def withdraw_last(self, name: str) -> T | None:
        """Take out of the queue the request of this tenant that would be served last."""
        shares = (share for share in self._lanes if share.name == name)
        if (share := min(shares, key=lambda share: share.priority, default=None)) is None:
            return None
        self.withdraw(waiter := next(reversed(self._lanes[share])), share)
        return waiter

    def credit_in(self, now: float) -> float:
        """The seconds until the rate allows another request."""
        return max(0.0, 1 - self._credit_at(now)) / self._per_second if self._per_second else 0.0

    def lift_limits(self) -> None:
        self._most_running, self._per_second = sys.maxsize, None

    def _first(self, level: int) -> Share:
        """The lane that is next among those of one level."""
        lanes = [share for share in self._lanes if share.level == level]
        name = min(lanes, key=self.running.load).name
        return max((lane for lane in lanes if lane.name == name), key=lambda lane: lane.priority)

    def _take(self, share: Share, samples: int, now: float) -> bool:
        running = self.running.total
        if running and running + samples > self._most_running:
            return False
        if self._per_second:
            if (credit := self._credit_at(now)) < 1:
                return False
            self._credit, self._credited_at = credit - 1, now
        self.running.add(share, samples)
        return True

    def _credit_at(self, now: float) -> float:
        rate = self._per_second or 0
        return min(max(1.0, rate), self._credit + (now - self._credited_at) * rate)

    def _dequeue(self, waiter: T, share: Share) -> int:
        samples = self._lanes[share].pop(waiter)
        self.queued -= 1
        if not self._lanes[share]:
            del self._lanes[share]
            if not any(lane.level == share.level for lane in self._lanes):
                self._arrears.forget(share.level)
        return samples
