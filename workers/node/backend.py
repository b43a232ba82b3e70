"""The engine as the API sees it: a job goes in, and its steps come out of an async iterator."""

import contextlib
import logging
from collections.abc import AsyncIterator

from pdcore.errors import ApiError
from workers.api.steps import StepQueue
from workers.api.text import Text
from workers.engine.jobs import Job, StepOutput
from workers.engine.sequence import Sequence
from workers.grammar.messages import Tokens
from workers.grammar.pool import GrammarPool
from workers.node import timing
from workers.node.leader import Leader
from workers.node.metrics import Metrics

log = logging.getLogger(__name__)


class EngineBackend:
    """Runs the API's jobs on the leader's engine, and counts how each one ends."""

    def __init__(self, leader: Leader, metrics: Metrics) -> None:
        self._leader, self._metrics = leader, metrics
        self._grammars = GrammarPool(self._tokens, self._masked, leader.tasks)

    def text(self) -> Text:
        self._leader.running()
        assert self._leader.model is not None
        return self._leader.model.text

    def max_context(self) -> tuple[int, int]:
        scheduler = self._leader.running().engine.scheduler
        return scheduler.limits.max_model_len, scheduler.pool.size * scheduler.pool.page_size

    @contextlib.asynccontextmanager
    async def generate(self, job: Job) -> AsyncIterator[AsyncIterator[StepOutput]]:
        decider, steps, sequence = self._leader.running(), StepQueue(), None
        decider.engine.masks.source = self._grammars  # The engine is made after this object.
        try:
            with decider.turn() as now:
                decider.roles.check(job, now)
                sequence = decider.engine.submit(job, steps.put, now)
            if sequence is None:  # The engine crashed while it took this job.
                raise decider.engine.stopped or ApiError(500, "internal_error", "see the log")
        except ApiError as error:
            self._metrics.refused(error.code)
            raise
        timing.watch(sequence)
        try:
            yield steps
            steps.outcome = steps.outcome or "finished"  # The API ended it, as on a stop string.
        finally:
            with decider.turn():
                decider.engine.cancel(sequence)
            self._record_end(sequence, steps)

    def _tokens(self) -> Tokens:
        text = self.text()
        return Tokens(text.vocabulary.to_json(), text.vocabulary.size, sorted(text.end_ids))

    def _masked(self, key: int, result: bytes | ApiError) -> None:
        decider = self._leader.running()
        with decider.turn() as now:
            decider.engine.masked(key, result, now)

    def _record_end(self, sequence: Sequence, steps: StepQueue) -> None:
        job, outcome = sequence.job, steps.outcome or "cancelled"
        self._metrics.ended(sequence, outcome, self._leader.clock())
        # An incident is logged once, not for each request, and a leg that leaves is routine.
        notable = steps.error and outcome not in ("worker_crashed", "peer_left")
        if log.isEnabledFor(level := logging.WARNING if notable else logging.DEBUG):
            room = job.room.room if job.room else None
            fields = {"request_id": job.request_id, "room": room, "trace_id": job.trace_id}
            how = steps.error.message if steps.error else outcome
            log.log(
                level, "request ended after %d tokens: %s", sequence.generated, how, extra=fields
            )

    def abort(self, rid: str | None) -> None:
        """End the jobs that have this `rid`, or all jobs if it is None."""
        decider = self._leader.running()
        error = ApiError(499, "aborted", "the request was ended by /abort_request")
        with decider.turn():
            for sequence in list(decider.engine.scheduler.live):
                if rid is None or sequence.job.rid == rid:
                    decider.engine.cancel(sequence, error)
