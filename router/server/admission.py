"""Admission bounds the running requests, their rate, the queue and the bytes of their bodies."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Literal

from pdcore.errors import ApiError
from router.scheduler.shares import ANYONE, Share
from router.tenants.places import Holdings, Places

Resource = Literal["places", "bytes"]


def overloaded(why: str) -> ApiError:
    message = f"the router is overloaded: {why}"
    return ApiError(429, "overloaded", message, owner="router", headers={"Retry-After": "1"})


def over_share() -> ApiError:
    return overloaded("it is full, and this tenant is furthest over its share")


class Admission:
    """Makes requests wait as `Places` decides. A request's `weight` is its number of samples.

    When there is no room for a request, it replaces one whose tenant is further over its share.
    Only a request that has not reached a worker is replaced.
    """

    def __init__(
        self, most_running: int, most_waiting: int, most_bytes: int, per_second: float | None
    ) -> None:
        self.evict: Callable[[str, Resource], bool] = lambda name, resource: False
        """Ends one unsent request of this tenant that holds the resource, if there is one."""
        self._places: Places[asyncio.Future[bool]] = Places(most_running, per_second, monotonic())
        self._most_waiting = most_waiting
        self._bytes, self._most_bytes = Holdings(), most_bytes
        self._timer: asyncio.TimerHandle | None = None

    @property
    def running(self) -> int:
        return self._places.running.total

    @property
    def waiting(self) -> int:
        return self._places.queued

    @property
    def is_queue_full(self) -> bool:
        return self.waiting >= self._most_waiting

    def hold(self, size: int, own: int = 0, share: Share = ANYONE) -> None:
        """Count received bytes, not Content-Length, which a client can claim at no cost.

        `own` is what the same body holds already. A body that is alone is never refused.
        """
        held = self._bytes
        while held.total > own and held.total + size > self._most_bytes:
            if not any(self.evict(name, "bytes") for name in held.further_over(share, size)):
                raise overloaded(f"it holds its limit of {self._most_bytes} bytes of requests")
        held.add(share, size)

    def let_go(self, size: int, share: Share = ANYONE) -> None:
        self._bytes.add(share, -size)

    def enter(self, weight: int, share: Share = ANYONE) -> bool:
        """Take a place if there is one and nobody waits. `leave` gives it back."""
        return self._places.enter(share, weight, monotonic())

    async def wait(self, weight: int, timeout: float, share: Share = ANYONE) -> None:
        """Take a place in turn, or raise a 429."""
        if self.is_queue_full and not self._make_room(share, weight):
            raise overloaded(f"its queue of {self._most_waiting} requests is full")
        turn: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._places.join(turn, share, weight)
        self._serve_queue()
        try:
            async with asyncio.timeout(timeout):
                await asyncio.shield(turn)  # so that `turn` is done only once it has left the queue
        except (TimeoutError, asyncio.CancelledError) as error:
            if not turn.done():
                self._places.withdraw(turn, share)
            self.leave(weight if turn.done() and turn.result() else 0, share)
            if isinstance(error, TimeoutError):
                raise overloaded(f"the request waited in its queue for {timeout:g} s") from None
            raise
        if not turn.result():
            raise over_share()

    def leave(self, weight: int, share: Share = ANYONE) -> None:
        self._places.leave(share, weight)
        if self._places.queued:
            self._serve_queue()

    def empty_queue(self) -> None:
        """Release all waiters at shutdown, so that each gets a 503."""
        self._places.lift_limits()
        self._serve_queue()

    def _make_room(self, share: Share, weight: int) -> bool:
        for name in self._places.further_over(share, weight):
            if turn := self._places.withdraw_last(name):
                turn.set_result(False)
                return True
            if self.evict(name, "places"):
                return True
        return False

    def _serve_queue(self) -> None:
        now = monotonic()
        while turn := self._places.next(now):
            turn.set_result(True)
        if self._timer:
            self._timer.cancel()
        if self.waiting and (delay := self._places.credit_in(now)):
            self._timer = asyncio.get_running_loop().call_later(delay + 0.001, self._serve_queue)
