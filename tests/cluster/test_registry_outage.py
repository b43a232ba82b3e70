"""Serving goes on, unmoved, whatever happens to the registry."""

import signal

from testing.traffic import Traffic
from testing.waiting import until


async def test_no_request_fails_or_moves_while_the_registry_is_killed_or_frozen(cluster):
    registry = cluster.add_registry()
    router = cluster.add_router()
    workers = [cluster.add_worker("prefill"), cluster.add_worker("decode", tp=2, nnodes=2)]
    await cluster.ready()

    async def outlast_every_lease():
        """A registry would give a worker up after 4.5 s. An idle worker makes a plan a second."""
        start = await clock.metric("pdgate_engine_plans_total")

        async def passed():
            return await clock.metric("pdgate_engine_plans_total") >= start + 6

        await until(passed)
        await traffic.goes_on()

    async def is_whole_again():
        for worker in workers:
            await cluster.listed(worker, "ready")
        await traffic.goes_on()
        assert (await registry.get("/incidents")).json()["incidents"] == []

    clock = await cluster.add_worker("null", register=False).ready()
    async with Traffic(cluster, clients=2).running() as traffic:
        registry.kill()
        await outlast_every_lease()
        await registry.start().answers()
        await is_whole_again()

        registry.signal(signal.SIGSTOP)
        await outlast_every_lease()
        registry.signal(signal.SIGCONT)
        await is_whole_again()

    assert workers[0].leader.log.count("cannot be reached") >= 2
    assert await router.metric("pdgate_router_retries_total") == 0
    assert await workers[1].metric("pdgate_kv_handoffs_total") == traffic.answered
