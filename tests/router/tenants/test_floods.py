"""One tenant's flood leaves the others their share."""

import pytest

from testing.waiting import until
from tests.router.puppets import answer, hold
from tests.router.tenants.config_file import key


@pytest.mark.parametrize("header", ["x-smg-tenant-id", "x-llm-d-inference-fairness-id"])
async def test_a_full_router_refuses_the_flood_and_serves_the_newcomer_next(stage, header):
    (worker,) = await stage.start("--max-concurrent-requests", 2, "--queue-size", 4, layout="B")
    worker.script = hold
    flood = [stage.ask(headers={header: "flood"}) for _ in range(6)]

    async def is_full():
        return await stage.metric("requests_queued") == 4

    await until(is_full)
    assert (await stage.ask(headers={header: "flood"})).status == 429
    small = stage.ask(prompt="small", headers={header: "small"})
    refused = await until(lambda: next((call for call in flood if call.task.done()), None))
    assert "furthest over its share" in refused.error["message"]

    (await stage.next_leg("null")).finish()
    await until(lambda: len(worker.legs) >= 3)
    assert "small" in [leg.body["prompt"] for leg in worker.legs[1:3]]
    worker.script = answer
    for leg in worker.legs[1:]:
        leg.finish()
    assert sorted([(await call).status for call in [*flood, small]]) == [200] * 6 + [429]
    await stage.serves()


async def test_bodies_that_fill_the_router_give_way_to_another_tenants(stage, config):
    flags = ("--max-concurrent-requests", 1, "--max-buffered-bytes", 10_000)
    (worker,) = await stage.start(*config.write(flood={}, small={}), *flags, layout="B")
    worker.script = hold
    flood = [stage.ask(prompt="x" * 3000, headers=key("flood")) for _ in range(3)]

    async def is_full():
        return await stage.metric("requests_queued") == 2

    await until(is_full)
    assert (await stage.ask(prompt="x" * 3000, headers=key("flood"))).status == 429
    small = stage.ask(prompt="x" * 3000, headers=key("small"))
    await until(lambda: any(call.task.done() for call in flood))
    worker.script = answer
    (await stage.next_leg("null")).finish()

    assert sorted([(await call).status for call in flood]) == [200, 200, 429]
    assert (await small).status == 200
    await stage.at_rest()
    assert (await stage.ask(prompt="x" * 9000, headers=key("flood"))).status == 200
