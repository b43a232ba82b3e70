"""The order in which one model's waiting requests are sent."""

import itertools
from collections import OrderedDict
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush, heapreplace

from router.placement.requests import PlacementRequest
from router.scheduler.shares import Share

MOST_IDLE_TENANTS = 4096
PASSED_OVER = 19
"""After this many requests of a higher priority in a row, one of a lower priority is sent."""


@dataclass(slots=True, eq=False)
class Waiter:
    """A request that waits."""

    ticket: int
    request: PlacementRequest
    share: Share
    tokens: int
    """Its uncached tokens, as they were estimated on its arrival."""
    is_gone: bool = False


@dataclass(slots=True, eq=False)
class _Tenant:
    used: float
    """The tokens that it has been sent, divided by its weight."""
    waiters: list[tuple[float, int, Waiter]] = field(default_factory=list)
    """A heap by rank. One that has left stays until it comes to the top."""
    count: int = 0


class _Level:
    """The tenants of one priority. The one that has used least goes next."""

    def __init__(self) -> None:
        self.count = 0
        self._clock = 0.0  # the usage of the tenants that are being served
        self._active: dict[str, _Tenant] = {}
        self._heap: list[tuple[float, int, str]] = []  # one entry for each active tenant
        self._idle: OrderedDict[str, float] = OrderedDict()
        self._turns = itertools.count()

    def add(self, waiter: Waiter, rank: float, credit: float) -> None:
        name = waiter.share.name
        if (tenant := self._active.get(name)) is None:
            least = self._clock - credit / waiter.share.weight
            tenant = self._active[name] = _Tenant(max(self._idle.pop(name, least), least))
            heappush(self._heap, (tenant.used, next(self._turns), name))
        heappush(tenant.waiters, (rank, waiter.ticket, waiter))
        tenant.count += 1
        self.count += 1

    def first(self) -> Waiter:
        while not (tenant := self._active[self._heap[0][2]]).count:
            self._retire(heappop(self._heap)[2])
        while tenant.waiters[0][2].is_gone:
            heappop(tenant.waiters)
        return tenant.waiters[0][2]

    def charge(self, share: Share, tokens: int) -> None:
        """Charge the tenant whose request `first` has just given."""
        tenant = self._active[share.name]
        self._clock = max(self._clock, tenant.used)
        tenant.used += tokens / share.weight
        heapreplace(self._heap, (tenant.used, next(self._turns), share.name))

    def remove(self, waiter: Waiter) -> None:
        tenant, waiter.is_gone = self._active[waiter.share.name], True
        tenant.count -= 1
        self.count -= 1
        if len(tenant.waiters) > 2 * tenant.count:
            tenant.waiters = [entry for entry in tenant.waiters if not entry[2].is_gone]
            heapify(tenant.waiters)
        if not self.count or len(self._heap) > 2 * self.count + 64:
            for name in [name for name, each in self._active.items() if not each.count]:
                self._retire(name)
            self._heap = [entry for entry in self._heap if entry[2] in self._active]
            heapify(self._heap)

    def _retire(self, name: str) -> None:
        """Its usage is remembered, so that emptying its queue earns a tenant nothing."""
        self._idle[name] = self._active.pop(name).used
        if len(self._idle) > MOST_IDLE_TENANTS:
            self._idle.popitem(last=False)


class FairQueue:
    """Tenants go by priority and then by weighted usage, and a tenant's requests go by rank.

    Each operation takes a time that is logarithmic in the number of waiters.
    """

    def __init__(self) -> None:
        self.count = self.tokens = 0
        self._levels: dict[int, _Level] = {}
        self._waiting: list[int] = []  # the priorities that have waiters, the highest first
        self._streak = self._exceptions = 0

    def add(self, waiter: Waiter, rank: float, credit: float) -> None:
        """A lower rank goes first. A tenant that was idle is owed at most `credit` tokens."""
        priority = waiter.share.priority
        if (level := self._levels.get(priority)) is None:
            level = self._levels[priority] = _Level()
        if not level.count:
            self._waiting = sorted([*self._waiting, priority], reverse=True)
        level.add(waiter, rank, credit)
        self.count += 1
        self.tokens += waiter.tokens

    def first(self) -> Waiter:
        """The request that is to go next. The queue must not be empty."""
        waiting, index = self._waiting, 0
        if self._streak >= PASSED_OVER and len(waiting) > 1:
            index = 1 + self._exceptions % (len(waiting) - 1)
        return self._levels[waiting[index]].first()

    def serve(self, waiter: Waiter, tokens: int) -> None:
        """Take out the request that `first` gave, and charge its tenant for so many tokens."""
        priority = waiter.share.priority
        if priority != self._waiting[0]:
            self._streak, self._exceptions = 0, self._exceptions + 1
        else:
            self._streak = self._streak + 1 if len(self._waiting) > 1 else 0
        self._levels[priority].charge(waiter.share, tokens)
        self.remove(waiter)

    def remove(self, waiter: Waiter) -> None:
        level = self._levels[waiter.share.priority]
        level.remove(waiter)
        if not level.count:
            self._waiting.remove(waiter.share.priority)
        self.count -= 1
        self.tokens -= waiter.tokens
