"""An edge's stand-ins for the quotas and the scheduler, which its parent holds.

A request's steps are sent without waiting for each to be granted. It waits once, for its booking,
so it costs one round trip, and still no worker sees a request that the parent has not let in.
"""

import asyncio
import itertools
from collections.abc import Sequence

from pdcore.errors import ApiError
from router.attempt.bookings import Retries
from router.failures import Failure
from router.placement.requests import Placement, PlacementRequest
from router.processes import messages as m
from router.processes.channel import Channel
from router.request.calls import Call
from router.scheduler.shares import Share
from router.server.open_calls import OpenCall, Paid
from router.tenants.table import LONGEST_NAME

GAPS_EACH = 8
"""A sweep reports the pace of at most this many streams of one decode. More would add little."""
LATE_S = 1.0
"""The parent enforces a request's deadline. If it has not done so this much later, it is stuck."""

_numbers = itertools.count(1)


class Questions:
    """The questions that the parent has yet to answer."""

    def __init__(self, channel: Channel) -> None:
        self.send = channel.send
        self._open: dict[int, tuple[asyncio.Future[m.Answer], float]] = {}
        self._loop = asyncio.get_running_loop()

    async def ask(self, message: m.Confirm | m.Book | m.BookAgain, deadline: float) -> m.Answer:
        """Raises ApiError."""
        self.send(message)
        future: asyncio.Future[m.Answer] = self._loop.create_future()
        self._open[message.question] = future, deadline
        try:
            answer = await future
        except BaseException:
            if future.done() and not future.cancelled() and not future.exception():
                self._give_back(future.result())
            else:
                self.send(m.Withdraw(message.question))
            raise
        finally:
            del self._open[message.question]
        if answer.error:
            raise answer.error.restored()
        return answer

    def answered(self, answer: m.Answer) -> None:
        if (entry := self._open.get(answer.question)) and not entry[0].done():
            entry[0].set_result(answer)
        else:
            self._give_back(answer)

    def expire(self, now: float) -> None:
        for future, deadline in self._open.values():
            if now > deadline + LATE_S and not future.done():
                message = "the router's scheduling process did not answer"
                future.set_exception(ApiError(504, "request_timeout", message, owner="router"))

    def _give_back(self, answer: m.Answer) -> None:
        if answer.placement:
            self.send(m.Release(answer.placement.id, None))


class RemoteQuotas:
    """`Quotas`, at an edge."""

    def __init__(self, questions: Questions) -> None:
        self._questions, self._send = questions, questions.send
        self._calls: dict[int, OpenCall] = {}

    def open(self, call: OpenCall, name: str) -> None:
        number = call.number = next(_numbers)
        self._calls[number] = call
        tenant, name = call.tenant.name if call.tenant else None, name[:LONGEST_NAME]
        if name:
            call.share = Share(name)  # for the log
        self._send(m.Open(number, call.id, call.trace_id, call.route, call.arrived, tenant, name))

    async def confirm(self, call: OpenCall) -> None:
        await self._questions.ask(m.Confirm(call.number, next(_numbers)), call.deadline)

    def hold(self, call: OpenCall, size: int) -> None:
        self._send(m.Hold(call.number, size))

    def pay(self, call: OpenCall, paid: Paid) -> None:
        self._send(m.Pay(call.number, paid, call.share.priority))

    def enter(self, call: OpenCall, weight: int) -> bool:
        """If there is no place, the parent makes the request's booking wait for one."""
        self._send(m.Enter(call.number, call.model, call.rid, weight))
        return True

    async def wait(self, call: OpenCall, weight: int) -> None:
        await self.confirm(call)

    def leave(self, call: OpenCall) -> None:
        self._send(m.Leave(call.number, call.is_answered))

    def pass_over(self, call: OpenCall, status: int) -> None:
        self._send(m.PassOver(call.number, call.alias.name if call.alias else "", status))

    def close(self, call: OpenCall, status: int, owner: str, now: float) -> None:
        self._calls.pop(call.number, None)
        alias, seconds = call.alias.name if call.alias else "", now - call.arrived
        usage = call.usage() if call.tenant or call.alias else None
        self._send(
            m.Close(call.number, call.route, call.model, alias, status, owner, seconds, usage)
        )

    def ended(self, message: m.End) -> None:
        if call := self._calls.get(message.call):
            call.end(message.error.restored())


class RemoteBookings:
    """`Bookings`, at an edge."""

    def __init__(self, questions: Questions, channel: Channel) -> None:
        self._questions, self._channel, self._send = questions, channel, channel.send
        self._computing: set[int] = set()  # the bookings whose prefill has not been reported

    async def book(self, call: Call, request: PlacementRequest) -> Placement:
        return await self.ask(m.Book(call.number, next(_numbers), request), call)

    async def ask(self, question: m.Book | m.BookAgain, call: Call) -> Placement:
        booking = (await self._questions.ask(question, call.deadline)).placement
        assert booking is not None
        self._computing.add(booking.id)
        return booking

    def retries(self, call: Call, is_heavy: bool) -> Retries:
        return _RemoteRetries(self, self._channel, call, is_heavy)

    def prefilled(self, booking: Placement, now: float) -> None:
        if booking.id in self._computing:
            self._computing.remove(booking.id)
            self._send(m.Prefilled(booking.id))

    def release(self, booking: Placement, made: int | None) -> None:
        self._computing.discard(booking.id)
        self._send(m.Release(booking.id, made))

    def sweep(self, gaps: Sequence[tuple[Placement, float]], now: float) -> None:
        self._questions.expire(now)
        by_decode: dict[str, list[tuple[int, float]]] = {}
        for booking, gap_s in gaps:
            by_decode.setdefault(booking.decode_id, []).append((booking.id, gap_s))
        if gaps and not self._channel.is_backed_up:
            self._send(m.Decoded([gap for each in by_decode.values() for gap in each[-GAPS_EACH:]]))

    def cut_short(self, error: ApiError) -> None:
        """The parent ends the waits itself."""


class _RemoteRetries:
    def __init__(
        self, bookings: RemoteBookings, channel: Channel, call: Call, is_heavy: bool
    ) -> None:
        self._bookings, self._send, self._call = bookings, channel.send, call
        self._number, self._is_heavy = next(_numbers), is_heavy

    async def book(
        self, request: PlacementRequest, last: Placement, failed: Failure, can_repeat: bool
    ) -> Placement:
        call = self._call
        question = m.BookAgain(
            call=call.number,
            question=next(_numbers),
            request=request,
            retries=self._number,
            is_heavy=self._is_heavy,
            last=last,
            room=call.room,
            failed=m.Failed.of(failed),
            can_repeat=can_repeat,
        )
        return await self._bookings.ask(question, call)

    def succeeded(self) -> None:
        self._send(m.Settle(self._number, True))

    def close(self) -> None:
        self._send(m.Settle(self._number, False))
