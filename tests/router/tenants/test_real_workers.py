"""Tenants in front of a real prefill and a real decode, which the cases share."""

import asyncio

import pytest

from router.placement.timing import FEWEST_SAMPLES
from testing.cluster import Cluster, prompts
from testing.waiting import until
from tests.router.tenants.config_file import ConfigFile, key


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, private = tmp_path_factory.mktemp("tenants"), {"private_cache": True}
    flags = ConfigFile(folder / "router.yaml").write(flood={}, small={}, a=private, b=private)
    with Cluster(folder) as cluster:
        cluster.add_router(*flags)
        for role in ("prefill", "decode"):
            cluster.add_worker(role)
        yield cluster


async def test_a_private_tenant_hits_only_its_own_cache(cluster):
    await cluster.ready()
    (prompt,) = prompts(1, 200, seed=2)

    async def is_hit(tenant):
        usage = (await cluster.complete(prompt, 2, headers=key(tenant))).usage
        return (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0) > 0

    order = ("a", "b", "small", "a", "b", "flood")
    assert [await is_hit(tenant) for tenant in order] == [False] * 3 + [True] * 3
    counted = {"tenant": "a", "kind": "prompt"}
    metric = await cluster.router.metric("pdgate_router_tenant_tokens_total", **counted)
    assert metric == 2 * len(prompt)


async def test_short_requests_do_not_wait_for_a_flood(cluster):
    """The flood's prompts are as short, so only the tenant tells the two apart."""
    await cluster.ready()
    for prompt in prompts(FEWEST_SAMPLES, 300, seed=3):  # a router holds nothing back before this
        await cluster.complete(prompt, 2, headers=key("small"))
    order, size = [], 200

    async def ask(tenant, prompt):
        reply = await cluster.complete(prompt, 2, headers=key(tenant))
        assert reply.status == 200 and len(reply.tokens) == 2, reply.error
        order.append(tenant)

    async def has_arrived():
        name = "pdgate_router_tenant_requests_in_flight"
        return await cluster.router.metric(name, tenant="flood") + len(order) >= size

    flood = asyncio.gather(*(ask("flood", prompt) for prompt in prompts(size, 300)))
    await until(has_arrived)
    before = len(order)
    await asyncio.gather(flood, *(ask("small", prompt) for prompt in prompts(10, 300, seed=1)))

    places = [place - before for place, tenant in enumerate(order) if tenant == "small"]
    print(f"{size - before} of the flood were open; the other tenant's places were {places}")
    assert places[-1] < (size - before) / 2
