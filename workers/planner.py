"""Turns jobs, ranks' reports and link messages into the numbered plans that ranks execute.

This module joins the scheduler (`workers.engine`) to the hand-off (`workers.handoff`). Like them,
it does no I/O and takes the time as an argument.
"""

import logging
import math

from bootstrap.records import LinkStatus, Load
from pdcore.errors import ApiError, Incident, Owner, bad_request
from workers.engine.flight import InFlight
from workers.engine.jobs import Job
from workers.engine.masks import Masks
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Sequence, Sink, Stage
from workers.handoff.decode import DecodeEnd
from workers.handoff.links import LinkEnd, Wires
from workers.handoff.prefill import PrefillEnd
from workers.handoff.protocol import Hello
from workers.messages import Done, LinkReport, Op, Plan, Report
from workers.settings import WorkerSettings

log = logging.getLogger(__name__)

IDLE_PLAN_S = 1.0
"""An idle worker sends an empty plan this often, so that a hung rank is found early."""


def needs_step(report: Report) -> bool:
    """Whether the engine acts on a report. Most reports only show progress to the watchdog."""
    return bool(report.outcomes) if isinstance(report, Done) else isinstance(report, LinkReport)


class Engine:
    """Makes all of a worker's decisions.

    Call `step` after any other method, and `tick` several times a second.
    """

    def __init__(
        self, me: Hello, settings: WorkerSettings, scheduler: Scheduler, wires: Wires
    ) -> None:
        self.settings, self.scheduler, self._wires = settings, scheduler, wires
        self.end: LinkEnd | None = None
        if settings.role != "both":
            kind = PrefillEnd if settings.role == "prefill" else DecodeEnd
            self.end = kind(me, settings, scheduler, wires)
        self.owner: Owner = "prefill" if settings.role == "prefill" else "decode"
        self._stream_owner: Owner = self.owner
        """The role that a crash is blamed on, for sequences that are not in a hand-off."""
        self.masks = Masks()
        self.plans_sent = 0
        self.cache_epoch = 0
        self.drain_deadline = math.inf
        self.stopped: ApiError | None = None
        """Once the engine has stopped, the reason. It then takes no jobs and makes no plans."""
        self._url = me.url
        self._in_flight = InFlight(scheduler, overlap=not settings.disable_overlap_schedule)
        self._planned_at = 0.0

    # Jobs

    def submit(self, job: Job, sink: Sink, now: float) -> Sequence:
        """Start a job, whose results go to `sink`. Raises ApiError if the job is refused."""
        self._check_capacity(job)
        sequence = Sequence(job, sink, now)
        if job.room and self.end:
            sequence.leg = self.end.side
            self.end.enter(sequence, job.room.room, now)
        else:
            self.scheduler.add(sequence)
            self.scheduler.enqueue(sequence)
        return sequence

    def _check_capacity(self, job: Job) -> None:
        if self.stopped:
            # Routers stop retrying a request that runs during two crashes, and this one did not.
            message = self.stopped.message
            raise ApiError(503, "not_ready", message, incident=self.stopped.incident)
        if self.draining:
            raise ApiError(503, "draining", f"worker {self._url} is draining")
        if (length := len(job.prompt) + len(job.output)) >= (longest := self.scheduler.longest):
            message = f"{length} tokens leave no room for an answer within {longest}"
            raise bad_request(message, "prompt", "context_length_exceeded")
        settings = self.settings
        if len(self.scheduler.live) >= settings.max_running_requests + settings.max_queued_requests:
            message = f"worker {self._url} has its --max-queued-requests waiting"
            raise ApiError(429, "overloaded", message, headers={"Retry-After": "1"})

    def cancel(self, sequence: Sequence, error: ApiError | None = None) -> None:
        """End a sequence in any stage; `error` is what both of its legs are told."""
        if sequence.stage is Stage.CLOSED:
            return
        self.scheduler.close(sequence, error)
        if sequence.leg and sequence.job.room and self.end:
            room = self.end.rooms.open[sequence.job.room.room]
            message = f"the {sequence.leg} leg of room {room.id} was cancelled"
            self.end.leave(room, error or ApiError(503, "peer_left", message))

    def masked(self, key: int, result: bytes | ApiError, now: float) -> None:
        """Take an answer from `masks.source`. An error ends only that sequence."""
        sequence = self.masks.received(key, result, now)
        if sequence and isinstance(result, ApiError) and not self.stopped:
            self.cancel(sequence, result)

    def flush_cache(self) -> None:
        self.scheduler.pool.flush()
        self.cache_epoch += 1

    # Ranks

    def reported(self, rank: int, report: Report, now: float) -> None:
        if self.stopped:
            return
        if isinstance(report, Done) and report.outcomes:
            self.masks.batch_ended()
            self._in_flight.ended(report.outcomes, now)
        elif self.end and isinstance(report, LinkReport):
            self.end.reported(rank, report, now)

    def step(self, now: float) -> float | None:
        """Send the next plans. Returns the time to call again, if that is before the next tick."""
        if self.stopped:
            return None
        if self.end:
            self.end.step(now)
        admitted = self._admit(now)
        hold_until = self.masks.hold_until(self._in_flight.step_s)
        if isinstance(self.end, PrefillEnd):
            hold_until = max(hold_until, self.end.hold_until(self._in_flight.step_s))
        while now >= hold_until and self._in_flight.has_room:
            work = self._in_flight.begin(now)
            for op in work:
                self._send_plan([*self._link_ops(), op], now)
            admitted = self._admit(now)
            if not work:
                break
        if (ops := self._link_ops()) or now - self._planned_at >= IDLE_PLAN_S:
            self._send_plan(ops, now)
        return now if admitted else hold_until if now < hold_until else None

    def _admit(self, now: float) -> bool:
        admitted = self.scheduler.admit(now)
        for sequence in admitted:
            self.masks.follow(sequence)
            if sequence.leg and isinstance(self.end, DecodeEnd):
                self.end.claim(sequence)
        self.masks.ask(self.scheduler.holding, now)
        return bool(admitted)

    def _link_ops(self) -> list[Op]:
        return self.end.take_ops() if self.end else []

    def _send_plan(self, ops: list[Op], now: float) -> None:
        self.plans_sent += 1
        self._planned_at = now
        self._wires.to_ranks(Plan(self.plans_sent, ops))

    def tick(self, now: float) -> None:
        if self.stopped:
            return
        live, timeout = self.scheduler.live, self.settings.request_timeout
        while live and now - (oldest := next(iter(live))).arrived_at >= timeout:
            message = f"the request outlasted the worker's --request-timeout, {timeout:g} s"
            self.cancel(oldest, ApiError(504, "request_timeout", message, owner="client"))
        if self.end:
            self.end.tick(now)
        if self.draining and (not self.scheduler.live or now >= self.drain_deadline):
            self._stop(ApiError(503, "draining", f"worker {self._url} has shut down"), now)

    def swap_end(self, error: ApiError, now: float) -> None:
        """Close every link and room with `error`, and become the hand-off's other end."""
        old = self.end
        assert old is not None
        old.shut(error, now)
        kind = DecodeEnd if old.side == "prefill" else PrefillEnd
        self.end = kind(old.me, self.settings, self.scheduler, self._wires)
        self.end.take_over(old)
        # A router still counts a former decode as the decode of the streams that it began.
        self.owner, self._stream_owner = self.end.side, "decode"

    # Shutting down

    @property
    def draining(self) -> bool:
        return self.drain_deadline < math.inf

    def drain(self, now: float) -> None:
        self.drain_deadline = min(self.drain_deadline, now + self.settings.drain_timeout)

    def fail(self, incident: Incident, now: float) -> None:
        """End every request and link with the first cause."""

        def crash(owner: Owner) -> ApiError:
            message = f"{owner} {incident}"
            return ApiError(503, "worker_crashed", message, owner=owner, incident=incident)

        self._stop(crash(self.owner), now, crash(self._stream_owner))

    def _stop(self, error: ApiError, now: float, stream_error: ApiError | None = None) -> None:
        """End every link and room with `error`, and other sequences with `stream_error` if any."""
        if self.stopped:
            return
        self.stopped = error
        try:
            if self.end:
                self.end.shut(error, now)
            for sequence in list(self.scheduler.live):
                self.scheduler.close(sequence, stream_error or error)
        except Exception:  # Clients must be told even if the engine's own state is broken.
            log.exception("could not shut down in order")
            for sequence in self.scheduler.live:
                sequence.sink(error)

    # Status

    @property
    def link_may_block(self) -> bool:
        """Whether ranks may be blocked on a peer, in which case a stall is not their fault."""
        end = self.end
        return bool(end and end.serial and any(link.awaited for link in end.links.values()))

    def load(self) -> Load:
        scheduler, pool = self.scheduler, self.scheduler.pool
        prompts = (s for s in scheduler.live if s.leg != "decode" and s.fresh and not s.first)
        return Load(
            running=len(scheduler.holding),
            waiting=len(scheduler.live) - len(scheduler.holding),
            waiting_tokens=sum(len(s.tokens) - s.computed for s in prompts),
            used_tokens=pool.in_use * pool.page_size,
            total_tokens=pool.size * pool.page_size,
            max_running=scheduler.limits.max_running,
        )

    def links(self) -> tuple[LinkStatus, ...]:
        return self.end.statuses() if isinstance(self.end, DecodeEnd) else ()
