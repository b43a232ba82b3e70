"""Admission bounds the running requests, their rate, the queue and the bytes of their bodies."""

import asyncio
import sys
from time import monotonic

from pdcore.errors import ApiError


def overloaded(why: str) -> ApiError:
    message = f"the router is overloaded: {why}"
    return ApiError(429, "overloaded", message, owner="router", headers={"Retry-After": "1"})


class Admission:
    """First come, first served. A request that is split weighs as much as its samples."""

    def __init__(
        self, most_running: int, most_waiting: int, most_bytes: int, per_second: float | None
    ) -> None:
        self.running = 0
        self._most_running, self._most_waiting = most_running, most_waiting
        self._held, self._most_bytes = 0, most_bytes
        self._per_second = per_second
        self._credit, self._credited_at = max(1.0, per_second or 0), monotonic()
        self._queue: dict[asyncio.Future[None], int] = {}
        self._timer: asyncio.TimerHandle | None = None

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def hold(self, size: int, own: int = 0) -> None:
        """Count received bytes, not Content-Length, which a client can claim at no cost.

        `own` is what the same body holds already. A body that is alone is never refused.
        """
        if self._held > own and self._held + size > self._most_bytes:
            raise overloaded(f"it holds its limit of {self._most_bytes} bytes of requests")
        self._held += size

    def let_go(self, size: int) -> None:
        self._held -= size

    def enter(self, weight: int) -> bool:
        """Take a place if there is one and nobody waits. `leave` gives it back."""
        return not self._queue and self._take(weight)

    async def wait(self, weight: int, timeout: float) -> None:
        """Take a place in turn, or raise a 429."""
        if len(self._queue) >= self._most_waiting:
            raise overloaded(f"its queue of {self._most_waiting} requests is full")
        turn = asyncio.get_running_loop().create_future()
        self._queue[turn] = weight
        try:
            async with asyncio.timeout(timeout):
                await turn
        except (TimeoutError, asyncio.CancelledError) as error:
            given = self._queue.pop(turn, None) is None and not turn.cancelled()
            self.leave(weight if given else 0)
            if isinstance(error, TimeoutError):
                raise overloaded(f"the request waited in its queue for {timeout:g} s") from None
            raise

    def leave(self, weight: int) -> None:
        self.running -= weight
        while self._queue:
            turn, weight = next(iter(self._queue.items()))
            if not turn.cancelled():
                if not self._take(weight):
                    return
                turn.set_result(None)
            del self._queue[turn]

    def empty_queue(self) -> None:
        """Release all waiters at shutdown, so that each gets a 503."""
        self._most_running, self._per_second = sys.maxsize, None
        self.leave(0)

    def _take(self, weight: int) -> bool:
        if self.running and self.running + weight > self._most_running:
            return False
        if self._per_second and not self._spend(self._per_second):
            return False
        self.running += weight
        return True

    def _spend(self, per_second: float) -> bool:
        now = monotonic()
        earned = (now - self._credited_at) * per_second
        self._credit, self._credited_at = min(max(1.0, per_second), self._credit + earned), now
        if self._credit >= 1:
            self._credit -= 1
            return True
        if self._timer:
            self._timer.cancel()
        delay = max(0.001, (1 - self._credit) / per_second)
        self._timer = asyncio.get_running_loop().call_later(delay, self.leave, 0)
        return False
