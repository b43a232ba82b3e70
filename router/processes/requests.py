"""The parent's side of an edge's requests. It applies their steps to the quotas and bookings."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from pdcore.auth import key_refusal
from pdcore.errors import ApiError
from pdcore.tasks import Tasks
from router.attempt.bookings import LocalBookings, Retries
from router.failures import internal_error
from router.metrics import Tallies
from router.placement.requests import Placement
from router.processes import messages as m
from router.server.open_calls import OpenCall, UsageReport
from router.server.quotas import LocalQuotas
from router.tenants.aliases import Aliases
from router.tenants.table import Tenants

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Shared:
    """What the requests of all edges share."""

    quotas: LocalQuotas
    bookings: LocalBookings
    tallies: Tallies
    tenants: Tenants
    aliases: Aliases


@dataclass(slots=True)
class _EdgeCall(OpenCall):
    """The parent's record of a request that an edge serves."""

    on_end: Callable[["_EdgeCall", ApiError], None] | None = None
    steps: deque[m.Step] | None = None
    """The steps that `task` has yet to take. None while they can be taken as they come."""
    reported: UsageReport | None = None

    def end(self, why: ApiError) -> None:
        if self.on_end and not self.ending:
            self.ending = why
            self.on_end(self, why)

    def usage(self) -> UsageReport | None:
        return self.reported


class EdgeRequests:
    """All that one edge's requests hold, so that it can be given back if the edge is lost.

    `catch_up` returns once all that the edges have said so far has been handled.
    """

    def __init__(
        self,
        shared: Shared,
        send: Callable[[m.Message], None],
        catch_up: Callable[[], Awaitable[None]],
        tasks: Tasks,
        request_timeout_s: float,
    ) -> None:
        self._timeout_s = request_timeout_s
        self._shared, self._quotas, self._bookings = shared, shared.quotas, shared.bookings
        self._send, self._catch_up, self._tasks = send, catch_up, tasks
        self._calls: dict[int, _EdgeCall] = {}
        self._questions: dict[int, asyncio.Task[None]] = {}
        self._booked: dict[int, Placement] = {}
        self._retries: dict[int, Retries] = {}
        self.handlers: dict[type, Callable[[Any], None]] = {
            **dict.fromkeys(m.Step.__args__, self._step),
            m.Open: self._open,
            m.Close: self._close,
            m.Withdraw: self._withdraw,
            m.Prefilled: self._prefilled,
            m.Decoded: self._decoded,
            m.Release: self._release,
            m.Settle: self._settle,
        }
        """By the type of a message."""

    def abandon(self) -> list[OpenCall]:
        """The edge is gone. Returns the requests that were lost with it."""
        lost: list[OpenCall] = [*self._calls.values()]
        now = monotonic()
        while self._questions:
            self._questions.popitem()[1].cancel()
        while self._booked:
            self._bookings.release(self._booked.popitem()[1], None)
        while self._retries:
            self._retries.popitem()[1].close()
        while self._calls:
            self._finish(self._calls.popitem()[1], 500, "router", now)
        return lost

    # A request's steps.

    def _open(self, message: m.Open) -> None:
        call = self._calls[message.call] = self._new_call(
            message.id, message.arrived, message.route
        )
        call.number, call.trace_id, call.on_end = message.call, message.trace_id, self._tell_end
        if (name := message.tenant) is not None:
            tenants = self._shared.tenants
            call.tenant = tenants.by_name.get(name) if name else tenants.default
            if call.tenant is None:  # a reload has just removed it
                call.end(key_refusal())
                return
            call.share = call.tenant.share
        self._step(message)

    def _new_call(self, request_id: str, arrived: float, route: str) -> _EdgeCall:
        deadline, tally = arrived + self._timeout_s, self._shared.tallies.tally("")
        return _EdgeCall(request_id, arrived, deadline, tally, route=route)

    def _step(self, step: m.Step) -> None:
        call = self._calls[step.call]
        if call.ending:
            return
        if call.steps is not None:
            call.steps.append(step)
            return
        try:
            if self._take(call, step):
                return
            may_refuse = self._quotas.admission.is_queue_full
        except ApiError:
            may_refuse = True
        call.steps = deque([step])
        call.task = self._tasks.start(self._take_in_turn(call, may_refuse), "a request's steps")

    async def _take_in_turn(self, call: _EdgeCall, may_refuse: bool) -> None:
        if may_refuse:  # a request that has just ended at another edge may have made room
            await self._catch_up()
        try:
            while call.steps and not call.ending:
                if not self._take(call, step := call.steps.popleft()):
                    assert isinstance(step, m.Enter)
                    await self._quotas.wait(call, step.weight)
        except ApiError as error:
            call.end(error)
        call.steps = call.task = None

    def _take(self, call: _EdgeCall, step: m.Step) -> bool:
        """False if the request must wait for a running place. Raises ApiError."""
        quotas = self._quotas
        if type(step) is m.Open:
            quotas.open(call, step.name)
        elif type(step) is m.Hold:
            quotas.hold(call, step.size)
        elif type(step) is m.Enter:
            call.model, call.rid = step.model, step.rid
            call.tally = self._shared.tallies.tally(step.model)
            return quotas.enter(call, step.weight)
        elif type(step) is m.Book or type(step) is m.BookAgain:
            self._questions[step.question] = self._tasks.start(self._book(call, step), "a booking")
        elif type(step) is m.Leave:
            call.is_answered = step.is_answered
            quotas.leave(call)
        elif type(step) is m.Pay:
            call.share = replace(call.share, priority=step.priority)
            quotas.pay(call, step.paid)
        elif type(step) is m.PassOver:
            call.alias = self._shared.aliases.by_name.get(step.alias)
            quotas.pass_over(call, step.status)
        elif type(step) is m.Confirm:
            self._tell_spent(call)
            self._send(m.Answer(step.question))
        return True

    def _close(self, message: m.Close) -> None:
        call = self._calls.pop(message.call, None) or self._new_call("", monotonic(), message.route)
        if call.model != message.model:
            call.model, call.tally = message.model, self._shared.tallies.tally(message.model)
        call.alias, call.reported = self._shared.aliases.by_name.get(message.alias), message.usage
        self._finish(call, message.status, message.owner, call.arrived + message.seconds)

    def _finish(self, call: _EdgeCall, status: int, owner: str, now: float) -> None:
        if call.task:
            call.task.cancel()
        self._quotas.leave(call)
        self._quotas.close(call, status, owner, now)

    def _tell_end(self, call: _EdgeCall, why: ApiError) -> None:
        self._tell_spent(call)
        self._send(m.End(call.number, m.Error.of(why)))

    def _tell_spent(self, call: _EdgeCall) -> None:
        if tenant := call.tenant:
            self._send(m.Spent(tenant.name, *tenant.limits.spent(monotonic())))

    # Bookings.

    async def _book(self, call: _EdgeCall, step: m.Book | m.BookAgain) -> None:
        try:
            if isinstance(step, m.Book):
                booking = await self._bookings.book(call, step.request)
            else:
                booking = await self._book_again(call, step)
            self._booked[booking.id] = booking
            call.room = call.room or 1  # any room shows that the request has reached a worker
            answer = m.Answer(step.question, booking)
        except ApiError as error:
            answer = m.Answer(step.question, error=m.Error.of(error))
        except Exception:
            log.exception("a request failed", extra=call.log_fields())
            answer = m.Answer(step.question, error=m.Error.of(internal_error()))
        self._questions.pop(step.question, None)
        self._tell_spent(call)
        self._send(answer)

    async def _book_again(self, call: _EdgeCall, step: m.BookAgain) -> Placement:
        if (retries := self._retries.get(step.retries)) is None:
            retries = self._retries[step.retries] = self._bookings.retries(call, step.is_heavy)
        call.room = step.room
        return await retries.book(step.request, step.last, step.failed.restored(), step.can_repeat)

    def _withdraw(self, message: m.Withdraw) -> None:
        """An answer that crosses this message is given back by the edge."""
        if task := self._questions.pop(message.question, None):
            task.cancel()

    def _prefilled(self, message: m.Prefilled) -> None:
        self._bookings.prefilled(self._booked[message.booking], monotonic())

    def _decoded(self, message: m.Decoded) -> None:
        for booking, gap_s in message.gaps:
            self._bookings.decoded(self._booked[booking], gap_s)

    def _release(self, message: m.Release) -> None:
        self._bookings.release(self._booked.pop(message.booking), message.made)

    def _settle(self, message: m.Settle) -> None:
        if message.succeeded:
            self._retries[message.retries].succeeded()
        elif retries := self._retries.pop(message.retries, None):
            retries.close()
