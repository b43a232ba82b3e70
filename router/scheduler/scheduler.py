"""Late binding: a request waits in the router until a worker is about to need a prompt."""

import itertools
import math
from typing import NamedTuple

from router.placement.placer import Placer
from router.placement.requests import Placement, PlacementRequest
from router.placement.targets import Pool, Target
from router.scheduler.fair_queue import FairQueue, Group, Waiter
from router.scheduler.gate import wait_for_room
from router.scheduler.reach import STALL_PATIENCE_S, not_backed_up, usable_targets
from router.scheduler.shares import Share

AGEING = 5.0
"""A request is ranked as if it had arrived later by this many times its own prefill's time. So
short prompts pass a long one, but only those that arrive within that time of it."""


class Decision(NamedTuple):
    """The end of a request's wait."""

    ticket: int
    placement: Placement | None
    """None if no worker can serve it any longer."""


class Scheduler:
    """Call `decide` after any event that may make room, and at `wake_at`, while `waiting` is not 0.

    Such events are a `submit` that gave a ticket, the end of a prefill or a booking, and a change
    of workers. Retries and resumes have had their turn, and go straight to the placer.
    """

    def __init__(self, placer: Placer, holds: bool = True) -> None:
        self._placer, self._holds = placer, holds
        self._queues: dict[str, FairQueue] = {}  # by base model, whose adapters share its workers
        self._waiters: dict[int, tuple[FairQueue, Waiter]] = {}
        self._tickets = itertools.count(1)
        self.waiting = 0
        self.wake_at = math.inf

    def submit(
        self, request: PlacementRequest, share: Share, arrived: float, now: float
    ) -> Placement | int | None:
        """A placement, or the ticket under which the request waits. None if no worker can serve."""
        placer = self._placer
        pool = placer.fleet.pools.get(request.model)
        if not (self._holds and pool and request.task == "generate"):
            return placer.place(request, now)
        base = pool.base
        queue = self._queues.get(base.name)
        is_first = not (queue and queue.count)
        targets = usable_targets(placer.fleet, pool, request, now)
        if is_first and not _wait(pool, targets, request, request.prompt.tokens, 0, now):
            return placer.place(request, now)
        if placer.needs_no_prefill(pool, request, now):
            return placer.place(request, now)
        if queue is None:
            queue = self._queues[base.name] = FairQueue()
        waiter = Waiter(next(self._tickets), request, share, placer.least_uncached(pool, request))
        if len(targets) < len(base.computers):
            waiter.group = frozenset(targets)
        rank = arrived + (AGEING * waiter.tokens / base.rate if base.rate else 0)
        queue.add(waiter, rank, credit=len(base.computers) * base.timing.typical)
        self._waiters[waiter.ticket] = queue, waiter
        self.waiting += 1
        return waiter.ticket

    def cancel(self, ticket: int) -> None:
        """A ticket that no longer waits is ignored."""
        if entry := self._waiters.pop(ticket, None):
            entry[0].remove(entry[1])
            self.waiting -= 1

    def decide(self, now: float, most: int = 256) -> list[Decision]:
        """Place the requests that are due. After about `most` of a model, `wake_at` is now."""
        decisions: list[Decision] = []
        self.wake_at, pools = math.inf, self._placer.fleet.pools
        for name, queue in list(self._queues.items()):
            if queue.count:
                wait = self._serve(queue, pools.get(name), now, most, decisions)
                self.wake_at = min(self.wake_at, now + wait)
            elif name not in pools:
                del self._queues[name]
        return decisions

    def held(self) -> dict[str, int]:
        """How many requests wait, by model."""
        return {name: queue.count for name, queue in self._queues.items()}

    def held_tokens(self) -> dict[str, int]:
        """The uncached tokens of the requests that wait, by model."""
        return {name: queue.tokens for name, queue in self._queues.items()}

    def _serve(
        self, queue: FairQueue, pool: Pool | None, now: float, most: int, decisions: list[Decision]
    ) -> float:
        """Returns the seconds until the queue is to be looked at again.

        A request that must wait keeps the targets that it can use. Later ones may use the rest.
        """
        fleet, soonest = self._placer.fleet, math.inf
        blocked: set[Group] = set()
        kept: set[Target] = set()
        for _ in range(most + len(queue.groups)):
            if (waiter := queue.first(blocked)) is None:
                return soonest
            if pool and (own := fleet.pools.get(waiter.request.model)):
                targets = usable_targets(fleet, own, waiter.request, now)
                free = [target for target in targets if target not in kept] if kept else targets
                wait, behind = math.inf, queue.tokens - waiter.tokens
                if free or not targets:
                    wait = _wait(own, free, waiter.request, waiter.tokens, behind, now)
                if wait:
                    soonest = min(soonest, wait)
                    if len(kept) + len(free) >= len(pool.computers):
                        return soonest
                    blocked.add(waiter.group)
                    kept.update(free)
                    continue
            booking = self._placer.place(waiter.request, now)
            queue.serve(waiter, booking.work if booking else 0)
            del self._waiters[waiter.ticket]
            self.waiting -= 1
            decisions.append(Decision(waiter.ticket, booking))
            if not queue.count:
                return math.inf
        return 0.0


def _wait(
    pool: Pool,
    targets: list[Target],
    request: PlacementRequest,
    tokens: int,
    behind: int,
    now: float,
) -> float:
    """Like `wait_for_room`, but only a target whose decode can take the request counts."""
    if pool.base.has_stalled and targets:
        targets = not_backed_up(pool, targets, request, now)
        if not targets:
            return STALL_PATIENCE_S
    return wait_for_room(pool.base, targets, tokens, behind, now)
