"""The order in which one model's waiting requests are sent."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush, heapreplace

from router.placement.requests import PlacementRequest
from router.scheduler.shares import Arrears, Share

MOST_IDLE_TENANTS = 4096

Group = Hashable
"""Requests of one group can use the same workers."""


@dataclass(slots=True, eq=False)
class Waiter:
    """A request that waits."""

    ticket: int
    request: PlacementRequest
    share: Share
    tokens: int
    """Its uncached tokens, as they were estimated on its arrival."""
    is_gone: bool = False
    group: Group = None


@dataclass(slots=True, eq=False)
class _Heap:
    """One tenant's waiters of one group. One that has left stays until it comes to the top."""

    entries: list[tuple[int, float, int, Waiter]] = field(default_factory=list)
    count: int = 0


@dataclass(slots=True, eq=False)
class _Tenant:
    used: float
    """The tokens that it has been sent, divided by its weight."""
    heaps: dict[Group, _Heap] = field(default_factory=dict)

    def first(self, blocked: Collection[Group]) -> Waiter | None:
        best = None
        for group, heap in self.heaps.items():
            if group not in blocked:
                while heap.entries[0][-1].is_gone:
                    heappop(heap.entries)
                if best is None or heap.entries[0] < best:
                    best = heap.entries[0]
        return best[-1] if best else None

    def remove(self, waiter: Waiter) -> None:
        heap, waiter.is_gone = self.heaps[waiter.group], True
        heap.count -= 1
        if not heap.count:
            del self.heaps[waiter.group]
        elif len(heap.entries) > 2 * heap.count:
            heap.entries = [entry for entry in heap.entries if not entry[-1].is_gone]
            heapify(heap.entries)


class _Level:
    """The tenants of one priority. The one that has used least goes next."""

    def __init__(self) -> None:
        self.count = 0
        self._clock = 0.0  # the usage of the tenants that are being served
        self._credit = 0.0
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
        if (heap := tenant.heaps.get(waiter.group)) is None:
            heap = tenant.heaps[waiter.group] = _Heap()
        heappush(heap.entries, (-waiter.share.priority, rank, waiter.ticket, waiter))
        heap.count += 1
        self.count += 1
        self._credit = credit

    def first(self, blocked: Collection[Group]) -> Waiter | None:
        while not (tenant := self._active[self._heap[0][2]]).heaps:
            self._retire(heappop(self._heap)[2])
        if waiter := tenant.first(blocked):
            return waiter
        self._heap.sort()  # a sorted list is still a heap
        return next(filter(None, (self._active[e[2]].first(blocked) for e in self._heap)), None)

    def charge(self, share: Share, tokens: int) -> None:
        """Charge the tenant whose request `first` has just given."""
        tenant = self._active[share.name]
        self._clock = max(self._clock, tenant.used)
        # A tenant that was passed while its own workers were busy is owed no more than an idle one.
        least = self._clock - self._credit / share.weight
        tenant.used = max(tenant.used, least) + tokens / share.weight
        entry = tenant.used, next(self._turns), share.name
        if self._heap[0][2] == share.name:
            heapreplace(self._heap, entry)
        else:
            self._heap = sorted(entry if old[2] == share.name else old for old in self._heap)

    def remove(self, waiter: Waiter) -> None:
        self._active[waiter.share.name].remove(waiter)
        self.count -= 1
        if not self.count or len(self._heap) > 2 * self.count + 64:
            for name in [name for name, each in self._active.items() if not each.heaps]:
                self._retire(name)
            self._heap = [entry for entry in self._heap if entry[2] in self._active]
            heapify(self._heap)

    def _retire(self, name: str) -> None:
        """Its usage is remembered, so that emptying its queue earns a tenant nothing."""
        self._idle[name] = self._active.pop(name).used
        if len(self._idle) > MOST_IDLE_TENANTS:
            self._idle.popitem(last=False)


class FairQueue:
    """Tenants go by level and weighted usage, and a tenant's requests by priority and rank.

    Each operation takes a time that is logarithmic in the number of waiters. Passing over a
    blocked group takes one that is linear in the number of tenants.
    """

    def __init__(self) -> None:
        self.count = self.tokens = 0
        self.groups: Counter[Group] = Counter()
        self._levels: dict[int, _Level] = {}
        self._waiting: list[int] = []  # the priorities that have waiters, the highest first
        self._arrears = Arrears()

    def add(self, waiter: Waiter, rank: float, credit: float) -> None:
        """A lower rank goes first. A tenant that was idle is owed at most `credit` tokens."""
        priority = waiter.share.level
        if (level := self._levels.get(priority)) is None:
            level = self._levels[priority] = _Level()
        if not level.count:
            self._waiting = sorted([*self._waiting, priority], reverse=True)
        level.add(waiter, rank, credit)
        self.count += 1
        self.tokens += waiter.tokens
        self.groups[waiter.group] += 1

    def first(self, blocked: Collection[Group] = ()) -> Waiter | None:
        """The request that is to go next, among those whose group is not blocked."""
        for lower in self._waiting[1:]:
            waiter = self._levels[lower].first(blocked)
            if waiter and self._arrears.covers(lower, waiter.tokens):
                return waiter
        for priority in self._waiting:
            if waiter := self._levels[priority].first(blocked):
                return waiter
        return None

    def serve(self, waiter: Waiter, tokens: int) -> None:
        """Take out the request that `first` gave, and charge its tenant for so many tokens."""
        self._arrears.served(waiter.share.level, tokens, self._waiting)
        self._levels[waiter.share.level].charge(waiter.share, tokens)
        self.remove(waiter)

    def remove(self, waiter: Waiter) -> None:
        level = self._levels[waiter.share.level]
        level.remove(waiter)
        if not level.count:
            self._waiting.remove(waiter.share.level)
            self._arrears.forget(waiter.share.level)
        self.count -= 1
        self.tokens -= waiter.tokens
        self.groups[waiter.group] -= 1
        if not self.groups[waiter.group]:
            del self.groups[waiter.group]
