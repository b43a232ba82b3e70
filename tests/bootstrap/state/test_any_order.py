"""Whatever happens to a few addresses, in any order, the table stays sound and then heals."""

import contextlib
import random

import pytest

from bootstrap.specs import Listing, WorkerSpec
from bootstrap.state.probe_results import ProbeResult
from pdcore.errors import ApiError
from tests.bootstrap.replication.test_view import Cluster
from tests.bootstrap.virtual import REFUSED, SILENT, engine, id_of, incident, native, stub

URLS = [f"http://host-{number}:1" for number in range(4)]
SHAPE = {"tp": 2, "nnodes": 2}


def answer(rng, url):
    other, boot = rng.choice(URLS), rng.choice("123")
    return rng.choice(
        [
            *(REFUSED, SILENT, stub(url), engine(url, boot_id=boot, tp_size=2, nnodes=2)),
            *(native(url, boot, **SHAPE), native(other, boot, rng.randrange(2), **SHAPE)),
            ProbeResult(rng.choice(["failing", "busy", "unready", "misconfigured", "void"]), "why"),
        ]
    )


def step(rng, cluster):
    world, url, boot = cluster.registry, rng.choice(URLS), rng.choice("123")
    table, leader = world.table, rng.choice([None, None, *(u for u in URLS if u != url)])
    spec = WorkerSpec(url=url, worker_type=rng.choice([None, "prefill", "decode"]), leader=leader)
    state = rng.choice(["starting", "ready", "ready", "draining", "stopped", "failed"])
    cause = incident(1, url=url, boot=boot) if state == "failed" else None
    pods = [Listing(spec, rng.choice([None, "starting", "draining"]))] * rng.randrange(2)
    with contextlib.suppress(ApiError):
        rng.choice(
            [
                lambda: world.hear(url, boot, rng.randrange(2), state, incident=cause, **SHAPE),
                lambda: table.enlist(Listing(spec), rng.choice(["hand", "flag"]), world.now),
                lambda: table.reconcile(pods, "kubernetes", world.now),
                lambda: table.remove(id_of(url), world.now),
                lambda: table.drain(id_of(url), world.now),
                lambda: table.suspect(id_of(url), world.now, cause),
                lambda: world.answers.update({url: answer(rng, url)}),
                lambda: cluster.router.answers.update({url: answer(rng, url)}),
                lambda: cluster.view.lose_registry(cluster.router.now),
                lambda: cluster.run(rng.choice([0.1, 0.3, 3]), settled=rng.random() < 0.8),
            ]
        )()


@pytest.mark.parametrize("first_seed", [0, 10])
def test_the_table_and_a_routers_view_stay_sound_and_heal(first_seed):
    for seed in range(first_seed, first_seed + 10):
        rng, cluster = random.Random(seed), Cluster()
        world = cluster.registry
        for _ in range(150):
            step(rng, cluster)
            for key, worker in [*world.table.workers.items(), *cluster.view.workers.items()]:
                assert key == worker.id == id_of(worker.url), seed
                if worker.routable:
                    assert worker.dialect and worker.node_rank == 0, seed
                    assert {rank.state for rank in worker.ranks} == {"ready"}, seed

        world.answers = {url: engine(url, boot_id="new") for url in URLS}
        world.table.reconcile([], "kubernetes", world.now)
        for _ in range(2):  # what an address was before is known to be gone only after a probe
            for url in URLS:
                world.list(url, source="hand")
            cluster.run(15)
        assert [cluster.state(url) for url in URLS] == ["ready"] * len(URLS), seed
        assert cluster.router.table.workers == {}, seed
