"""Real workers of several ranks change their roles while they serve."""

import asyncio
import itertools

import psutil
import pytest

from testing.cluster import Cluster, complete, hand_off
from testing.traffic import Traffic
from testing.waiting import until
from tests.cluster.checks import cancel, expected, fresh_prompt, in_mid_stream, serves
from tests.compat.release import released

OTHER = {"prefill": "decode", "decode": "prefill"}
THREADS_ON_DEMAND = 8
"""A leader starts its threads for tokenizing and for looking up names when it first needs them."""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("roles")) as cluster:
        add_workers(cluster)
        yield cluster


def add_workers(cluster, *flags):
    cluster.add_router("--balance-roles", "off")
    cluster.add_worker("prefill", *flags, tp=2, nnodes=2)
    cluster.add_worker("decode", *flags, pp=2)
    cluster.add_worker("auto", *flags, tp=2)


async def role_of(worker):
    return (await worker.account())["worker"]["role"]


async def become(cluster, worker, role):
    """Ask through the router, and wait until it and every node show the new role."""
    reply = await cluster.router.post(f"/workers/{worker.id}/role", {"role": role})
    assert reply.status_code in (200, 202), reply.text

    async def is_shown():
        listed = (await cluster.router.get(f"/workers/{worker.id}")).json()
        nodes = [(await node.get("/server_info")).json() for node in worker.nodes]
        roles = {listed["role"], *(node["disaggregation_mode"] for node in nodes)}
        worker.bootstrap_port = listed.get("bootstrap_port")
        return listed["state"] == "ready" and roles == {role}

    await until(is_shown, f"{worker.url} to be a {role}")


async def hands_off_again(worker):
    before = await worker.metric("pdgate_kv_handoffs_total")

    async def did():
        return await worker.metric("pdgate_kv_handoffs_total") > before

    await until(did, f"{worker.url} to take part in a hand-off")


async def resources(cluster):
    """Each rank's threads and open files."""
    ranks = [psutil.Process(pid) for worker in cluster.workers for pid in await worker.rank_pids()]
    return {rank.pid: (rank.num_threads(), rank.num_fds()) for rank in ranks}


async def change_under_traffic(cluster, routers, count):
    await cluster.ready()
    for router in routers:
        await router.answers("/readiness")
    leaders = [psutil.Process(worker.leader.pid) for worker in cluster.workers]
    at_first, threads = await resources(cluster), [leader.num_threads() for leader in leaders]
    roles = {worker: await role_of(worker) for worker in cluster.workers}
    # The workers take turns, so that two have one role and each change leaves both roles filled.
    turns = itertools.cycle(cluster.workers[::-1])
    urls = [router.url for router in routers]
    async with Traffic(cluster, clients=2, urls=urls).running() as traffic:
        for _ in range(count):
            worker = next(w for w in turns if list(roles.values()).count(roles[w]) == 2)
            roles[worker] = OTHER[roles[worker]]
            await become(cluster, worker, roles[worker])
            await asyncio.gather(hands_off_again(worker), traffic.goes_on(2))

    for worker in cluster.workers:
        await worker.at_rest()
        assert await worker.metric("pdgate_kv_links_broken_total") == 0
    for router in routers:
        assert await router.metric("pdgate_router_resumes_total") == 0
    assert await cluster.incidents() == []
    # Every link has a prefill at one end, so none is left once all the workers are decodes.
    await asyncio.gather(*(become(cluster, worker, "decode") for worker in cluster.workers))

    async def is_as_at_first():
        links = [await worker.metric("pdgate_kv_links") for worker in cluster.workers]
        return not any(links) and await resources(cluster) == at_first

    await until(is_as_at_first, f"no link, and the ranks' threads and files to be {at_first}")
    assert all(
        p.num_threads() <= n + THREADS_ON_DEMAND for p, n in zip(leaders, threads, strict=True)
    )
    return traffic.answered


async def test_changes_under_traffic_lose_and_leak_nothing(shared):
    await change_under_traffic(shared, [shared.router], 3)


@pytest.mark.programs
async def test_fifty_changes_cost_nothing_through_todays_router_and_the_releases(cluster):
    old = cluster.start("router", **released())
    add_workers(cluster, "--registry", old.url)

    answered = await change_under_traffic(cluster, [cluster.router, old], 50)

    retries = [await r.metric("pdgate_router_retries_total") for r in (cluster.router, old)]
    print(f"50 changes; {answered} answers; retries by today's router and the release's: {retries}")


async def test_a_stream_and_the_cache_outlast_a_change_and_stale_legs_are_refused(shared):
    await shared.ready()
    prefill, changing, decode = shared.workers
    await asyncio.gather(
        *(become(shared, w, "prefill" if w is prefill else "decode") for w in shared.workers)
    )
    cached, prompt = fresh_prompt(100), fresh_prompt()
    await hand_off(prefill, changing, cached, 2)
    pid = await changing.arm(0, "slow:0.01")
    stream, answer = await in_mid_stream(
        lambda answer: hand_off(prefill, changing, prompt, 1000, answer)
    )

    await become(shared, changing, "prefill")

    assert not answer.done
    changing.disarm(pid)
    count = len(answer.tokens)
    await until(lambda: len(answer.tokens) > count or answer.done, "the stream to go on")
    assert answer.error is None and answer.tokens[:8] == expected(prompt, 8)
    await cancel(stream)
    stale = await complete(changing.url, prompt, **prefill.room())
    assert (stale.status, stale.error["code"]) == (503, "draining")
    assert (await complete(changing.url, cached, 1)).usage["prompt_tokens_details"]["cached_tokens"]
    await serves(changing, decode)


async def test_a_wish_that_cannot_be_met_is_refused_and_changes_nothing(shared):
    await shared.ready()
    worker = shared.workers[0]
    role, changes = await role_of(worker), (await worker.account())["role_changes"]

    async def ask(node=worker.leader, **wish):
        reply = await node.post("/role", wish)
        return reply.status_code, reply.json().get("error", {}).get("code")

    assert await ask(role=role) == (200, None)
    assert await ask(role="both") == await ask() == (400, "invalid_value")
    assert await ask(role=OTHER[role], if_changes=changes + 1) == (409, "role_changed")
    assert await ask(worker.nodes[1], role=OTHER[role]) == (421, "not_the_leader")
    assert (await worker.account())["role_changes"] == changes
