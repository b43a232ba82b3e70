"""A seeded walk through reuse, eviction, preemption, abort and hand-off, checked at each step."""

import random
from collections import Counter, deque

import pytest

from testing.simulation.checker import pages_are_conserved
from testing.simulation.ranks import VOCABULARY, extend, reference
from workers.engine.jobs import Job
from workers.engine.pages import PagePool
from workers.engine.scheduler import Scheduler, SchedulerLimits
from workers.engine.sequence import Sequence, Stage
from workers.messages import Outcome, Token


class Walk:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.size = rng.choice([1, 2, 4])
        limits = SchedulerLimits(
            1000, rng.choice([3, 50]), rng.choice([3, 32]), rng.choice([1, 3]), VOCABULARY
        )
        self.scheduler = Scheduler(PagePool(40 // self.size, self.size), limits)
        self.memory, self.in_flight, self.answers, self.seen = {}, deque(), {}, Counter()

    def submit(self):
        rng = self.rng
        prompt = [rng.randrange(2)] * rng.randint(1, 12) + rng.choices(range(3), k=rng.randrange(6))
        answer, request = [], rng.choice(["", "many", "many", "few"])
        job = Job(prompt, rng.randint(1, 16), cache_salt=rng.choice("aab"), request_id=request)
        sequence = Sequence(job, answer.append, 0, rng.choice([None, "prefill", "decode"]))
        self.answers[sequence] = answer
        self.scheduler.add(sequence)
        self.scheduler.enqueue(sequence)

    def _write(self, pages, salt, start, tokens):
        """Ranks run plans in order, so memory changes when a plan is made."""
        slots = [
            pages[at // self.size] * self.size + at % self.size for at in range(start + len(tokens))
        ]
        digest = 0
        for slot in slots[:start]:
            owner, token, stored = self.memory[slot]
            digest = extend(digest, token)
            assert (owner, stored) == (salt, digest)
        for slot, token in zip(slots[start:], tokens, strict=True):
            self.memory[slot] = (salt, token, digest := extend(digest, token))
        return Token(digest % VOCABULARY)

    def plan(self):
        cached = set(self.scheduler.pool._page_of)
        self.scheduler.admit(0)
        if len(self.in_flight) < self.scheduler.limits.pp_size:
            outcomes, batch = [], self.scheduler.next_batch()
            for entry in batch:
                chunk, salt = entry.chunk, entry.sequence.job.cache_salt
                token = self._write(chunk.pages, salt, chunk.start, chunk.tokens)
                outcomes.append(Outcome(token if chunk.draw else None))
            self.in_flight += [(batch, outcomes)] if batch else []
        self.seen["evictions"] += len(cached - set(self.scheduler.pool._page_of))

    def report(self):
        if self.in_flight:
            self.scheduler.record(*self.in_flight.popleft(), 0)

    def hand_off(self):
        for leg in [s for s in self.scheduler.live if self.rng.random() < 0.5]:
            if leg.stage is Stage.RECEIVING:
                lacking = leg.tokens[leg.planned :]
                first = self._write(leg.pages, leg.job.cache_salt, leg.planned, lacking)
                self.scheduler.commit(leg, first)
                self.seen["received"] += 1
            elif leg.stage is Stage.SENDING:
                self.scheduler.release(leg)
                self.scheduler.give(leg, leg.first)
                self.seen["sent"] += 1

    def abort(self):
        if self.scheduler.live:
            sequence = self.rng.choice(list(self.scheduler.live))
            self.seen[f"aborted {sequence.stage.name}"] += 1
            self.scheduler.close(sequence)
            self.scheduler.close(sequence)

    def flush(self):
        self.scheduler.pool.flush()

    def run(self):
        moves = [self.submit, self.plan, self.report, self.hand_off, self.abort, self.flush]
        for move in self.rng.choices(moves, [4, 16, 14, 6, 1, 0.2], k=400):
            move()
            pages_are_conserved(self.scheduler)
        for _ in range(2000):
            if self.scheduler.live:
                self.plan(), self.report(), self.hand_off()
        assert not self.scheduler.live and self.scheduler.pool.in_use == 0
        for sequence, steps in self.answers.items():
            assert [step.token.id for step in steps] == reference(sequence.job.prompt, len(steps))
        return self.seen + self.scheduler.counts


def test_pages_are_conserved_and_hold_what_they_should():
    seen = sum((Walk(seed).run() for seed in range(100)), Counter())

    happenings = ["evictions", "preemptions", "cached_tokens", "received", "sent"]
    happenings += [f"aborted {stage.name}" for stage in Stage if stage is not Stage.CLOSED]
    assert [name for name in happenings if seen[name] < 10] == []


def test_a_page_cannot_be_released_twice():
    pool = PagePool(2, 4)
    pages, _ = pool.reserve(1)
    pool.release(pages)

    with pytest.raises(RuntimeError, match="released twice"):
        pool.release(pages)


def test_the_least_recently_used_prefix_is_evicted_first():
    pool = PagePool(2, 4)
    for key in (b"old", b"new", b"old"):
        [page], _ = pool.reserve(1, [key])
        pool.publish(page, key)
        pool.release([page])

    pool.reserve(1)

    assert pool.reserve(1, [b"old"])[1] == 1
