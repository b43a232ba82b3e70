"""What a worker says of itself is true: when it is busy, refused, leaving or set up wrongly."""

import asyncio
import signal
import time

from testing.cluster import complete
from testing.waiting import until
from tests.cluster.checks import expected, fresh_prompt

BLOCKED_S = 6.0
"""A registry gives up on a silent worker sooner than this."""


def block_the_loop_on_flush():
    from workers.planner import Engine

    Engine.flush_cache = lambda engine: time.sleep(BLOCKED_S)


async def test_a_blocked_event_loop_stops_heartbeats_only_after_the_watchdog_timeout(cluster):
    registry = cluster.add_registry()
    busy = cluster.add_worker("null", prepare=block_the_loop_on_flush)
    stuck = cluster.add_worker("null", "--watchdog-timeout", 0.5, prepare=block_the_loop_on_flush)
    for worker in (busy, stuck):
        await cluster.listed(worker, "ready")

    blocking = asyncio.gather(*(worker.leader.post("/flush_cache") for worker in (busy, stuck)))
    seen = {busy: set(), stuck: set()}

    async def unblocked():
        for worker, states in seen.items():
            states.add((await registry.get(f"/workers/{worker.id}")).json()["state"])
        return blocking.done()

    await until(unblocked, "the loops to run again")
    assert seen[busy] == {"ready"} and "suspect" in seen[stuck]
    prompt = fresh_prompt()
    assert (await complete(busy.url, prompt)).tokens == expected(prompt, 8)


async def test_a_worker_whose_token_is_refused_is_not_ready_and_says_why(cluster):
    registry = cluster.add_registry("--cluster-token", "right")
    right, wrong = (cluster.add_worker("null", "--cluster-token", t) for t in ("right", "wrong"))
    await wrong.leader.answers("/health")
    await wrong.leader.answers("/ready", 503)
    await until(lambda: "registered with" in right.leader.log)
    await right.ready()

    message = (await wrong.leader.get("/ready")).json()["error"]["message"]

    assert registry.url in message and "--cluster-token" in message
    name = "pdgate_node_registered"
    assert [await w.metric(name, registry=registry.url) for w in (right, wrong)] == [1, 0]


async def test_clean_exits_of_workers_that_are_only_polled_make_no_incident(cluster):
    workers = [cluster.add_worker("null") for _ in range(4)]
    router = cluster.add_router("--worker-urls", *(worker.url for worker in workers))
    await cluster.ready()

    for worker in workers:
        worker.leader.signal(signal.SIGHUP)  # This must not kill it.
        worker.leader.signal(signal.SIGTERM)

    for worker in workers:
        assert await worker.leader.exited() == 0
        await cluster.listed(worker, "dead")
    assert (await router.get("/incidents")).json()["incidents"] == []


def forbid_ranks():
    from workers.node.processes import ranks

    ranks.spawn = None


async def test_a_layout_that_the_model_cannot_have_is_refused_before_any_rank_starts(cluster):
    worker = cluster.add_worker("null", tp=200, prepare=forbid_ranks)

    assert await worker.leader.exited() == 1
    assert "--tp-size 200 is over the model's 4 heads" in worker.leader.log.splitlines()[-1]
