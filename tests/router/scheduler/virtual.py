"""The real scheduler on virtual time, in front of prefills that batch and decodes that do not."""

import heapq
import itertools
import math
from collections import defaultdict, deque
from dataclasses import dataclass

from router.placement.prefixes import Prompt
from router.placement.requests import PlacementRequest
from router.scheduler.scheduler import Scheduler
from router.scheduler.shares import ANYONE, Share
from tests.router.placement.test_placement import placer_of

RATE, BATCH_TOKENS, BATCH_COST = 10_000, 4096, 200
GAP_S, OUTPUT, HOP_S = 0.02, 20, 0.001


@dataclass(eq=False)
class Job:
    tokens: int
    share: Share
    arrived: float
    sent: float = math.inf
    prefilled: float = math.inf
    booking: object = None
    streams: bool = True

    @property
    def held_s(self):
        return self.sent - self.arrived


class Cluster:
    def __init__(self, *workers, holds=True, lanes=0):
        """With `lanes`, a prefill runs that many prompts side by side instead of batching."""
        self.placer = placer_of(*workers)
        self.scheduler = Scheduler(self.placer, holds)
        self.now, self.jobs, self.tickets = 0.0, [], {}
        self.slowdown = defaultdict(lambda: 1.0)
        self.is_stuck = lambda job: False
        self._events, self._order, self._timer_at = [], itertools.count(), math.inf
        self._queues, self._busy = defaultdict(deque), set()
        self._lanes = defaultdict(lambda: [0.0] * lanes)
        self._sweep()

    def at(self, when, action, *arguments):
        heapq.heappush(self._events, (when, next(self._order), action, arguments))

    def run(self, seconds):
        end = self.now + seconds
        while self._events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = end

    def ask(self, tokens, share=ANYONE, streams=True, model="m"):
        self.jobs.append(job := Job(tokens, share, self.now, streams=streams))
        prompt = Prompt([len(self.jobs)], 4 * tokens, tokens)
        request = PlacementRequest(model, prompt, streams=streams)
        answer = self.scheduler.submit(request, share, self.now, self.now)
        if isinstance(answer, int):
            self.tickets[answer] = job
            self.advance()
        else:
            self._send(job, answer)
        return job

    def stream_of(self, count, every_s, tokens, share=ANYONE):
        """Requests that arrive at a steady rate, while time runs."""
        jobs = []
        for _ in range(count):
            jobs.append(self.ask(tokens, share))
            self.run(every_s)
        return jobs

    def warm(self):
        for tokens in (10, 1000, 3000) * 4:
            self.stream_of(1, 1, tokens)
        return self

    def advance(self):
        for ticket, booking in self.scheduler.decide(self.now):
            self._send(self.tickets.pop(ticket), booking)
        if self.scheduler.wake_at < self._timer_at:
            self._timer_at = max(self.scheduler.wake_at, self.now + HOP_S)
            self.at(self._timer_at, self._wake, self._timer_at)

    def _wake(self, when):
        if when == self._timer_at:
            self._timer_at = math.inf
            self.advance()

    def _sweep(self):
        self.placer.review(self.now)
        self.advance()
        self.at(self.now + 0.1, self._sweep)

    def _send(self, job, booking):
        job.sent, job.booking = self.now, booking
        if booking and not self.is_stuck(job):
            self.at(self.now + HOP_S, self._arrive, job, booking.prefill_id or booking.decode_id)

    def _arrive(self, job, name):
        if lanes := self._lanes[name]:
            heapq.heapreplace(lanes, end := max(self.now, lanes[0]) + job.tokens / RATE)
            self.at(end, self._prefilled, job)
            return
        self._queues[name].append([job.tokens, job])
        if name not in self._busy:
            self._batch(name)

    def _batch(self, name):
        queue, left, ended = self._queues[name], BATCH_TOKENS, []
        if not queue:
            self._busy.remove(name)
            return
        self._busy.add(name)
        while queue and left:
            taken = min(left, queue[0][0])
            left, queue[0][0] = left - taken, queue[0][0] - taken
            if not queue[0][0]:
                ended.append(queue.popleft()[1])
        end = self.now + (BATCH_COST + BATCH_TOKENS - left) / RATE * self.slowdown[name]
        for job in ended:
            self.at(end + HOP_S, self._prefilled, job)
        self.at(end, self._batch, name)

    def _prefilled(self, job):
        job.prefilled = self.now
        if job.streams or job.booking.prefill_id:
            self.placer.prefilled(job.booking, self.now)
            self.advance()
        self.at(self.now + OUTPUT * GAP_S * self.slowdown[job.booking.decode_id], self._end, job)

    def _end(self, job):
        self.placer.answered(job.booking, OUTPUT, self.now)
        self.placer.release(job.booking)
