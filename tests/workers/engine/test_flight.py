"""When a batch is sent ahead of the one that runs, on simulated workers and virtual time."""

import random

import pytest

from testing.simulation.checker import pages_are_conserved
from testing.simulation.ranks import VOCABULARY, reference
from tests.simulation.fleet import Fleet, Leg
from workers.engine.jobs import Job, RoomAddress

TOKEN_S = 0.004


def send(worker, job):
    replies = []
    worker.submit(leg := Leg(job, replies.append))
    return leg, replies


def ids(replies):
    return [step.token.id for step in replies]


def record_steps(worker):
    """The steps that the worker's only rank runs from now on."""
    steps, seconds_for = [], worker.seconds_for
    worker.seconds_for = lambda op: steps.append(op) or seconds_for(op)
    return steps


@pytest.mark.parametrize("off", [False, True])
def test_with_overlap_each_step_is_sent_before_its_token_is_known(off):
    fleet = Fleet()
    worker = fleet.add("null", TOKEN_S, disable_overlap_schedule=off)
    steps = record_steps(worker)

    _, replies = send(worker, Job([1, 2, 3], 20))
    fleet.wait(1)

    assert ids(replies) == reference([1, 2, 3], 20)
    assert len(steps) == 20, "a sequence that ends by length needs no extra step"
    assert {op.decodes[0].token is None for op in steps[2:]} == {not off}


def test_a_stop_costs_one_step_and_caches_what_it_would_without_overlap():
    prompt, cached, counts = [1, 2, 3], [], []
    answer = reference(prompt, 13)
    assert answer[-1] not in answer[:-1] and len(prompt + answer) % 4 == 0
    for off in (False, True):
        fleet = Fleet()
        worker = fleet.add("null", TOKEN_S, disable_overlap_schedule=off)
        steps = record_steps(worker)
        _, replies = send(worker, Job(prompt, 99, stop_ids=frozenset(answer[-1:])))
        fleet.wait(1)
        assert ids(replies) == answer
        cached.append(set(worker.engine.scheduler.pool._page_of))
        counts.append(len(steps))

    assert counts == [14, 13]
    assert cached[0] == cached[1] and len(cached[0]) == 3


def test_a_short_prompt_waits_for_only_one_chunk_of_a_long_one():
    fleet = Fleet()
    worker = fleet.add("null", TOKEN_S)
    steps = record_steps(worker)
    send(worker, Job([1] * 900, 1))
    fleet.wait(0.01)

    send(worker, Job([2, 3], 1))
    fleet.wait(2)

    assert [2, 3] in [chunk.tokens for chunk in steps[1].chunks]


@pytest.mark.parametrize("off", [False, True])
@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 1), (1, 2)])
def test_stops_cancels_preemptions_and_hand_offs_change_no_token(tp, pp, off):
    fleet, rng, asked = Fleet(), random.Random(1), []
    flags = {"tp_size": tp, "pp_size": pp, "disable_overlap_schedule": off}
    prefill = fleet.add("prefill", 1e-4, **flags)
    decode = fleet.add("decode", 1e-3, max_total_tokens=96, max_running_requests=6, **flags)

    for number in range(1, 61):
        prompt, stop = rng.choices(range(3), k=rng.randint(1, 12)), rng.randrange(VOCABULARY)
        room = RoomAddress(str(prefill), 8998, number) if number % 2 else None
        job = Job(prompt, 40, stop_ids=frozenset([stop]), room=room)
        if room:
            send(prefill, job)
        leg, replies = send(decode, job)
        fleet.wait(rng.uniform(0, 0.06))
        if left := number % 5 == 0:
            decode.cancel(leg)
        pages_are_conserved(decode.engine.scheduler)
        whole = reference(prompt, 40)
        asked.append((replies, whole[: whole.index(stop) + 1] if stop in whole else whole, left))
    fleet.wait(5)

    for replies, answer, left in asked:
        assert ids(replies) == (answer[: len(replies)] if left else answer)
    assert decode.engine.scheduler.counts["preemptions"]
    assert [worker.engine.scheduler.pool.in_use for worker in (prefill, decode)] == [0, 0]
