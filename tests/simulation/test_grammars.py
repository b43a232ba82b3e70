"""The engine's side of grammars, on virtual time, with real matchers whose masks come late."""

import dataclasses
import itertools
import json
import random
from pathlib import Path

import jsonschema
import pytest
from tokenizers import Tokenizer

from testing.models import EOS, tiny_model
from testing.simulation.ranks import Rank
from tests.simulation.fleet import Fleet, Leg
from workers.engine.jobs import Job, RoomAddress
from workers.grammar.compiler import Compiler, GrammarError, next_mask
from workers.grammar.messages import Tokens
from workers.grammar.spec import Grammar, Json, Regex, refusal

TOKENIZER = Tokenizer.from_file(str(Path(tiny_model()) / "tokenizer.json"))
SIZE = TOKENIZER.get_vocab_size()
COMPILER = Compiler(Tokens(TOKENIZER.to_str(), SIZE, [EOS]))
ITEM = {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "integer", "maximum": 99}]}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 5, "maxItems": 6}
DOCUMENT = Job(
    [5, 6, 7], 400, stop_ids=frozenset([EOS]), grammar=Grammar(Json.of(SCHEMA, "f"), "f")
)
PLAIN = Job([5], 50)
ENDLESS = dataclasses.replace(PLAIN, grammar=Grammar(Regex("[a-z]{900}"), "f"))
_rooms = itertools.count(1)


@pytest.fixture(autouse=True)
def ranks_obey_masks(monkeypatch):
    pick = Rank._pick

    def masked(rank, chunk, digest):
        token = pick(rank, chunk, digest)
        if chunk.mask is None:
            return token
        bits = int.from_bytes(chunk.mask, "little")
        noise = random.Random(f"{chunk.end} {token}")
        return noise.choice([t for t in range(SIZE) if bits >> t & 1])

    monkeypatch.setattr(Rank, "_pick", masked)


class LateMasks:
    def __init__(self, worker, delay):
        self.worker, self.delay, self.matchers = worker, delay, {}
        worker.engine.masks.source = self
        scheduler = worker.engine.scheduler
        scheduler.limits = dataclasses.replace(scheduler.limits, vocab_size=SIZE)

    def advance(self, key, grammar, tokens):
        self.matchers[key] = self.matchers.get(key) or COMPILER.compile(grammar)
        try:
            result = next_mask(self.matchers[key], tokens)
        except GrammarError as error:
            result = refusal(grammar.param, str(error))
        self.worker.later(self.delay(grammar), self._deliver, key, result)

    def _deliver(self, key, result):
        self.worker.engine.masked(key, result, self.worker._turn())

    def release(self, key):
        self.matchers.pop(key, None)

    def flush(self):
        pass


def add(fleet, role="null", delay=None, **flags):
    worker, rng = fleet.add(role, **flags), random.Random(role)
    LateMasks(worker, delay or (lambda _: rng.choice([0, 0.001, 0.004, 0.06])))
    return worker


def send(job, worker, prefill=None):
    """The replies, as they come."""
    replies = []
    if prefill:
        job = dataclasses.replace(job, room=RoomAddress(str(prefill), 8998, next(_rooms)))
        prefill.submit(Leg(job, lambda _: None))
    worker.submit(Leg(job, replies.append))
    return replies


def settle(fleet, *workers):
    for _ in range(200):
        fleet.wait(0.5)
        if not any(worker.engine.scheduler.live for worker in workers):
            break
    fleet.wait(0.1)
    assert [worker.engine.masks.source.matchers for worker in workers] == [{}] * len(workers)


def ids(replies):
    return [step.token.id for step in replies]


@pytest.fixture
def unbroken():
    fleet = Fleet()
    replies = send(DOCUMENT, worker := add(fleet, delay=lambda _: 0))
    settle(fleet, worker)
    assert replies[-1].finish == "stop" and len(replies) > 20
    jsonschema.validate(json.loads(TOKENIZER.decode(ids(replies))), SCHEMA)
    return ids(replies)


@pytest.mark.parametrize("pp_size", [1, 2])
def test_a_resume_through_a_hand_off_is_exact_at_every_position(unbroken, pp_size):
    fleet = Fleet()
    prefill, decode = (add(fleet, role, pp_size=pp_size) for role in ("prefill", "decode"))
    cuts = range(len(unbroken))

    rests = [
        send(dataclasses.replace(DOCUMENT, output=unbroken[:cut]), decode, prefill) for cut in cuts
    ]
    settle(fleet, prefill, decode)

    assert [ids(rest) for rest in rests] == [unbroken[cut:] for cut in cuts]
    assert {rest[-1].finish for rest in rests} == {"stop"}


@pytest.mark.parametrize("pp_size", [1, 2])
def test_preemption_at_every_position_changes_nothing(unbroken, pp_size):
    fleet = Fleet()
    worker = add(fleet, pp_size=pp_size)
    scheduler, replies, preempted_at = worker.engine.scheduler, send(DOCUMENT, worker), set()
    admit = scheduler.admit

    def preempt_instead_of_admitting(now):
        for sequence in list(scheduler.holding):
            if sequence.generated not in preempted_at:
                preempted_at.add(sequence.generated)
                scheduler._preempt(sequence)
                worker._turn()
                return []
        return admit(now)

    scheduler.admit = preempt_instead_of_admitting
    settle(fleet, worker)

    assert ids(replies) == unbroken
    assert preempted_at == set(range(len(unbroken)))


def test_a_resume_that_breaks_the_grammar_is_refused_on_both_legs():
    fleet = Fleet()
    prefill, decode = add(fleet, "prefill"), add(fleet, "decode")

    replies = send(dataclasses.replace(DOCUMENT, output=TOKENIZER.encode("{").ids), decode, prefill)
    settle(fleet, prefill, decode)

    assert [(error.status, error.code) for error in replies] == [(400, "invalid_grammar")]


def test_an_error_that_comes_between_masks_ends_only_its_sequence():
    fleet = Fleet()
    worker = add(fleet, delay=lambda _: 0, token_s=0.01)
    doomed, other = send(ENDLESS, worker), send(ENDLESS, worker)
    fleet.wait(0.1)

    worker.engine.masked(0, error := refusal("f", "it is too slow"), worker._turn())
    settle(fleet, worker)

    assert (doomed[-1], len(other)) == (error, 50)


def test_quick_masks_keep_their_sequences_in_every_batch():
    fleet, rng = Fleet(), random.Random(0)
    worker = add(fleet, delay=lambda _: rng.uniform(0.0005, 0.003))

    steps, seconds_for = [], worker.seconds_for
    worker.seconds_for = lambda op: steps.append(op) or seconds_for(op)

    answers = [send(job, worker) for job in [PLAIN, ENDLESS] * 4]
    settle(fleet, worker)

    assert {len(answer) for answer in answers} == {50}
    assert len(steps) == 50


def test_a_slow_mask_and_a_flood_of_new_grammars_hold_nobody_up():
    fleet = Fleet()
    worker = add(fleet, delay=lambda grammar: 30 if grammar is DOCUMENT.grammar else 0.001)
    answers = [send(job, worker) for job in (PLAIN, ENDLESS)]

    for _ in range(200):
        send(DOCUMENT, worker)
        fleet.wait(0.004)

    assert [len(answer) for answer in answers] == [50, 50]
