"""Affinity has a bound on load, and a request goes where it fits, under every policy."""

from collections import Counter
from dataclasses import replace
from typing import get_args

import pytest

from bootstrap.records import Load
from router.placement.policies import PolicyName
from tests.router.placement.test_placement import facts, names, placer_of, serve, worker

every_policy = pytest.mark.parametrize("policy", get_args(PolicyName))


def open_streams(placer, requests):
    """How many streams the busiest decode holds, once every request has its first token."""
    held = Counter()
    for now, request in enumerate(requests):
        placer.prefilled(booking := placer.place(request, now), now + 0.1)
        held[booking.decode_id] += 1
    return max(held.values())


def questions():
    asked = (facts("system prompt", 8000, f"question {n}") for n in range(100))
    return [replace(request, routing_key="one key") for request in asked]


@every_policy
def test_a_shared_system_prompt_spreads_over_plain_workers(policy):
    assert open_streams(placer_of("b1", "b2", "b3", "b4", policy=policy), questions()) <= 41


@every_policy
def test_a_shared_system_prompt_spreads_over_decodes_that_prefill(policy):
    placer = placer_of("p1", "d1", "d2", "d3", "d4", policy=policy, min_handoff=500)
    assert open_streams(placer, questions()) <= 41


@every_policy
def test_the_one_decode_of_a_new_kind_gets_no_more_than_its_part(policy):
    old = [worker(name, kv_format="old") for name in ("p1", *(f"d{n}" for n in range(7)))]
    new = [worker(name, kv_format="new") for name in ("p2", "d7")]
    placer = placer_of(*old, *new, policy=policy)
    assert open_streams(placer, [facts(topic, 250) for topic in range(160)]) <= 35


@every_policy
@pytest.mark.parametrize("small", [{"load": Load(total_tokens=1024)}, {"max_model_len": 1024}])
def test_a_request_goes_only_where_it_fits(policy, small):
    busy = worker("d2", load=Load(total_tokens=8192, running=64))
    placer = placer_of("p1", worker("p2", **small), worker("d1", **small), busy, policy=policy)
    assert {serve(placer, facts(topic, 1500)) for topic in range(20)} == {("p1", "d2")}
    long_answers = [replace(facts(topic, 8), max_tokens=1500) for topic in range(20)]
    assert {serve(placer, request)[1] for request in long_answers} == {"d2"}
    assert "d1" in {serve(placer, facts(topic, 100))[1] for topic in range(20)}


def test_a_request_that_seems_to_fit_nowhere_goes_to_the_largest_worker_that_is_left():
    placer = placer_of(worker("b1", max_model_len=100), worker("b2", max_model_len=500))
    assert serve(placer, facts()) == (None, "b2")
    assert serve(placer, replace(facts(), avoid=frozenset({"b2"}))) == (None, "b1")


def test_the_backlog_of_a_plain_worker_shrinks_while_it_has_open_streams():
    placer = placer_of("b1")
    placer.prefilled(placer.place(facts("streaming"), 0), 1)
    assert names(booking := placer.place(facts("computing"), 1)) == (None, "b1")
    assert booking.decode.backlog(1.5, mean_rate=1000) == 500
