"""Placement and recovery, with the time given and no sockets."""

import contextlib
from collections import Counter
from random import Random
from typing import get_args

import pytest

from bootstrap.records import LinkStatus, Load, Worker
from pdcore.errors import ApiError, Cause, Incident
from router.attempt.recovery import Recovery, RetryBudget, RetryRules
from router.failures import Kind, failure
from router.placement.breaker import Breaker, BreakerRules
from router.placement.fleet import MOST_HASHES_EACH, Fleet
from router.placement.placer import Placer
from router.placement.policies import CacheAware, PolicyName, policy_named
from router.placement.prefixes import PrefixIndex, Prompt
from router.placement.requests import PlacementRequest

ROLES = {"p": "prefill", "d": "decode", "b": "both"}


def worker(name, **fields):
    fields = {"state": "ready", "model": "m", "dialect": "native"} | fields
    return Worker(id=name, url=f"http://{name}:1", role=ROLES[name[0]], **fields)


def placer_of(*workers, policy="least_work", min_handoff=0):
    fleet, chosen = Fleet(BreakerRules()), policy_named(policy, CacheAware(), Random(0))
    for entry in workers:
        fleet.update(worker(entry) if isinstance(entry, str) else entry, 0)
    return Placer(fleet, chosen, chosen, min_handoff)


def facts(topic="a", tokens=1000, more=""):
    text = (Random(topic).randbytes(2 * tokens).hex() + more).encode()
    return PlacementRequest("m", Prompt.of(text, len(text) // 4))


def names(booking):
    return booking.prefill and booking.prefill.worker.id, booking.decode.worker.id


def serve(placer, request, now=0):
    placer.release(booking := placer.place(request, now))
    return names(booking)


def test_work_is_counted_in_tokens_not_in_requests():
    placer = placer_of("p1", "p2", "d1")
    long, _ = names(placer.place(facts("long", 50_000), 0))
    assert long not in {names(placer.place(facts(topic), 0))[0] for topic in range(20)}


def test_a_conversation_stays_with_its_prefix_until_the_queue_there_costs_more():
    placer = placer_of("p1", "p2", "p3", "d1")
    home, _ = serve(placer, facts("chat", 4000))
    assert {serve(placer, facts("chat", 4000, f"turn {n}"))[0] for n in range(9)} == {home}
    placer.place(facts("chat", 4000, "x" * 400_000), 0)
    assert serve(placer, facts("chat", 4000, "next"))[0] != home


@pytest.mark.parametrize("change", [{"boot_id": "new"}, {"cache_epoch": 1}])
def test_a_restart_or_a_flush_forgets_the_cache(change):
    placer = placer_of("p1", "d1")
    serve(placer, facts())
    assert placer.place(facts(), 0).work == 1
    placer.fleet.update(worker("p1", **change), 0)
    assert placer.place(facts(), 0).work == 1000


def test_the_index_forgets_as_the_cache_evicts_and_is_bounded():
    index, first = PrefixIndex(capacity=5000), facts("first").prompt
    index.add(first, MOST_HASHES_EACH)
    for topic in range(5):
        assert index.uncached(first) == 1
        index.add(facts(topic).prompt, MOST_HASHES_EACH)
    assert index.uncached(first) == 1000
    index = PrefixIndex(capacity=10**9)
    for topic in range(300):
        index.add(last := facts(topic).prompt, 200)
        assert len(index) <= 200 and index.uncached(last) == 1


def test_replicas_break_ties_alike_and_spread_them():
    workers = ["p1", "p2", "p3", "p4", "d1", "d2"]
    one, other = placer_of(*workers), placer_of(*reversed(workers))
    pairs = [serve(one, facts(topic)) for topic in range(400)]
    assert pairs == [serve(other, facts(topic)) for topic in range(400)]
    assert min(Counter(prefill for prefill, _ in pairs).values()) > 70


def test_a_faster_prefill_is_learned_and_given_more():
    placer, rates = placer_of("p1", "p2", "d1"), {"p1": 4000, "p2": 1000}
    free_at, running, waits = dict.fromkeys(rates, 0.0), [], []
    for number in range(600):
        now = number * 0.5
        for done, booking in sorted(running, key=lambda item: item[0]):
            if done <= now:
                running.remove((done, booking))
                placer.prefilled(booking, done)
                placer.release(booking)
        name, _ = names(booking := placer.place(facts(number), now))
        free_at[name] = max(free_at[name], now) + booking.work / rates[name]
        running.append((free_at[name], booking))
        waits.append(free_at[name] - now)
    assert max(waits[:20]) == 1 and sum(waits[-100:]) / 100 < 0.3


def test_a_decode_is_chosen_by_its_link_its_free_kv_and_its_load():
    full = worker("d1", load=Load(used_tokens=9500, total_tokens=10_000))
    busy = worker("d2", load=Load(running=4, total_tokens=10_000))
    placer = placer_of("p1", full, busy, worker("d3", load=Load(total_tokens=10_000)))
    assert serve(placer, facts()) == ("p1", "d3")
    broken = LinkStatus(peer="p1:1", peer_id="p1", state="broken")
    placer.fleet.update(worker("d3", links=(broken,)), 0)
    assert serve(placer, facts(), 1) == ("p1", "d2")
    assert serve(placer, facts(), 60) == ("p1", "d3")  # only use rebuilds a link


def test_only_workers_that_can_exchange_kv_are_paired():
    other = {"dialect": "sglang"}
    placer = placer_of(worker("p1", kv_format="a", **other), worker("d1", kv_format="b", **other))
    placer.fleet.update(worker("d2", dialect="trtllm"), 0)
    assert placer.place(facts(), 0) is None and not placer.can_serve("m", 0)
    assert "dialect or KV format" in placer.fleet.trouble("m", 0)[0]
    placer.fleet.update(worker("p2", kv_format="b", **other), 0)
    assert {serve(placer, facts(topic)) for topic in range(9)} == {("p2", "d1")}


def test_a_prompt_with_few_uncached_tokens_skips_the_hand_off():
    placer = placer_of("p1", "d1", "d2", min_handoff=300)
    assert serve(placer, facts("short", 100))[0] is None
    prefill, decode = serve(placer, facts("long", 2000))
    assert prefill == "p1"
    placer.fleet.update(worker(decode, load=Load(running=3)), 0)
    assert serve(placer, facts("long", 2000, " and a little")) == (None, decode)
    foreign = placer_of(*(worker(n, dialect="sglang") for n in ("p1", "d1")), min_handoff=300)
    assert serve(foreign, facts("short", 100)) == ("p1", "d1")


def test_a_large_fleet_is_sampled_yet_keeps_prefixes_and_uses_everyone():
    placer = placer_of(*(f"{role}{n}" for role in "pd" for n in range(200)))
    pairs = [names(placer.place(facts(topic), 0)) for topic in range(1000)]
    for side in zip(*pairs, strict=True):
        assert len(set(side)) == 200 and max(Counter(side).values()) <= 7
    assert serve(placer, facts(5, more="next turn"))[0] == pairs[5][0]


@pytest.mark.parametrize("policy", get_args(PolicyName))
def test_every_policy_uses_every_ready_worker_and_no_other(policy):
    placer = placer_of("p1", "p2", "d1", "d2", worker("p3", state="draining"), policy=policy)
    bookings = [placer.place(facts(topic), 0) for topic in range(40)]
    assert {name for booking in bookings for name in names(booking)} == {"p1", "p2", "d1", "d2"}
    for booking in bookings * 2:
        placer.release(booking)
    assert {(s.queued, s.held, s.load) for (s,) in placer.fleet.targets.values()} == {(0, 0, 0)}


def test_a_breaker_opens_is_tried_again_and_closes():
    breaker = Breaker(BreakerRules(failures=2, successes=2, open_s=5, window_s=100))
    for now in (0, 200):  # too far apart to add up
        breaker.failed(now)
    assert not breaker.is_open(200)
    breaker.failed(201)
    assert breaker.is_open(205) and not breaker.is_open(206)
    breaker.succeeded(206)
    breaker.failed(207)  # still on trial
    assert breaker.is_open(211)
    for now in (212, 213):
        breaker.succeeded(now)
    breaker.failed(214)
    assert not breaker.is_open(214)


def fail_all(placer, kind, owner, budget=None, rules=None, incident=None):
    """Fail every attempt of one request alike. Gives the pairs tried, and the client's error."""
    recovery = Recovery(rules or RetryRules(), budget or RetryBudget(), placer)
    tried = []
    try:
        while booking := recovery.place(facts(), 0) or recovery.place(facts(), 0, again=True):
            tried.append(names(booking))
            placer.release(booking)
            blamed = owner if booking.prefill else "decode"
            failed = failure(kind, blamed, 502, "x", f"try {len(tried)}")
            failed.error.incident = incident
            recovery.failed(booking, failed, 0, True)
    except ApiError as error:
        return tried, error
    return tried, recovery.cause


@pytest.mark.parametrize(
    ("kind", "rank", "most"),
    [
        ("exit", 1, 2),
        ("stuck", 1, 2),
        ("exception", None, 2),
        ("unreachable", 1, 5),
        ("silent", 0, 5),
    ],
)
def test_a_request_is_suspected_only_of_crashes_that_it_could_cause(kind, rank, most):
    incident = Incident(worker="w", at=0, cause=Cause(kind=kind, rank=rank, error="boom"))
    placer = placer_of(*(f"b{n}" for n in range(9)))
    tried, error = fail_all(placer, Kind.CRASHED, "decode", incident=incident)
    assert (len(tried), error.code) == (most, "request_aboard_crashes")


def test_a_stream_goes_on_only_with_the_weights_that_began_it():
    old, new = {"fingerprint": "old"}, {"fingerprint": "new"}
    placer, request = placer_of(worker("p1", **new), worker("d1", **new)), facts()
    request.begun_by = worker("d0", **old)
    assert placer.place(request, 0) is None
    placer.fleet.update(worker("d2", **old), 0)
    assert serve(placer, request) == (None, "d2")


def test_recovery_tries_other_pairs_and_then_a_decode_alone():
    tried, error = fail_all(placer_of("p1", "p2", "d1"), Kind.UNREACHABLE, "prefill")
    assert {*tried[:2]} == {("p1", "d1"), ("p2", "d1")} and tried[2:] == [(None, "d1")]
    assert error.message == "try 1"


def test_retries_have_a_budget_but_leaving_a_dead_worker_is_free():
    placer = placer_of("p1", *(f"d{n}" for n in range(8)))
    assert len(fail_all(placer, Kind.FAILED, "decode")[0]) == 5
    assert len(fail_all(placer, Kind.FAILED, "decode", RetryBudget(most=2))[0]) == 3
    assert len(fail_all(placer, Kind.UNREACHABLE, "decode", RetryBudget(most=0))[0]) == 8


def test_everyone_leaves_a_broken_link_though_the_budget_is_spent():
    placer = placer_of("p1", "d1")
    booking, recovery = (
        placer.place(facts(), 0),
        Recovery(RetryRules(), RetryBudget(most=0), placer),
    )
    broken = LinkStatus(peer="p1:1", peer_id="p1", state="broken")
    placer.fleet.update(worker("d1", links=(broken,)), 0)
    recovery.failed(booking, failure(Kind.FAILED, "link", 503, "link_broken", "cut"), 0, True)
    assert names(recovery.place(facts(), 0)) == (None, "d1")


def test_one_request_that_fails_everywhere_opens_no_breaker():
    placer = placer_of("b1")
    assert len(fail_all(placer, Kind.FAILED, "decode", rules=RetryRules(attempts=30))[0]) == 30
    assert placer.can_serve("m", 0)


@pytest.mark.parametrize(("dialect", "most"), [("sglang", 2), ("native", 5)])
def test_a_request_that_workers_keep_vanishing_under_is_ended(dialect, most):
    placer = placer_of(*(worker(f"b{n}", dialect=dialect) for n in range(9)))
    tried, error = fail_all(placer, Kind.CRASHED, "decode")
    assert (len(tried), error.code) == (most, "request_aboard_crashes")


@pytest.mark.parametrize("kind", [Kind.STALE, Kind.FAILED])
def test_a_crash_that_looked_like_a_closed_idle_socket_or_a_500_still_counts(kind):
    placer = placer_of(*(worker(f"b{n}", dialect="sglang") for n in range(3)))
    recovery = Recovery(RetryRules(), RetryBudget(), placer)
    first = placer.place(facts(), 0)
    recovery.failed(first, failure(kind, "decode", 502, "x", "closed"), 0, True)
    placer.fleet.update(worker(first.decode.worker.id, state="dead", dialect="sglang"), 0)
    with pytest.raises(ApiError, match="aboard 2 workers"):
        crash = failure(Kind.CRASHED, "decode", 503, "x", "crashed")
        recovery.failed(recovery.place(facts(), 0), crash, 0, True)


@pytest.mark.parametrize(
    ("later", "states", "ended"),
    [(1, [], True), (60, [], False), (60, ["dead"], True), (60, ["dead", "ready"], True)],
)
def test_a_broken_connection_is_a_crash_until_its_worker_proves_alive(later, states, ended):
    placer = placer_of(*(worker(f"b{n}", dialect="sglang") for n in range(3)))
    recovery = Recovery(RetryRules(), RetryBudget(), placer)
    first, lost = placer.place(facts(), 0), failure(Kind.LOST, "decode", 502, "x", "reset")
    recovery.failed(first, lost, 0, True)
    second = recovery.place(facts(), 0)
    for state in states:
        placer.fleet.update(worker(first.decode.worker.id, state=state, dialect="sglang"), 0)
    with pytest.raises(ApiError, match="aboard 2") if ended else contextlib.nullcontext():
        recovery.failed(second, lost, later, True)


def test_a_broken_connection_gets_the_incident_that_the_registry_has_since_found():
    placer = placer_of("b1")
    recovery = Recovery(RetryRules(), RetryBudget(), placer)
    recovery.failed(
        placer.place(facts(), 0), failure(Kind.LOST, "decode", 502, "x", "reset"), 0, True
    )
    incident = Incident(
        worker="b1", boot_id="", at=0, cause=Cause(kind="unreachable", error="gone")
    )
    placer.fleet.update(worker("b1", state="dead", incident=incident), 0)
    assert (recovery.cause.code, recovery.cause.incident) == ("worker_crashed", incident)


def test_a_live_worker_that_resets_every_connection_uses_up_the_attempts():
    assert len(fail_all(placer_of("b1"), Kind.LOST, "decode")[0]) == 1 + RetryRules().attempts


def test_a_worker_whose_path_returns_is_on_trial():
    placer = placer_of("b1", "b2")
    for is_reachable in (False, True):
        placer.fleet.set_reachable("b1", is_reachable, 0)
    assert {serve(placer, facts(topic), 1)[1] for topic in range(20)} == {"b2"}
    assert not placer.fleet.is_avoided("b1", 6)
    placer.fleet.targets["b1"][0].breaker.failed(6)
    assert placer.fleet.is_avoided("b1", 7)


@pytest.mark.parametrize(
    ("attempts", "peer_keeps_serving", "opens"),
    [(5, True, False), (1, False, False), (1, True, True)],
    ids=["the budget is spent", "a peer once served", "a peer keeps serving"],
)
def test_a_lone_failure_counts_only_with_evidence(attempts, peer_keeps_serving, opens):
    placer, spent = placer_of("b1", "b2"), RetryBudget(per_second=0, most=0)
    peer = placer.fleet.targets["b2"][0].breaker
    peer.succeeded(0)
    request = facts()
    request.avoid = frozenset({"b2"})
    for now in (step / 10 for step in range(1, 30)):
        recovery = Recovery(RetryRules(attempts), spent, placer)
        placer.release(booking := placer.place(request, now))
        with pytest.raises(ApiError):
            recovery.failed(booking, failure(Kind.FAILED, "decode", 500, "x", "no"), now, True)
        recovery.settle(False, now)
        if peer_keeps_serving:
            peer.succeeded(now + 0.05)
    assert placer.fleet.is_avoided("b1", 3) == opens


@pytest.mark.parametrize(
    ("changes", "restarts", "keeps_cache"),
    [({}, 0, True), ({"dialect": "sglang"}, 0, False), ({"boot_id": "new"}, 1, False)],
)
def test_a_change_of_role_is_no_restart(changes, restarts, keeps_cache):
    placer = placer_of("p1", "p2", "d1")
    booking = placer.place(request := facts(), 0)
    before = booking.prefill

    placer.fleet.update(before.worker.model_copy(update={"role": "decode", **changes}), 1)
    placer.prefilled(booking, 2)
    placer.answered(booking, 100, 3)
    placer.release(booking)

    [after] = placer.fleet.targets[before.worker.id]
    assert after.restarts == restarts and (after.cache.uncached(request.prompt) == 1) == keeps_cache
    assert (after.queued, after.load, before.queued, before.load) == (0, 0, 0, 0)
