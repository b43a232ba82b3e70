"""Serves one sample: places it, runs attempts, and recovers until it has an answer or an error."""

import asyncio
import logging
import random
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from time import monotonic

from bootstrap.records import Worker
from pdcore.errors import ApiError, Incident
from router.attempt.recovery import Recovery, RetryBudget, RetryRules, workers_to_probe
from router.attempt.runner import Attempt, AttemptDeps
from router.client_apis.relayed import api_of
from router.dialects import DIALECTS, PLAIN, resume
from router.failures import Failure, Kind
from router.placement.prefixes import Prompt
from router.placement.requests import Placement, PlacementRequest
from router.request.bodies import Body
from router.request.calls import Answer, Call, Sink
from router.stream.progress import Progress
from router.upstream import Leg

log = logging.getLogger(__name__)

SWEEP_S = 0.1
LINGER_S = 2.0
"""How long a leg may stay open after its attempt has succeeded."""


class Dispatcher:
    """Owns every open attempt."""

    def __init__(
        self,
        deps: AttemptDeps,
        rules: RetryRules,
        suspect: Callable[[str, Incident | None], object],
        resume_from_text: bool,
    ) -> None:
        self._deps, self._placer = deps, deps.placer
        self._rules, self._budget = rules, RetryBudget()
        self._suspect, self._resume_rules = suspect, resume.ResumeRules(resume_from_text)
        self._live: dict[Attempt, None] = {}
        self._lingering: deque[tuple[float, Leg]] = deque()
        self._cut_by: ApiError | None = None

    async def serve(self, call: Call, body: Body, prompt: Prompt, sink: Sink) -> Answer:
        """Raises ApiError. A stream's events, all but its last, go to `sink` meanwhile."""
        request = PlacementRequest(call.model, prompt, call.routing_key, request_id=call.id)
        request.pairs = call.unsplit == 1
        booking: Placement | None = self._placer.place(request, monotonic())
        if booking is None:
            raise self.unserved(call.model)
        self._budget.earn()
        api, progress = api_of(body), None
        if body.stream:
            usable = call.unsplit == 1 and self._rules.attempts > 1
            progress = Progress(usable, cumulative=api.is_cumulative)
        recovery = None
        while True:
            if self._cut_by:
                self._placer.release(booking)
                raise self._cut_by
            decode = self._placer.fleet.targets[booking.decode_id][0].worker
            dialect = DIALECTS.get(decode.dialect, PLAIN)
            attempt = Attempt(self._deps, call, body, booking, dialect)
            if call.misnamed and decode.capabilities.refuses_other_names:
                attempt.body = body.edited({}, ["model"])
            attempt.fresh = recovery is not None and recovery.distrusts_idle
            resumes = bool(progress and progress.events)
            try:
                return await self._run(attempt, sink, progress)
            except Failure as failed:
                if recovery and resumes and failed.error.status < 500 and failed.owner == "client":
                    # The router wrote the refused request, so the client gets the earlier cause.
                    log.warning("a resume was refused: %s", failed, extra=call.log_fields())
                    raise recovery.cause from None
                self._report(attempt, failed)
                recovery = recovery or Recovery(self._rules, self._budget, self._placer)
                recovery.failed(booking, failed, monotonic(), self._can_repeat(body, progress))
            if progress and progress.events:
                request = replace(request, begun_by=attempt.decode)
                # To score the prompt the decode computes it all, and a room might expire meanwhile.
                request.pairs &= not (api.is_cumulative and api.scores_prompt(body))
            booking = await self._place_again(call, request, recovery)
            call.tally.counts["retries",] += 1

    async def _run(self, attempt: Attempt, sink: Sink, progress: Progress | None) -> Answer:
        booking, tally = attempt.booking, attempt.call.tally
        self._live[attempt] = None
        try:
            if booking.prefill_id is None and attempt.decode.role == "decode":
                tally.counts["fallbacks" if booking.fallback else "handoffs_skipped",] += 1
            if progress:
                attempt.stream_to(sink, progress)
                if progress.events:
                    await self._resume(attempt, progress)
            data, usage = await attempt.run()
            self._placer.judge(booking, None, monotonic())
        finally:
            del self._live[attempt]
            self._placer.release(booking)
            for leg in attempt.close():
                self._lingering.append((monotonic() + LINGER_S, leg))
        if usage:
            tally.add_usage(usage)
        elif progress:
            tally.counts["tokens", "completion"] += progress.events + 1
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
        log.info("resuming a stream from its %s", mode, extra=fields)

    async def _place_again(
        self, call: Call, request: PlacementRequest, recovery: Recovery
    ) -> Placement:
        if booking := recovery.place(request, monotonic()):
            return booking
        pause = recovery.backoff(random.random())
        if monotonic() + pause < call.deadline:
            await asyncio.sleep(pause)
            if booking := recovery.place(request, monotonic(), again=True):
                return booking
        raise recovery.cause

    def _report(self, attempt: Attempt, failed: Failure) -> None:
        if failed.owner == "client":
            return
        attempt.call.tally.counts["attempt_failures", failed.owner, failed.kind.value] += 1
        fields = attempt.call.log_fields(room=attempt.room, owner=failed.owner)
        level = logging.DEBUG if failed.kind == Kind.STALE else logging.WARNING
        log.log(level, "an attempt failed: %s", failed, extra=fields)
        for worker_id, incident in workers_to_probe(attempt.booking, failed, self._placer):
            self._suspect(worker_id, incident)

    def unserved(self, model: str) -> ApiError:
        """Why nothing can be placed, with the first cause if a worker has given one."""
        why, incident = self._placer.fleet.trouble(model, monotonic())
        message = f"no worker can serve {model or 'requests'}: {why}"
        return ApiError(503, "no_worker_available", message, owner="router", incident=incident)

    def worker_died(self, worker: Worker) -> None:
        """Move its requests now, rather than let them wait for a deadline."""
        for attempt in self._live:
            if worker.id in (attempt.prefill.id, attempt.decode.id):
                attempt.worker_died(worker)

    def cut_short(self, error: ApiError) -> None:
        """End every attempt with this error, and start no more."""
        self._cut_by = error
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
            while self._lingering and self._lingering[0][0] < now:
                self._lingering.popleft()[1].close()
            self._deps.upstreams.sweep(now)
