"""Serves one sample: places it, runs attempts, and recovers until it has an answer or an error."""

import asyncio
import logging
import random
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from time import monotonic

from bootstrap.records import Worker
from pdcore.errors import ApiError, Incident, bad_request
from router.attempt.holding import Holding, waited_too_long
from router.attempt.recovery import Recovery, RetryBudget, RetryRules, reconsider, workers_to_probe
from router.attempt.runner import Attempt, AttemptDeps
from router.client_apis.relayed import api_of
from router.dialects import DIALECTS, PLAIN, resume
from router.failures import Failure, Kind
from router.placement.prefixes import Prompt
from router.placement.requests import Placement, PlacementRequest
from router.placement.slowness import FEWEST_GAPS
from router.request.bodies import Body
from router.request.calls import Answer, Call, Sink
from router.scheduler.scheduler import Scheduler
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
        binds_late: bool = True,
    ) -> None:
        self._deps, self._placer = deps, deps.placer
        self._rules, self._budget = rules, RetryBudget()
        self._suspect, self._resume_rules = suspect, resume.ResumeRules(resume_from_text, rethink)
        self.scheduler = Scheduler(self._placer, binds_late and self._placer.counts_work)
        self._holding = Holding(self.scheduler, self._placer)
        self._live: dict[Attempt, Progress | None] = {}
        self._marks: dict[Attempt, tuple[int, float]] = {}  # a stream's events, and when
        self._lingering: deque[tuple[float, Leg]] = deque()
        self._cut_by: ApiError | None = None

    async def serve(self, call: Call, body: Body, prompt: Prompt, sink: Sink) -> Answer:
        """Raises ApiError. A stream's events, all but its last, go to `sink` meanwhile."""
        api, is_single = api_of(body), call.unsplit == 1
        request = PlacementRequest(
            call.model, prompt, call.routing_key, None, frozenset(), call.id, is_single, api.task
        )
        request.streams, request.has_tools = body.stream, "tools" in body.fields
        if (pool := self._placer.fleet.pools.get(call.model)) and pool.is_uneven:
            request.max_tokens = _max_tokens(body)
        deps = self._deps
        booking = self.scheduler.submit(request, call.share, call.arrived, monotonic())
        if isinstance(booking, int):
            booking, deps = await self._wait_for_turn(booking, call, request)
        if booking is None:
            raise self._nowhere(request)
        self._budget.earn()
        progress = None
        if body.stream:
            progress = Progress(is_single and self._rules.attempts > 1, api.is_cumulative)
        attempt = self._attempt(deps, call, body, booking)
        try:
            return await self._run(attempt, sink, progress)
        except Failure as failed:
            self._report(attempt, first := self._reconsider(attempt, failed))
        recovery = Recovery(self._rules, self._budget, self._placer, body.size > HEAVY_BYTES)
        try:
            return await self._recover(attempt, first, recovery, request, body, sink, progress)
        finally:
            recovery.settle(False, monotonic())

    async def _wait_for_turn(
        self, ticket: int, call: Call, request: PlacementRequest
    ) -> tuple[Placement | None, AttemptDeps]:
        """Also returns what the first attempt is to use, with the wait taken off its deadline."""
        placer, limits, began = self._placer, self._deps.deadlines, monotonic()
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
        if waited < limits.first_token_s / 100:
            return booking, self._deps
        left_s = max(
            limits.first_token_s - round(waited, 1), limits.first_token_s * LEAST_SHARE_LEFT
        )
        return booking, replace(self._deps, deadlines=replace(limits, first_token_s=left_s))

    async def _recover(
        self,
        attempt: Attempt,
        failed: Failure,
        recovery: Recovery,
        request: PlacementRequest,
        body: Body,
        sink: Sink,
        progress: Progress | None,
    ) -> Answer:
        call, api = attempt.call, api_of(body)
        while True:
            recovery.failed(attempt.booking, failed, monotonic(), self._can_repeat(body, progress))
            if resumes := bool(progress and progress.events):
                request = replace(request, begun_by=attempt.decode)
                # To score the prompt the decode computes it all, and a room might expire meanwhile.
                request.pairs &= not (api.is_cumulative and api.scores_prompt(body))
            booking = await self._place_again(call, request, recovery)
            attempt = self._attempt(self._deps, call, body, booking)
            attempt.fresh = recovery.distrusts_idle
            # A first token, which the earlier attempts never gave, shows that they were at fault.
            if not resumes:
                attempt.on_token = lambda: recovery.settle(True, monotonic())
            call.tally.counts["retries",] += 1
            try:
                answer = await self._run(attempt, sink, progress)
            except Failure as again:
                failed = self._reconsider(attempt, again)
                if resumes and failed.error.status < 500 and failed.kind == Kind.FINAL:
                    # The router wrote the refused request, so the client gets the earlier cause.
                    log.warning("a resume was refused: %s", again, extra=call.log_fields())
                    raise recovery.cause from None
                self._report(attempt, failed)
            else:
                recovery.settle(True, monotonic())
                return answer

    def _reconsider(self, attempt: Attempt, failed: Failure) -> Failure:
        return reconsider(
            failed, attempt.booking, attempt.call.model, self._placer.fleet, monotonic()
        )

    def _attempt(self, deps: AttemptDeps, call: Call, body: Body, booking: Placement) -> Attempt:
        if self._cut_by:
            self._placer.release(booking)
            raise self._cut_by
        decode = self._placer.fleet.targets[booking.decode_id][0].worker
        if call.misnamed and decode.capabilities.refuses_other_names:
            body = body.edited({}, ["model"])
        dialect = DIALECTS.get(decode.dialect, PLAIN) if api_of(body).task == "generate" else PLAIN
        attempt = Attempt(deps, call, body, booking, dialect)
        attempt.on_prefilled = self._prefilled
        return attempt

    def _prefilled(self, booking: Placement, now: float) -> None:
        self._placer.prefilled(booking, now)
        self._holding.advance()

    async def _run(self, attempt: Attempt, sink: Sink, progress: Progress | None) -> Answer:
        booking, tally = attempt.booking, attempt.call.tally
        self._live[attempt] = progress
        sent_before, usage = progress.events if progress else 0, None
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
                self._placer.answered(booking, made // attempt.call.unsplit, monotonic())
        finally:
            del self._live[attempt]
            if self._placer.release(booking):
                self._holding.advance()
            for leg in attempt.close():
                self._lingering.append((monotonic() + LINGER_S, leg))
            if progress and not usage:  # this also counts what was sent before a hang-up
                tally.counts["tokens", "completion"] += progress.events - sent_before
        if usage:
            tally.add_usage(usage, already_counted=sent_before)
        elif progress:
            tally.counts["tokens", "completion"] += 1
        return booking, data

    def _nowhere(self, request: PlacementRequest) -> ApiError:
        if request.task != "tokenize" and self._placer.fleet.status(request.model).serving:
            pool = self._placer.fleet.pools[request.model]
            if request.task == "pool" and not pool.poolers:
                message = f"model: no worker of {request.model!r} embeds or reranks"
                return ApiError(404, "not_found", message, param="model")
            if request.task == "generate" and pool.poolers:
                return bad_request(f"model: {request.model!r} only embeds or reranks", "model")
        return self.unserved(request.model)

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
        return self._placer.fleet.unserved(model)

    def worker_died(self, worker: Worker) -> None:
        """Move its requests now, rather than let them wait for a deadline."""
        for attempt in self._live:
            if worker.id in (attempt.prefill.id, attempt.decode.id):
                attempt.worker_died(worker)

    def cut_short(self, error: ApiError) -> None:
        """End every attempt with this error, and start no more."""
        self._cut_by = error
        self._holding.let_all_go()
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
            self._measure_streams(now)
            self._placer.review(now)
            self._holding.advance()
            while self._lingering and self._lingering[0][0] < now:
                self._lingering.popleft()[1].close()
            self._deps.upstreams.sweep(now)

    def _measure_streams(self, now: float) -> None:
        """A slow decode's streams take long to end, so they are measured while they run."""
        before, self._marks = self._marks, {}
        for attempt, progress in self._live.items():
            if progress and attempt.has_token:
                events, since = mark = before.get(attempt) or (progress.events, now)
                if (new := (progress.events - events) // attempt.call.unsplit) >= FEWEST_GAPS:
                    self._placer.decoded(attempt.booking, (now - since) / new)
                    mark = progress.events, now
                self._marks[attempt] = mark


def _max_tokens(body: Body) -> int:
    """0 if it is absent or malformed, which is for the worker to say."""
    try:
        return body.get("max_completion_tokens", int, 0) or body.get("max_tokens", int, 0)
    except ApiError:
        return 0
