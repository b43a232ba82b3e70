"""What the scheduler promises, on virtual time."""

from collections import Counter
from random import Random

import pytest

from bootstrap.records import Load
from router.placement.prefixes import Prompt
from router.placement.requests import PlacementRequest
from router.scheduler import fair_queue
from router.scheduler.fair_queue import FairQueue, Waiter
from router.scheduler.shares import ANYONE, Share
from tests.router.placement.test_placement import worker
from tests.router.scheduler.virtual import RATE, Cluster

FLEETS = {"pairs": ("p1", "p2", "d1"), "plain": ("b1", "b2")}
each_fleet = pytest.mark.parametrize("workers", FLEETS.values(), ids=FLEETS)


@each_fleet
def test_an_idle_fleet_holds_nothing(workers):
    cluster = Cluster(*workers).warm()
    cluster.stream_of(30, 3, 20_000)
    assert {job.held_s for job in cluster.jobs} == {0}


@each_fleet
def test_a_short_prompt_passes_long_ones_that_wait(workers):
    cluster = Cluster(*workers).warm()
    long = [cluster.ask(10_000) for _ in range(20)]
    cluster.run(0.5)
    short = cluster.ask(300)
    cluster.run(20)
    assert sum(job.prefilled < short.prefilled for job in long) <= 4
    assert max(job.prefilled for job in long) < cluster.now


def test_a_long_prompt_is_passed_only_for_a_bounded_time():
    cluster = Cluster("p1", "d1").warm()
    cluster.stream_of(50, 0.04, 500)  # more than the prefill can do
    long = cluster.ask(10_000)
    later = cluster.stream_of(500, 0.04, 500)
    passed_by = [job.arrived - long.arrived for job in later if job.sent < long.sent]
    assert 1 < max(passed_by) < 6


@each_fleet
@pytest.mark.parametrize("sizes", [(1000, 1000, 1000), (200, 5000, 1500), (3000, 200, 1500)])
def test_backlogged_tenants_get_their_weights(workers, sizes):
    cluster, dice = Cluster(*workers).warm(), Random(0)
    shares = [Share("a", 1), Share("b", 2), Share("c", 5)]
    for share, size in zip(shares, sizes, strict=True):
        for _ in range(90_000 * share.weight // size):
            cluster.ask(dice.randint(size // 2, size * 3 // 2), share)
    backlogged_from = cluster.now + 2
    cluster.run(25)
    served = Counter()
    for job in cluster.jobs:
        served[job.share] += job.tokens if backlogged_from < job.sent < cluster.now else 0
    assert {job.share for job in cluster.tickets.values()} == set(shares)
    total = sum(served[share] for share in shares)
    for share in shares:
        assert served[share] / total == pytest.approx(share.weight / 8, rel=0.1)


def test_a_higher_priority_goes_first_and_lower_ones_still_move():
    cluster = Cluster("p1", "d1").warm()
    for priority in (0, 1, 2):
        for _ in range(300):
            cluster.ask(1000, Share("one name", priority=priority))
    start = cluster.now
    cluster.run(20)
    sent = Counter(job.share.priority for job in cluster.jobs if start < job.sent < cluster.now)
    assert sent[2] > 0.9 * sent.total() and min(sent[0], sent[1]) >= 3


@pytest.mark.parametrize("seed", range(4))
def test_no_request_waits_for_ever(seed):
    dice = Random(seed)
    cluster = Cluster(*dice.choice(list(FLEETS.values()))).warm()
    cluster.is_stuck = lambda job: dice.random() < (0, 0.1, 0.5, 1)[seed % 4]
    for _ in range(300):
        share = Share(dice.choice("abcde"), dice.choice([0.01, 1, 50]), dice.randrange(3))
        cluster.ask(int(10 ** dice.uniform(0, 4.3)), share)
        if cluster.tickets and dice.random() < 0.1:
            cluster.scheduler.cancel(ticket := dice.choice(list(cluster.tickets)))
            del cluster.tickets[ticket]
        cluster.run(dice.random() / 50)
    assert cluster.tickets
    deadline = cluster.now + 4 * sum(job.tokens for job in cluster.jobs) / RATE
    while cluster.tickets and cluster.now < deadline:
        cluster.run(1)
    assert not cluster.tickets and cluster.scheduler.held() == {"m": 0}


@pytest.mark.parametrize("lanes", [0, 1, 4, 1000])
@pytest.mark.parametrize("sizes", [(50, 50), (100, 1000), (6000, 6000), (100, 12_000)])
def test_holding_costs_no_throughput(lanes, sizes):
    def seconds_for_all(holds):
        cluster, dice = Cluster("p1", "p2", "d1", holds=holds, lanes=lanes).warm(), Random(0)
        every_s, start = sum(sizes) / 2 / RATE / (2 * min(lanes or 1, 8)), cluster.now
        for _ in range(300):
            cluster.stream_of(1, every_s, dice.randint(*sizes))
        cluster.run(300 * every_s + 20)
        return max(job.prefilled for job in cluster.jobs) - start

    learning_s = 0.1 + 12 * max(sizes) / RATE if lanes > 1 else 0.0
    assert seconds_for_all(holds=True) < 1.06 * seconds_for_all(holds=False) + learning_s


def test_nothing_is_held_before_anything_is_learnt():
    cluster = Cluster("p1", "d1")
    assert {cluster.ask(10_000).held_s for _ in range(50)} == {0}


@pytest.mark.parametrize("seen", [0, 20])
def test_unstreamed_requests_are_not_held_without_a_rate_from_long_prompts(seen):
    cluster = Cluster("b1")
    cluster.stream_of(seen, 1, 10)
    assert {cluster.ask(10_000, streams=False).held_s for _ in range(50)} == {0}


@pytest.mark.parametrize("streamed", [0, 0.3])
@pytest.mark.parametrize("sizes", [(50, 50), (100, 1000), (100, 12_000)])
def test_holding_unstreamed_requests_costs_no_throughput(sizes, streamed):
    def seconds_for_all(holds):
        cluster, dice = Cluster("b1", "b2", holds=holds).warm(), Random(0)
        start = cluster.now
        for _ in range(1500 if max(sizes) < 100 else 300):
            cluster.ask(dice.randint(*sizes), streams=dice.random() < streamed)
        cluster.run(120)
        assert {each.prefill_lag for each in cluster.placer.fleet.pools["m"].wholes} == {1}
        return max(job.prefilled for job in cluster.jobs) - start

    assert seconds_for_all(holds=True) < 1.06 * seconds_for_all(holds=False)


def test_estimates_that_are_too_long_fade():
    cluster = Cluster("b1").warm()
    cluster.slowdown["b1"] = 0.5
    jobs = [cluster.ask(50_000, streams=False) for _ in range(150)]
    cluster.run(150)
    start = cluster.now
    cluster.run(100)
    done = sum(job.tokens for job in jobs if start < job.prefilled < cluster.now)
    assert done > 0.9 * 100 * 2 * RATE


FULL = [Load(used_tokens=9900, total_tokens=10_000), Load(running=4, max_running=4)]


@pytest.mark.parametrize("load", FULL, ids=["memory", "places"])
@pytest.mark.parametrize("workers", [("p1", "d1"), ("b1",)], ids=FLEETS)
def test_a_full_decode_is_sent_a_few_and_the_rest_keep_their_shares(workers, load):
    cluster = Cluster(*workers).warm()
    cluster.placer.fleet.update(worker(workers[-1], load=load), cluster.now)
    flood = [cluster.ask(5000, Share("flooder")) for _ in range(100)]
    cluster.run(1)
    other = cluster.ask(200, Share("other"))
    cluster.run(54)
    assert other.prefilled - other.arrived < 3
    assert max(job.prefilled for job in flood) < cluster.now


@pytest.mark.parametrize("load", FULL, ids=["memory", "places"])
def test_a_full_decode_that_takes_nothing_is_sent_everything_in_the_end(load):
    cluster = Cluster("p1", "d1").warm()
    cluster.placer.fleet.update(worker("d1", load=load), cluster.now)
    cluster.is_stuck = lambda job: True
    jobs = [cluster.ask(900) for _ in range(50)]
    cluster.run(60)
    assert 10 < max(job.held_s for job in jobs) < 60


def test_a_full_worker_holds_nothing_back_from_one_with_room():
    cluster = Cluster("b1", "b2").warm()
    cluster.placer.fleet.update(worker("b1", load=FULL[0]), cluster.now)
    cluster.is_stuck = lambda job: job.booking.decode_id == "b1"
    jobs = [cluster.ask(1000) for _ in range(80)]
    cluster.run(9)
    assert sum(job.prefilled < cluster.now for job in jobs) >= 75


def test_workers_that_answer_nothing_are_soon_sent_everything():
    cluster = Cluster("p1", "d1").warm()
    cluster.is_stuck = lambda job: True
    jobs = [cluster.ask(10_000) for _ in range(1000)]
    cluster.run(10)
    assert 1 < max(job.held_s for job in jobs) < 10


def test_a_prompt_that_never_ends_does_not_slow_its_worker():
    cluster = Cluster("p1", "d1").warm()
    cluster.is_stuck = lambda job: job.tokens == 20_000
    cluster.ask(20_000)
    cluster.stream_of(20, 0.5, 1000)
    assert {job.held_s for job in cluster.stream_of(20, 0.5, 1000)} == {0}


def test_other_routers_work_is_allowed_for_but_never_shuts_this_one_out():
    def sent_at_once(others):
        cluster = Cluster("p1", "d1").warm()
        cluster.placer.fleet.update(worker("p1", load=Load(waiting_tokens=others)), cluster.now)
        return [cluster.ask(100).held_s for _ in range(10)].count(0)

    assert (sent_at_once(0), sent_at_once(10**6)) == (10, 1)


def test_waiters_are_let_go_when_their_workers_are_lost():
    cluster = Cluster("p1", "d1").warm()
    waiting = [job for job in [cluster.ask(10_000) for _ in range(30)] if job.booking is None]
    for name in ("p1", "d1"):
        cluster.placer.fleet.remove(name)
    cluster.advance()
    assert waiting and {(job.held_s, job.booking) for job in waiting} == {(0, None)}


def test_an_adapter_shares_its_models_queue():
    cluster = Cluster(worker("b1", served_names=("m", "lora"))).warm()
    for _ in range(5):
        cluster.ask(10_000)
    request = PlacementRequest("lora", Prompt([0], 40_000, 10_000))
    assert isinstance(cluster.scheduler.submit(request, ANYONE, 0, cluster.now), int)
    assert list(cluster.scheduler.held()) == ["m"]


@pytest.mark.parametrize("name", ["p1", "d1", "b1"])
def test_a_slow_worker_loses_its_traffic_and_regains_it(name):
    workers = ("b1", "b2", "b3") if name == "b1" else ("p1", "p2", "p3", "d1", "d2", "d3")
    cluster = Cluster(*workers)

    def share_of_traffic():
        cluster.stream_of(500, 0.1, 1000)
        bookings = [job.booking for job in cluster.stream_of(200, 0.1, 1000)]
        return sum(name in (each.prefill_id, each.decode_id) for each in bookings) / 200

    assert share_of_traffic() > 0.2 and not cluster.placer.fleet.exclusions().slow
    cluster.slowdown[name] = 6
    assert 0 < share_of_traffic() < 0.04
    assert list(cluster.placer.fleet.exclusions().slow) == [name]
    assert 4 < cluster.placer.fleet.targets[name][0].lag < 7
    cluster.slowdown[name] = 1
    assert share_of_traffic() > 0.2 and not cluster.placer.fleet.exclusions().slow


def test_a_slow_prefill_still_works_when_the_others_cannot_keep_up():
    cluster = Cluster("p1", "p2", "d1")
    cluster.slowdown["p1"] = 3
    cluster.stream_of(300, 0.5, 4000)
    assert list(cluster.placer.fleet.exclusions().slow) == ["p1"]
    jobs = [cluster.ask(4000) for _ in range(200)]
    cluster.run(100)
    assert 40 < sum(job.booking.prefill_id == "p1" for job in jobs) < 60


def test_the_queue_keeps_no_more_than_it_must(monkeypatch):
    monkeypatch.setattr(fair_queue, "MOST_IDLE_TENANTS", 10)
    queue, stays = FairQueue(), Waiter(0, None, ANYONE, 1)
    queue.add(stays, rank=0, credit=0)
    for ticket in range(1, 2000):
        queue.add(waiter := Waiter(ticket, None, Share(str(ticket) * (ticket % 2)), 1), 1, 0)
        queue.remove(waiter)
    [level] = queue._levels.values()
    assert len(level._active) + len(level._idle) + len(level._active[""].heaps[None].entries) < 100
    assert queue.first() is stays and (queue.count, queue.tokens) == (1, 1)
