"""One tenant's flood leaves another its share, whatever the fleet and the requests are like."""

from collections import Counter
from dataclasses import replace

import pytest

from router.scheduler.shares import Share
from tests.router.placement.test_placement import worker
from tests.router.scheduler.virtual import Cluster

FLOODER, OTHER = Share("flooder"), Share("other")
WITH_ADAPTER = worker("b1", served_names=("m", "lora"))


def wait_behind_flood(cluster, tokens=100, model="m", streams=True, after_s=1):
    """The seconds to another tenant's first token, behind 50 s of work."""
    flood = [cluster.ask(5000, FLOODER, streams, model) for _ in range(100)]
    cluster.run(after_s)
    job = cluster.ask(tokens, OTHER, model=model)
    cluster.run(56 - after_s)
    assert max(each.prefilled for each in flood) < cluster.now
    return job.prefilled - job.arrived


def test_an_idle_worker_without_the_adapter_does_not_end_holding():
    assert wait_behind_flood(Cluster(WITH_ADAPTER, "b2").warm(), model="lora") < 2


def test_an_idle_prefill_that_is_too_small_does_not_end_holding():
    cluster = Cluster("p1", worker("p2", max_model_len=4096), "d1").warm()
    assert wait_behind_flood(cluster, tokens=4500) < 3


@pytest.mark.parametrize("fault", ["link", "decode"])
def test_an_idle_prefill_that_reaches_no_decode_does_not_end_holding(fault):
    others = [worker(name, dialect="sglang") for name in ("p2", "d2")]
    cluster = Cluster("p1", "d1", *others).warm()
    fleet = cluster.placer.fleet
    breaker = (
        fleet.link_breaker(("p2", "d2")) if fault == "link" else fleet.targets["d2"][0].breaker
    )
    breaker.hold_open()
    assert wait_behind_flood(cluster) < 2


@pytest.mark.parametrize("share", [FLOODER, OTHER, Share("low", priority=-1)])
def test_a_request_that_waits_for_one_worker_does_not_idle_the_others(share):
    cluster = Cluster(WITH_ADAPTER, "b2").warm()
    jobs = [cluster.ask(5000, FLOODER, model="lora") for _ in range(40)]
    jobs += [cluster.ask(5000, share) for _ in range(40)]
    cluster.run(23)
    assert max(job.prefilled for job in jobs) < cluster.now


def tokens_sent(cluster, seconds):
    """Each tenant's part of the tokens that are sent in the next so many seconds."""
    start, sent = cluster.now, Counter()
    cluster.run(seconds)
    for job in cluster.jobs:
        sent[job.share.name] += job.tokens if start < job.sent < cluster.now else 0
    return {name: tokens / sent.total() for name, tokens in sent.items()}


@pytest.mark.parametrize("size", [500, 20_000])
def test_a_low_priority_gets_a_twentieth_of_the_tokens_whatever_its_sizes(size):
    cluster = Cluster("p1", "d1").warm()
    for _ in range(200):
        cluster.ask(5000, OTHER)
        cluster.ask(size, Share("low", priority=-1))
    assert tokens_sent(cluster, 90)["low"] == pytest.approx(0.05, abs=0.01)


def test_a_bodys_priority_orders_only_its_own_tenants_requests():
    cluster, tenant = Cluster("p1", "d1").warm(), Share("many", tenant_priority=0)
    for index in range(300):
        cluster.ask(1000, OTHER)
        cluster.ask(1000, Share("low", priority=-1))
        cluster.ask(1000, replace(tenant, priority=-(index % 100)))
    held = [job for job in cluster.tickets.values() if job.share.name == "many"]
    parts = tokens_sent(cluster, 30)
    assert parts["low"] == pytest.approx(0.05, abs=0.01)
    assert parts["many"] == pytest.approx(parts["other"], rel=0.1)
    priorities = [job.share.priority for job in sorted(held, key=lambda job: job.sent)[:100]]
    assert priorities == sorted(priorities, reverse=True)


@pytest.mark.parametrize("after_s", [1, 10])
def test_unstreamed_requests_to_a_plain_worker_wait_their_turn_and_teach_nothing(after_s):
    cluster = Cluster("b1").warm()
    pool = cluster.placer.fleet.pools["m"]
    rate = pool.rate
    assert wait_behind_flood(cluster, streams=False, after_s=after_s) < 2.5
    assert pool.rate == rate and (pool.wholes[0].queued, pool.wholes[0].in_line) == (0, 0)
