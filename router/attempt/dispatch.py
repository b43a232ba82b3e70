"""Serves one sample: places it, runs attempts, and recovers until it has an answer or an error."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from time import monotonic

from bootstrap.records import Worker
from pdcore.errors import ApiError, Incident
from router.attempt.bookings import Bookings, LocalBookings, Retries
from router.attempt.recovery import RetryRules
from router.attempt.runner import Attempt, AttemptDeps
from router.client_apis.relayed import api_of
from router.dialects import DIALECTS, PLAIN, resume
from router.failures import Failure
from router.placement.prefixes import Prompt
from router.placement.requests import Placement, PlacementRequest
from router.placement.slowness import FEWEST_GAPS
from router.request.bodies import Body
from router.request.calls import Answer, Call, Sink
from router.stream.progress import Progress
from router.upstream import Leg

log = logging.getLogger(__name__)

SWEEP_S = 0.1
LINGER_S = 2.0
"""How long a leg may stay open after its attempt has succeeded."""
_RESUME_MODES = {
    "ids": "from its ids",
    "text": "from its text",
    "rethink": "by letting the model think afresh",
}
LEAST_SHARE_LEFT = 0.1
"""However long a request was held, its worker gets this share of the first-token timeout, so that
a healthy one is not blamed for the wait."""
HEAVY_BYTES = 2**20
"""A body above this size is suspected of every crash that it is in flight for."""


class Dispatcher:
    """Owns every open attempt."""

    def __init__(
        self,
        deps: AttemptDeps,
        rules: RetryRules,
        suspect: Callable[[str, Incident | None], object],
        resume_from_text: bool,
        rethink: bool = True,
        bookings: Bookings | None = None,
    ) -> None:
        """Callers of release 0.1.0 give no `bookings`. `suspect` is used only in that case."""
        self._deps, self._fleet, self._rules = deps, deps.placer.fleet, rules
        self._bookings = bookings or LocalBookings(deps.placer, deps.deadlines, rules, suspect)
        self._resume_rules = resume.ResumeRules(resume_from_text, rethink)
        self._live: dict[Attempt, Progress | None] = {}
        # How many events each stream had when it was last measured, and the time of that.
        self._measured: dict[Attempt, tuple[int, float]] = {}
        self._lingering: deque[tuple[float, Leg]] = deque()
        self._cut_by: ApiError | None = None

    async def serve(self, call: Call, body: Body, prompt: Prompt, sink: Sink) -> Answer:
        """Raises ApiError. A stream's events, all but its last, go to `sink` meanwhile."""
        api, is_single = api_of(body), call.unsplit == 1
        request = PlacementRequest(
            call.model, prompt, call.routing_key, None, frozenset(), call.id, is_single, api.task
        )
        request.streams, request.has_tools = body.stream, "tools" in body.fields
        if (pool := self._fleet.pools.get(call.model)) and pool.is_uneven:
            request.max_tokens = _max_tokens(body)
        booking = await self._bookings.book(call, request)
        progress = None
        if body.stream:
            progress = Progress(is_single and self._rules.attempts > 1, api.is_cumulative)
        deps = self._after_wait(booking.held_s) if booking.held_s else self._deps
        attempt = self._attempt(deps, call, body, booking)
        try:
            return await self._run(attempt, sink, progress)
        except Failure as failed:
            first = failed
        with contextlib.closing(self._bookings.retries(call, body.size > HEAVY_BYTES)) as retries:
            return await self._recover(attempt, first, retries, request, body, sink, progress)

    def _after_wait(self, waited: float) -> AttemptDeps:
        """Shorten a first attempt's first-token deadline by the time for which it was held."""
        limits = self._deps.deadlines
        if waited < limits.first_token_s / 100:
            return self._deps
        left_s = max(
            limits.first_token_s - round(waited, 1), limits.first_token_s * LEAST_SHARE_LEFT
        )
        return replace(self._deps, deadlines=replace(limits, first_token_s=left_s))

    async def _recover(
        self,
        attempt: Attempt,
        failed: Failure,
        retries: Retries,
        request: PlacementRequest,
        body: Body,
        sink: Sink,
        progress: Progress | None,
    ) -> Answer:
        call, api = attempt.call, api_of(body)
        while True:
            can_repeat = self._can_repeat(body, progress)
            if resumes := bool(can_repeat and progress and progress.events):
                request = replace(request, begun_by=attempt.decode)
                # To score the prompt the decode computes it all, and a room might expire meanwhile.
                request.pairs &= not (api.is_cumulative and api.scores_prompt(body))
            call.room = attempt.room  # for the log, since a batch's samples share the call
            booking = await retries.book(request, attempt.booking, failed, can_repeat)
            attempt = self._attempt(self._deps, call, body, booking)
            attempt.fresh = booking.fresh
            if not resumes:  # the earlier attempts never gave a first token
                attempt.on_token = retries.succeeded
            call.tally.counts["retries",] += 1
            try:
                answer = await self._run(attempt, sink, progress)
            except Failure as again:
                failed = again
            else:
                retries.succeeded()
                return answer

    def _attempt(self, deps: AttemptDeps, call: Call, body: Body, booking: Placement) -> Attempt:
        """If this raises, it has released the booking. Otherwise `_run` does."""
        try:
            if self._cut_by:
                raise self._cut_by
            decode = self._fleet.targets[booking.decode_id][0].worker
            if call.misnamed and decode.capabilities.refuses_other_names:
                body = body.edited({}, ["model"])
            generates = api_of(body).task == "generate"
            dialect = DIALECTS.get(decode.dialect, PLAIN) if generates else PLAIN
            attempt = Attempt(deps, call, body, booking, dialect)
        except BaseException:
            self._bookings.release(booking, None)
            raise
        attempt.on_prefilled = self._bookings.prefilled
        return attempt

    async def _run(self, attempt: Attempt, sink: Sink, progress: Progress | None) -> Answer:
        booking, tally = attempt.booking, attempt.call.tally
        self._live[attempt] = progress
        sent_before, usage = progress.events if progress else 0, None
        made_each: int | None = None
        try:
            is_alone = booking.prefill_id is None and attempt.decode.role == "decode"
            if is_alone and api_of(attempt.body).task == "generate":
                tally.counts["fallbacks" if booking.fallback else "handoffs_skipped",] += 1
            if progress:
                attempt.stream_to(sink, progress)
                if progress.events:
                    await self._resume(attempt, progress)
            data, usage = await attempt.run()
            if progress:
                made = progress.events - sent_before
            else:
                made = (usage and usage.completion_tokens) or 0
            if api_of(attempt.body).task != "tokenize":  # which works even if the model does not
                made_each = made // attempt.call.unsplit
        finally:
            del self._live[attempt]
            self._bookings.release(booking, made_each)
            for leg in attempt.close():
                self._lingering.append((monotonic() + LINGER_S, leg))
            if progress and not usage:  # this also counts what was sent before a hang-up
                tally.counts["tokens", "completion"] += progress.events - sent_before
        if usage:
            tally.add_usage(usage, already_counted=sent_before)
        elif progress:
            tally.counts["tokens", "completion"] += 1
        return booking, data

    def _can_repeat(self, body: Body, progress: Progress | None) -> bool:
        if progress is None or not progress.events:
            return True
        dialect = DIALECTS.get(progress.dialect, PLAIN)
        return resume.can_resume(body, progress, dialect, self._resume_rules)

    async def _resume(self, attempt: Attempt, progress: Progress) -> None:
        mode = await resume.prepare(attempt, progress, attempt.dialect, self._resume_rules)
        attempt.call.tally.counts["resumes", mode] += 1
        fields = attempt.call.log_fields(decode=attempt.decode.url, room=attempt.room)
        log.info("resuming a stream %s", _RESUME_MODES[mode], extra=fields)

    def unserved(self, model: str) -> ApiError:
        """Why nothing can be placed, with the first cause if a worker has given one."""
        return self._fleet.unserved(model)

    def worker_died(self, worker: Worker) -> None:
        """Move its requests now, rather than let them wait for a deadline."""
        for attempt in self._live:
            if worker.id in (attempt.prefill.id, attempt.decode.id):
                attempt.worker_died(worker)

    def cut_short(self, error: ApiError) -> None:
        """End every attempt with this error, and start no more."""
        self._cut_by = error
        self._bookings.cut_short(error)
        for attempt in self._live:
            attempt.cut_short(error)

    async def sweep_forever(self) -> None:
        while True:
            due = monotonic() + SWEEP_S
            await asyncio.sleep(SWEEP_S)
            now = monotonic()
            if now - due > 10 * SWEEP_S:  # after a freeze, first read what has arrived
                await asyncio.sleep(SWEEP_S)
            for attempt in self._live:
                attempt.check(now)
            self._bookings.sweep(self._measure_streams(now), now)
            while self._lingering and self._lingering[0][0] < now:
                self._lingering.popleft()[1].close()
            self._deps.upstreams.sweep(now)

    def _measure_streams(self, now: float) -> list[tuple[Placement, float]]:
        """A slow decode's streams take long to end, so they are measured while they run."""
        before, self._measured, gaps = self._measured, {}, []
        for attempt, progress in self._live.items():
            if progress and attempt.has_token:
                events, since = last = before.get(attempt) or (progress.events, now)
                if (new := (progress.events - events) // attempt.call.unsplit) >= FEWEST_GAPS:
                    gaps.append((attempt.booking, (now - since) / new))
                    last = progress.events, now
                self._measured[attempt] = last
        return gaps


def _max_tokens(body: Body) -> int:
    """0 if it is absent or malformed, which is for the worker to say."""
    try:
        return body.get("max_completion_tokens", int, 0) or body.get("max_tokens", int, 0)
    except ApiError:
        return 0
