"""All that a dispatcher asks of the scheduler, which may be in another process."""

import asyncio
import logging
import random
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Protocol

from pdcore.errors import ApiError, Incident, bad_request
from router.attempt.holding import Holding, waited_too_long
from router.attempt.recovery import Recovery, RetryBudget, RetryRules, reconsider, workers_to_probe
from router.attempt.state import Deadlines
from router.failures import Failure, Kind
from router.placement.placer import Placer
from router.placement.requests import Placement, PlacementRequest
from router.request.calls import Call
from router.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)

Suspect = Callable[[str, Incident | None], object]
"""Has the registry look at a worker, given its id and the incident that it reported, if any."""


class Retries(Protocol):
    """The further attempts of one sample, after its first has failed."""

    async def book(
        self, request: PlacementRequest, last: Placement, failed: Failure, can_repeat: bool
    ) -> Placement:
        """Where to try next. Raises the client's error if there is to be no other attempt."""

    def succeeded(self) -> None:
        """A later attempt has done better, which shows that the earlier workers were at fault."""

    def close(self) -> None: ...


class Bookings(Protocol):
    """Every booking must be released."""

    async def book(self, call: Call, request: PlacementRequest) -> Placement:
        """Wait for a sample's turn, and book its first attempt. Raises ApiError."""

    def retries(self, call: Call, is_heavy: bool) -> Retries: ...

    def prefilled(self, booking: Placement, now: float) -> None: ...

    def release(self, booking: Placement, made: int | None) -> None:
        """`made` is the number of tokens in the answer, or None if the model gave no answer."""

    def sweep(self, gaps: Sequence[tuple[Placement, float]], now: float) -> None:
        """Call this several times a second, with the streams' latest times between tokens."""

    def cut_short(self, error: ApiError) -> None:
        """End the wait of every request with this error."""


class LocalBookings:
    """The bookings of the process that has the scheduler."""

    def __init__(
        self,
        placer: Placer,
        deadlines: Deadlines,
        rules: RetryRules,
        suspect: Suspect,
        binds_late: bool = True,
    ) -> None:
        self.scheduler = Scheduler(placer, binds_late and placer.counts_work)
        self._placer, self._deadlines, self._suspect = placer, deadlines, suspect
        self._rules, self._budget = rules, RetryBudget()
        self._holding = Holding(self.scheduler, placer)
        self._cut_by: ApiError | None = None

    async def book(self, call: Call, request: PlacementRequest) -> Placement:
        booking = self.scheduler.submit(request, call.share, call.arrived, monotonic())
        if isinstance(booking, int):
            booking = await self._wait_for_turn(booking, call, request)
        if booking is None:
            raise self._nowhere(request)
        self._budget.earn()
        return booking

    def retries(self, call: Call, is_heavy: bool) -> Retries:
        recovery = Recovery(self._rules, self._budget, self._placer, is_heavy)
        return _Retries(call, recovery, self._placer, self._suspect)

    def prefilled(self, booking: Placement, now: float) -> None:
        self._placer.prefilled(booking, now)
        self._holding.advance()

    def release(self, booking: Placement, made: int | None) -> None:
        if made is not None:
            self._placer.answered(booking, made, monotonic())
        if self._placer.release(booking):
            self._holding.advance()

    def decoded(self, booking: Placement, gap_s: float) -> None:
        self._placer.decoded(booking, gap_s)

    def sweep(self, gaps: Sequence[tuple[Placement, float]], now: float) -> None:
        for booking, gap_s in gaps:
            self._placer.decoded(booking, gap_s)
        self._placer.review(now)
        self._holding.advance()

    def cut_short(self, error: ApiError) -> None:
        self._cut_by = error
        self._holding.let_all_go()

    async def _wait_for_turn(
        self, ticket: int, call: Call, request: PlacementRequest
    ) -> Placement | None:
        placer, limits, began = self._placer, self._deadlines, monotonic()
        # No first-token deadline applies to a reply that is neither streamed nor handed off.
        shows_token = request.streams or placer.fleet.pools[request.model].prefills
        is_whole = not shows_token or call.deadline - began < limits.first_token_s
        try:
            timeout_s = call.deadline - began if is_whole else limits.first_token_s
            booking = await self._holding.wait(ticket, timeout_s)
        except TimeoutError:
            limit_s = limits.total_s if is_whole else limits.first_token_s
            raise waited_too_long(call.model, limit_s, is_whole) from None
        finally:
            call.tally.held.observe(waited := monotonic() - began)
        if booking is None and self._cut_by:
            raise self._cut_by
        if booking and not placer.fleet.can_run(booking):  # a worker left before this task woke
            placer.release(booking)
            booking = placer.place(request, monotonic())
        if booking:
            booking.held_s = waited
        return booking

    def _nowhere(self, request: PlacementRequest) -> ApiError:
        fleet = self._placer.fleet
        if request.task != "tokenize" and fleet.status(request.model).serving:
            pool = fleet.pools[request.model]
            if request.task == "pool" and not pool.poolers:
                message = f"model: no worker of {request.model!r} embeds or reranks"
                return ApiError(404, "not_found", message, param="model")
            if request.task == "generate" and pool.poolers:
                return bad_request(f"model: {request.model!r} only embeds or reranks", "model")
        return fleet.unserved(request.model)


class _Retries:
    """Connects a `Recovery` to the clock, the log and the registry."""

    def __init__(self, call: Call, recovery: Recovery, placer: Placer, suspect: Suspect) -> None:
        self._call, self._recovery, self._placer, self._suspect = call, recovery, placer, suspect
        self._is_resuming = False

    async def book(
        self, request: PlacementRequest, last: Placement, failed: Failure, can_repeat: bool
    ) -> Placement:
        call, recovery = self._call, self._recovery
        failed = reconsider(failed, last, call.model, self._placer.fleet, monotonic())
        if self._is_resuming and failed.error.status < 500 and failed.kind == Kind.FINAL:
            # The router wrote the refused request, so the client gets the earlier cause.
            log.warning("a resume was refused: %s", failed, extra=call.log_fields())
            raise recovery.cause
        self._report(last, failed)
        recovery.failed(last, failed, monotonic(), can_repeat)
        self._is_resuming = request.begun_by is not None
        booking = recovery.place(request, monotonic()) or await self._book_after_pause(request)
        booking.fresh = recovery.distrusts_idle
        return booking

    def succeeded(self) -> None:
        self._recovery.settle(True, monotonic())

    def close(self) -> None:
        self._recovery.settle(False, monotonic())

    async def _book_after_pause(self, request: PlacementRequest) -> Placement:
        pause = self._recovery.backoff(random.random())
        if monotonic() + pause < self._call.deadline:
            await asyncio.sleep(pause)
            if booking := self._recovery.place(request, monotonic(), again=True):
                return booking
        raise self._recovery.cause

    def _report(self, booking: Placement, failed: Failure) -> None:
        if failed.owner == "client":
            return
        self._call.tally.counts["attempt_failures", failed.owner, failed.kind.value] += 1
        level = logging.DEBUG if failed.kind == Kind.STALE else logging.WARNING
        fields = self._call.log_fields(owner=failed.owner)
        log.log(level, "an attempt failed: %s", failed, extra=fields)
        for worker_id, incident in workers_to_probe(booking, failed, self._placer):
            self._suspect(worker_id, incident)
