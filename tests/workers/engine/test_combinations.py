"""Grammars, samples, cancels, preemption, flushes and changes of role at once, on virtual time."""

import contextlib
import random
from collections import Counter
from dataclasses import replace

import pytest

from bootstrap.records import RoleRequest
from pdcore.errors import ApiError
from testing.simulation.checker import pages_are_conserved
from tests.simulation.fleet import Fleet, Leg
from tests.simulation.test_grammars import (
    DOCUMENT,
    ENDLESS,
    PLAIN,
    add,
    ids,
    ranks_obey_masks,  # noqa: F401
    send,
    settle,
)
from workers.engine.jobs import Job, RoomAddress
from workers.engine.pages import PagePool
from workers.engine.scheduler import Scheduler, SchedulerLimits
from workers.engine.sequence import Sequence

JOBS = [
    replace(kind, prompt=[1] * length + [length], max_tokens=count, stop_ids=kind.stop_ids | {9})
    for kind in (DOCUMENT, ENDLESS, PLAIN)
    for length, count in ((0, 30), (7, 1), (7, 2), (12, 25), (21, 18))
]


def undisturbed_answers():
    fleet = Fleet()
    worker = add(fleet, disable_overlap_schedule=True)
    answers = [send(job, worker) for job in JOBS]
    settle(fleet, worker)
    return [ids(answer) for answer in answers]


class History:
    def __init__(self, seed, recurrent, answers):
        self.rng = rng = random.Random(seed)
        self.fleet, self.answers = Fleet(serial=rng.random() < 0.5), answers
        self.fleet.cluster.recurrent = recurrent
        self.workers = [self._add(role) for role in ("prefill", "decode", "decode")]
        self.asked, self.legs, self.cancelled = [], [], set()

    def _add(self, role):
        rng = self.rng
        return add(
            self.fleet,
            role,
            max_total_tokens=rng.choice([64, 128]),
            max_running_requests=rng.choice([2, 6]),
            chunked_prefill_size=rng.choice([6, 32]),
            handoff_piece_tokens=rng.choice([5, 64]),
            pp_size=rng.choice([1, 1, 2]),
            drain_timeout=rng.choice([0.5, 30]),
            room_timeout=5,
        )

    def _with_role(self, role):
        return self.rng.choice([w for w in self.workers if w.role == role] or [None])

    def ask(self):
        rng, prefill, decode = self.rng, self._with_role("prefill"), self._with_role("decode")
        job, answer = rng.choice(list(zip(JOBS, self.answers, strict=True)))
        cut = rng.choice([0, rng.randrange(len(answer))])
        job = replace(job, output=answer[:cut], request_id=f"request {len(self.asked)}")
        for _ in range(rng.choice([1, 1, 4])):
            number, replies, told = len(self.asked) + 1, [], []
            self.asked.append((replies, answer[cut:]))
            if prefill and decode and rng.random() < 0.7:
                sample = replace(job, room=RoomAddress(str(prefill), 8998, number))
                self._submit(number, prefill, Leg(replace(sample, role="prefill"), told.append))
                if told:  # It was refused, so a router would drop the other leg.
                    replies += told
                    continue
                self._submit(number, decode, Leg(replace(sample, role="decode"), replies.append))
            else:
                self._submit(number, rng.choice(self.workers), Leg(job, replies.append))

    def _submit(self, number, worker, leg):
        worker.submit(leg)
        self.legs.append((number, worker, leg))

    def cancel(self):
        if self.legs:
            number, worker, leg = self.rng.choice(self.legs[-12:])
            self.cancelled.add(number)
            worker.cancel(leg)

    def flush(self):
        self.rng.choice(self.workers).engine.flush_cache()

    def change_role(self):
        worker = self.rng.choice(self.workers)
        role = "decode" if worker.role == "prefill" else "prefill"
        with contextlib.suppress(ApiError):  # It refuses while its last change is under way.
            worker.roles.request(RoleRequest(role=role), worker._turn())

    def run(self):
        moves = [self.ask, self.cancel, self.flush, self.change_role]
        for move in self.rng.choices(moves, [20, 12, 2, 1], k=80):
            move()
            self.fleet.wait(self.rng.choice([0.0003, 0.004, 0.03, 0.2]))
            for worker in self.workers:
                pages_are_conserved(worker.engine.scheduler)
        settle(self.fleet, *self.workers)
        seen = Counter()
        for worker in self.workers:
            scheduler, end = worker.engine.scheduler, worker.engine.end
            assert not (worker.engine.stopped or scheduler.live or scheduler.pool.in_use)
            assert sorted(scheduler._free_slots) == list(range(scheduler.limits.max_running))
            assert not end.counts["links_broken"]
            seen += scheduler.counts + end.counts + Counter(changes=worker.roles.changes)
        for number, (replies, answer) in enumerate(self.asked, 1):
            error = replies.pop() if replies and isinstance(replies[-1], ApiError) else None
            cut_short = error or number in self.cancelled
            assert ids(replies) == (answer[: len(replies)] if cut_short else answer)
            if error and number not in self.cancelled:
                assert error.code == "draining", error.message
        return seen


@pytest.mark.parametrize("recurrent", [False, True])
def test_no_mix_of_features_changes_a_token_leaks_or_blames_a_link(recurrent):
    answers = undisturbed_answers()

    seen = sum((History(seed, recurrent, answers).run() for seed in range(6)), Counter())

    happenings = ("preemptions", "cached_tokens", "handoffs", "changes")
    assert [name for name in happenings if seen[name] < 10] == []


def test_a_preempted_sample_does_not_take_back_the_pages_that_another_request_waits_for():
    scheduler = Scheduler(PagePool(16, 4), SchedulerLimits(1000, 8, 100, 1, 50))

    def enqueue(request, length):
        job = Job([len(scheduler.live)] * length, 30, request_id=request)
        scheduler.add(sequence := Sequence(job, lambda _: None, 0))
        scheduler.enqueue(sequence)
        return sequence

    first, second = enqueue("pair", 20), enqueue("pair", 20)
    scheduler.admit(0)
    scheduler._preempt(first)  # It comes back after its sibling, and so becomes the surplus.
    scheduler.admit(0)
    large = enqueue("large", 50)

    assert [scheduler.admit(0) for _ in range(5)] == [[]] * 5
    assert scheduler.counts["preemptions"] == 2
    scheduler.close(second)
    assert scheduler.admit(0) == [large]
