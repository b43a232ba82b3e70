"""One request cannot keep another waiting, and is not starved in turn. Time is counted in steps."""

import itertools
from dataclasses import replace

import pytest

from testing.simulation.checker import pages_are_conserved
from workers.engine.jobs import Job
from workers.engine.pages import PagePool
from workers.engine.scheduler import Scheduler, SchedulerLimits
from workers.engine.sequence import Sequence, Stage
from workers.messages import Decode, Outcome, Token

ROLES = [None, "decode"]


class Worker:
    """A scheduler whose ranks, and whose peers, answer within the step."""

    def __init__(self, leg=None, pages=256, max_running=256, chunk_tokens=512):
        limits = SchedulerLimits(4096, max_running, chunk_tokens, 1, 50)
        self.scheduler, self.leg = Scheduler(PagePool(pages, 16), limits), leg
        self._numbers = itertools.count()

    def ask(self, n=1, prompt=8, max_tokens=4, priority=0):
        """Send a request's samples one by one, as a router does."""
        name, samples = f"request {next(self._numbers)}", []
        for sample in range(n):
            job = Job([1] * prompt, max_tokens, cache_salt=f"{name} {sample}", request_id=name)
            job = replace(job, priority=priority)
            samples.append(Sequence(job, lambda _: None, 0, self.leg))
            self.scheduler.add(samples[-1])
            self.scheduler.enqueue(samples[-1])
        return samples

    def step(self, count=1):
        scheduler = self.scheduler
        for _ in range(count):
            scheduler.admit(0)
            batch = scheduler.next_batch(changes=True)
            draws = [isinstance(entry.chunk, Decode) or entry.chunk.draw for entry in batch]
            scheduler.record(batch, [Outcome(Token(2) if draw else None) for draw in draws], 0)
            for sequence in list(scheduler.holding):
                if sequence.stage is Stage.RECEIVING:
                    scheduler.commit(sequence, Token(2))
                elif sequence.stage is Stage.SENDING:
                    scheduler.give(sequence, sequence.first)

    def steps_to_finish(self, samples, each_step=lambda: None, limit=2000):
        for steps in range(limit):
            if all(sample.stage is Stage.CLOSED for sample in samples):
                pages_are_conserved(self.scheduler)
                return steps
            each_step()
            self.step()
        return limit


@pytest.mark.parametrize("leg", ROLES)
@pytest.mark.parametrize("head_start", [0, 20, 300], ids=["at-once", "pool-half-used", "pool-full"])
@pytest.mark.parametrize(("hogs", "n"), [(1, 1), (1, 4), (3, 1)])
def test_a_small_request_does_not_wait_for_requests_with_many_samples(leg, head_start, hogs, n):
    worker = Worker(leg)
    for _ in range(hogs):
        worker.ask(n=128, max_tokens=1000)
    worker.step(head_start)

    assert worker.steps_to_finish(worker.ask(n, max_tokens=40)) <= 40 + 4


@pytest.mark.parametrize("leg", ROLES)
def test_samples_that_take_every_running_place_give_one_up(leg):
    worker = Worker(leg, pages=4096, max_running=16)
    worker.ask(n=128, max_tokens=1000)
    worker.step(5)

    assert worker.steps_to_finish(worker.ask()) <= 5
    assert worker.scheduler.counts["preemptions"] == 1


@pytest.mark.parametrize("leg", ROLES)
@pytest.mark.parametrize("n", [1, 2])
def test_many_samples_keep_about_half_of_a_worker_that_is_flooded_with_small_requests(leg, n):
    alone, flooded = Worker(leg, max_running=16), Worker(leg, max_running=16)
    usual = alone.steps_to_finish(alone.ask(n=64, max_tokens=30))
    samples = flooded.ask(n=64, max_tokens=30)
    flooded.step()

    steps = flooded.steps_to_finish(samples, lambda: [flooded.ask(n) for _ in range(6)])

    assert usual < steps <= 2.5 * usual
    assert flooded.scheduler.counts["preemptions"] <= 16


@pytest.mark.parametrize("leg", ROLES)
def test_a_prompt_that_needs_the_whole_pool_is_not_overtaken_for_ever(leg):
    worker = Worker(leg)
    worker.ask(n=8, max_tokens=50)
    worker.step()

    assert worker.steps_to_finish(worker.ask(prompt=4000), lambda: worker.ask(2, 8, 20)) < 100


@pytest.mark.parametrize("leg", [None, "prefill"])
def test_long_prompts_hold_up_a_short_one_for_a_step_and_a_long_one_for_a_turn(leg):
    worker = Worker(leg, pages=4096, chunk_tokens=100)
    worker.ask(n=32, prompt=1000, max_tokens=1)
    worker.step(25)

    assert worker.steps_to_finish(worker.ask(max_tokens=1)) == 1
    assert worker.steps_to_finish(worker.ask(prompt=1000, max_tokens=1)) <= 30


def test_a_long_prompt_keeps_half_of_each_step_beside_a_flood_of_short_ones():
    worker = Worker("prefill", chunk_tokens=100)

    steps = worker.steps_to_finish(worker.ask(prompt=1000), lambda: worker.ask(n=20))

    assert steps <= 20


def test_requests_with_one_sample_are_admitted_in_the_order_of_their_arrival():
    worker = Worker(max_running=1)
    samples = [worker.ask(max_tokens=tokens)[0] for tokens in (9, 2, 5, 1)]
    order = []

    worker.steps_to_finish(samples, lambda: order.extend(worker.scheduler.admit(0)))

    assert order == samples


@pytest.mark.parametrize("leg", [*ROLES, "prefill"])
def test_a_higher_priority_is_admitted_first(leg):
    worker = Worker(leg, max_running=1)
    low, usual, high = (worker.ask(priority=priority) for priority in (-1, 0, 3))

    worker.steps_to_finish(high)
    assert Stage.CLOSED not in (usual[0].stage, low[0].stage)
    worker.steps_to_finish(usual)
    assert low[0].stage is not Stage.CLOSED


def test_a_low_priority_is_not_starved():
    worker = Worker(max_running=1)
    low = worker.ask(priority=-1)

    assert 8 < worker.steps_to_finish(low, lambda: worker.ask(priority=1)) < 50


@pytest.mark.parametrize(("prompt", "is_claimed"), [(3500, True), (3700, False)])
def test_a_long_prompts_claim_leaves_a_running_stream_more_room(prompt, is_claimed):
    worker = Worker("decode")
    worker.ask(max_tokens=2000)
    worker.step()

    [claim] = worker.ask(prompt=prompt)

    assert (claim in worker.scheduler.admit(0)) == is_claimed
