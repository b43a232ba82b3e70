"""The figures that a router gives the balancer, on virtual time."""

import pytest

from bootstrap.records import Load
from router.scheduler.demand import demand_of
from tests.router.placement.test_placement import worker
from tests.router.scheduler.virtual import RATE, Cluster

FULL = Load(running=4, max_running=4)


def busy_share(cluster, seconds):
    """The share of samples in which the prefill counts as busy, while it gets half its capacity."""
    busy = 0
    for tick in range(seconds * 50):
        if tick % 50 == 0:
            cluster.ask(RATE // 2)
        cluster.run(0.02)
        busy += "p1" in demand_of(cluster.placer.fleet, {}, {}, cluster.now)["m"].computing
    return busy / (seconds * 50)


@pytest.mark.parametrize("load", [Load(), FULL], ids=["with room", "full"])
def test_a_prefill_counts_as_busy_for_as_long_as_it_computes_however_full_its_decode(load):
    cluster = Cluster("p1", "d1").warm()
    cluster.placer.fleet.update(worker("d1", load=load), cluster.now)
    assert busy_share(cluster, 30) == pytest.approx(0.5, abs=0.1)


def test_prompts_that_only_wait_for_a_full_decode_keep_no_prefill_busy():
    cluster = Cluster("p1", "d1").warm()
    cluster.placer.fleet.update(worker("d1", load=FULL), cluster.now)
    cluster.is_stuck = lambda job: True
    assert busy_share(cluster, 30) == 0


@pytest.mark.parametrize("tokens", [20, 300])
def test_a_rate_learnt_from_short_prompts_does_not_make_a_prefill_look_busier(tokens):
    cluster = Cluster("p1", "d1")
    cluster.stream_of(12, 1, tokens)
    cluster.placer.fleet.update(worker("d1", load=FULL), cluster.now)
    assert busy_share(cluster, 30) < 0.6
