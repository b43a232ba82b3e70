"""Real ranks that keep slots and run ahead give the tokens of whole chunks, sent one at a time."""

import random
from collections import Counter, deque

import msgspec
import pytest

from testing.models import tiny_model
from testing.simulation.checker import pages_are_conserved
from tests.workers.rank import fake_cuda, fake_nccl
from tests.workers.rank.ranks import Local, Ranks, mask_of, random_prompts
from workers.engine.flight import InFlight
from workers.engine.jobs import Job
from workers.engine.pages import PagePool
from workers.engine.scheduler import Scheduler, SchedulerLimits
from workers.engine.sequence import Sequence
from workers.grammar.spec import Grammar, Regex
from workers.messages import Chunk, Draw, Forward, Plan, Sample, Sampling
from workers.rank.device import MOST_LAUNCHED

MODEL, PAGES, SLOTS = tiny_model(), 18, 4
SMALL = {"max_model_len": 64, "max_batch_size": SLOTS}
PENALTIES = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "repetition_penalty": 1.3}
GRAMMAR, STOPS = Grammar(Regex("any"), "f"), frozenset(range(0, 320, 5))
KINDS = [
    {},
    {"sampling": Sampling(0.9, 0.9, 40, seed=1, logprobs=2)},
    {"sampling": Sampling(logit_bias={7: 4.0, 8: 4.0}, **PENALTIES)},
    {"sampling": Sampling(1.0, seed=2, logprobs=1, **PENALTIES), "grammar": GRAMMAR},
    {"sampling": Sampling(logit_bias={5: 50.0}), "stop_ids": STOPS, "min_tokens": 6},
    {"stop_ids": STOPS, "grammar": GRAMMAR},
    {"stop_ids": STOPS},
    {"sampling": Sampling(**PENALTIES), "output": [9, 9, 4]},
]
PROMPTS = random_prompts(9, 1, 14, 6, 11, 3, 20, 5)
JOBS = [Job(prompt, 14, **kind) for prompt, kind in zip(PROMPTS, KINDS, strict=True)]


def mask_after(tokens):
    """A stand-in for a grammar, whose every mask depends on the token before it."""
    return mask_of(random.Random(tokens[-1]).sample(range(320), 20))


def one_at_a_time(worker, job):
    tokens, answer, start = job.prompt + job.output, [], 0
    while len(output := tokens[len(job.prompt) :]) < job.max_tokens:
        banned = sorted(job.stop_ids) if len(output) < job.min_tokens else []
        draw, mask = Draw(job.sampling, banned, job.prompt, output), mask_after(tokens)
        chunk = Chunk(start, tokens[start:], list(range(PAGES)), draw, mask=job.grammar and mask)
        [outcome] = worker.forward([chunk])
        start, tokens = len(tokens), [*tokens, outcome.token.id]
        answer.append(outcome.token)
        if outcome.token.id in job.stop_ids:
            break
    return answer


@pytest.fixture(scope="module")
def expected():
    worker = Local(MODEL, PAGES, **SMALL)
    return [one_at_a_time(worker, job) for job in JOBS]


class Queued:
    """Gives a local rank the interface of `Ranks`. It launches every plan that it is allowed to."""

    def __init__(self, worker):
        self._executor, self._plans = worker.executor, deque()

    def plan(self, op):
        self._executor.launch(Plan(1, [op]))
        self._plans += self._executor.finished(interrupted=lambda: True)

    def outcomes(self):
        self._plans += self._executor.finished(interrupted=lambda: bool(self._plans))
        return self._plans.popleft().outcomes


def check(worker, expected, overlap=True, stages=1):
    """Run all jobs at once in a pool too small for them, and count what the plans held."""
    scheduler = Scheduler(PagePool(PAGES, 4), SchedulerLimits(64, SLOTS, 8, stages, 320))
    flight, seen, sent = InFlight(scheduler, overlap), Counter(), 0
    answers = [[] for _ in JOBS]
    for job, answer in zip(JOBS, answers, strict=True):
        scheduler.add(sequence := Sequence(job, answer.append, 0))
        scheduler.enqueue(sequence)
    while scheduler.live or sent:
        scheduler.admit(0)
        for sequence in scheduler.holding:
            sequence.mask = sequence.job.grammar and mask_after(sequence.tokens)
        while flight.has_room and (ops := flight.begin(0)):
            for op in ops:
                worker.plan(op)
                sent += 1
                seen["late draws"] += isinstance(op, Sample)
                for decode in getattr(op, "decodes", ()):
                    seen["on the device" if decode.token is None else "in the plan"] += 1
        if sent:
            flight.ended(worker.outcomes(), 0)
            sent -= 1
        pages_are_conserved(scheduler)

    for answer, tokens in zip(answers, expected, strict=True):
        assert [step.token.id for step in answer] == [token.id for token in tokens]
        logprobs = [step.token.logprob for step in answer]
        assert logprobs == pytest.approx([token.logprob for token in tokens], abs=1e-3)
    assert scheduler.counts["preemptions"] and not scheduler.pool.in_use
    assert {answer[-1].finish for answer in answers} == {"stop", "length"}
    runs_ahead = overlap and stages == 1
    assert bool(seen["on the device"]) == bool(seen["late draws"]) == runs_ahead
    assert seen["in the plan"]


@pytest.mark.parametrize("overlap", [True, False])
def test_one_rank(expected, overlap):
    check(Queued(Local(MODEL, PAGES, **SMALL)), expected, overlap)


def test_a_gpu_replays_graphs_on_tokens_that_the_host_has_not_seen(expected, fake_gpu):
    check(Queued(Local(MODEL, PAGES, device="cuda", **SMALL)), expected)
    assert fake_gpu["replays"] > 20


@pytest.mark.parametrize(
    ("tp", "pp", "device"), [(2, 1, "cpu"), (2, 2, "cpu"), (2, 1, "cuda")], ids=str
)
def test_several_ranks(expected, tp, pp, device):
    prepare = fake_nccl.prepare if device == "cuda" else None
    with Ranks(MODEL, tp, pp, prepare, device=device, **SMALL) as worker:
        check(worker.ready(PAGES), expected, stages=pp)


def test_a_busy_gpu_takes_more_plans_up_to_a_bound_and_keeps_each_result(fake_gpu, monkeypatch):
    worker, asked = Local(MODEL, PAGES, device="cuda", **SMALL), Counter()
    steps = [Forward([Chunk(0, [9 + i], [i], Draw(Sampling()))]) for i in range(3 * MOST_LAUNCHED)]
    alone = [worker.forward(step.chunks) for step in steps]

    def slow(event):
        asked[event] += 1
        return asked[event] > 2 * MOST_LAUNCHED

    monkeypatch.setattr(fake_cuda.Event, "query", slow)
    dones, queued = [], []
    for number, step in enumerate(steps, 1):
        worker.executor.launch(Plan(number, [step]))
        queued.append(number - len(dones))
        dones += worker.executor.finished(interrupted=lambda: number < len(steps))  # noqa: B023

    assert max(queued) == MOST_LAUNCHED
    assert [done.outcomes for done in dones] == alone


def test_a_running_sequence_costs_a_plan_the_same_few_bytes_at_any_length():
    def plan_bytes(length):
        scheduler = Scheduler(PagePool(4096, 4), SchedulerLimits(10_000, 1, 10_000, 1, 320))
        job = Job(list(range(300)), 9000, Sampling(**PENALTIES), output=[5] * length)
        scheduler.add(sequence := Sequence(job, print, 0))
        scheduler.enqueue(sequence)
        scheduler.admit(0)
        flight = InFlight(scheduler, overlap=True)
        flight.begin(0)
        return len(msgspec.msgpack.encode(flight.begin(0)))

    assert plan_bytes(1) == plan_bytes(8001) < 32
