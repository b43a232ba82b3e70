"""The batches that the ranks are working on, and when the next one may be sent.

With overlap, the next batch is sent while one runs, so the device never waits for the leader. Its
input tokens are those that the running batch is about to draw, and the ranks take them on the
device. A sequence that turns out to have stopped has then run one step for nothing.

A grammar's mask depends on the token before it. So such a sequence runs ahead without a draw, and
a `Sample` follows once its mask is known, usually while that step is still running.

A pipeline overlaps by its stages: it has one batch in flight for each. Its tokens are drawn on
the last stage and read on the first, so they pass through the leader.
"""

from collections import deque
from dataclasses import dataclass

from workers.engine.scheduler import BatchEntry, Scheduler
from workers.messages import Chunk, Decode, Forward, LateDraw, Outcome, Sample

PROMPT_TOKENS_PER_ROW = 16
"""No batch is queued behind one with more prompt tokens than this for each running sequence.

Overlap gains little in so long a step, and queueing another would delay requests and hand-offs.
"""


@dataclass(frozen=True, slots=True)
class _Sent:
    batch: list[BatchEntry]
    op: Forward | Sample
    at: float


class InFlight:
    """Turns the scheduler's batches into ops, and gives it their outcomes in the same order."""

    def __init__(self, scheduler: Scheduler, overlap: bool) -> None:
        self._scheduler, self._stages = scheduler, scheduler.limits.pp_size
        self._ahead = overlap and self._stages == 1
        self._sent: deque[_Sent] = deque()
        self._ended_at = 0.0
        self.step_s = 0.0
        """How long the last forward pass took."""

    @property
    def has_room(self) -> bool:
        if self._ahead and len(self._sent) == 1:
            return _is_mostly_decoding(self._sent[0].op)
        return len(self._sent) < self._stages

    def begin(self, now: float) -> list[Forward | Sample]:
        """The next step's ops, if there is work. Each must be sent in a plan of its own."""
        new = []
        if self._ahead and (batch := self._scheduler.late_draws()):
            draws = [entry.chunk for entry in batch if isinstance(entry.chunk, LateDraw)]
            new.append(_Sent(batch, Sample(draws), now))
        if batch := self._scheduler.next_batch(changes=True, ahead=self._ahead):
            chunks = [entry.chunk for entry in batch if isinstance(entry.chunk, Chunk)]
            decodes = [entry.chunk for entry in batch if isinstance(entry.chunk, Decode)]
            new.append(_Sent(batch, Forward(chunks, decodes), now))
        self._sent += new
        return [sent.op for sent in new]

    def ended(self, outcomes: list[Outcome], now: float) -> None:
        sent = self._sent.popleft()
        if isinstance(sent.op, Forward):
            self.step_s = now - (max(sent.at, self._ended_at) if self._ahead else sent.at)
        self._ended_at = now
        self._scheduler.record(sent.batch, outcomes, now)


def _is_mostly_decoding(op: Forward | Sample) -> bool:
    if isinstance(op, Sample):
        return True
    prompt_tokens = sum(len(chunk.tokens) for chunk in op.chunks)
    return prompt_tokens <= PROMPT_TOKENS_PER_ROW * len(op.decodes)
