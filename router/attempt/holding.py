"""Connects the scheduler to the event loop: a future for each waiting request, and one timer."""

import asyncio
import math
from time import monotonic

from pdcore.errors import ApiError
from router.placement.placer import Placer
from router.placement.requests import Placement
from router.scheduler.scheduler import Scheduler

SHORTEST_TIMER_S = 0.001


class Holding:
    """The requests that the scheduler has given tickets."""

    def __init__(self, scheduler: Scheduler, placer: Placer) -> None:
        self._scheduler, self._placer = scheduler, placer
        self._turns: dict[int, asyncio.Future[Placement | None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at, self._is_due = math.inf, False

    async def wait(self, ticket: int, timeout_s: float) -> Placement | None:
        """None if the request was let go with no placement. Raises TimeoutError."""
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[Placement | None] = loop.create_future()
        self._turns[ticket] = turn
        deadline = loop.call_later(timeout_s, _expire, turn)  # far cheaper than asyncio.timeout
        try:
            self.advance()
            return await turn
        except BaseException:
            self._scheduler.cancel(ticket)
            was_granted = turn.done() and not turn.cancelled() and not turn.exception()
            if was_granted and (booking := turn.result()):
                self._placer.release(booking)
            raise
        finally:
            deadline.cancel()
            del self._turns[ticket]

    def advance(self) -> None:
        """Call this after anything that may make room. Events in one turn share a decision."""
        if self._scheduler.waiting and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._decide)

    def _decide(self) -> None:
        scheduler, now, self._is_due = self._scheduler, monotonic(), False
        for ticket, booking in scheduler.decide(now):
            if not (turn := self._turns[ticket]).done():
                turn.set_result(booking)
            elif booking:  # its wait has just ended, and its task has not run since
                self._placer.release(booking)
        if scheduler.wake_at < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at, delay = scheduler.wake_at, scheduler.wake_at - now
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(max(delay, SHORTEST_TIMER_S), self._on_timer)

    def let_all_go(self) -> None:
        for ticket, turn in self._turns.items():
            self._scheduler.cancel(ticket)
            if not turn.done():
                turn.set_result(None)

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self._decide()


def _expire(turn: asyncio.Future[Placement | None]) -> None:
    if not turn.done():
        turn.set_exception(TimeoutError())


def waited_too_long(model: str, limit_s: float, is_whole: bool) -> ApiError:
    """`is_whole` says that the limit is the whole request's, and not the first token's."""
    code = "request_timeout" if is_whole else "first_token_timeout"
    message = f"the workers of {model} were busy with other requests for all of {limit_s:g} s"
    return ApiError(504, code, message, owner="router")
