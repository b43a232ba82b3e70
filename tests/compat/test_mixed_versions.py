"""The release's routers, registries and workers serve beside today's, as in a rolling upgrade."""

import asyncio
import signal

import pytest

from testing.cluster import Answer, complete
from testing.waiting import until
from tests.compat.release import released

pytestmark = pytest.mark.programs
PROMPT = list(range(10, 90))
LONG = 1000


async def assert_hands_off(router, prefill, decode, expected):
    async def through_the_pair():
        """A router may answer from the decode alone until it has heard of the prefill."""
        answer = await complete(router.url, PROMPT, len(expected))
        return answer.headers.get("x-pdgate-prefill") == prefill.url and answer

    answer = await until(through_the_pair, f"a hand-off through {router.url}")
    assert (answer.tokens, answer.error) == (expected, None)
    assert answer.headers["x-pdgate-decode"] == decode.url


async def assert_resumes(router, decodes, expected):
    """Kill whichever of the two decodes serves a stream."""
    answer = Answer()
    streaming = asyncio.create_task(complete(router.url, PROMPT, LONG, answer))
    await until(lambda: answer.tokens, "a first token")
    serving = next(w for w in decodes if w.url == answer.headers["x-pdgate-decode"])
    serving.leader.signal(signal.SIGKILL)
    await serving.leader.exited()
    await streaming

    assert (answer.error, answer.finish_reason, len(answer.tokens)) == (None, "length", LONG)
    # Far into a random model's answer, rounding may settle a near tie either way.
    assert answer.tokens[: len(expected)] == expected
    spare = next(worker for worker in decodes if worker is not serving)
    assert await spare.metric("pdgate_engine_requests_total", outcome="finished") >= 1
    assert await router.metric("pdgate_router_resumes_total") == 1


@pytest.mark.parametrize("old_role", ["prefill", "decode"])
async def test_each_router_and_registry_serves_a_mixed_pair_and_resumes(cluster, old_role):
    old = released()
    registries = [cluster.add_registry(**old), cluster.add_registry()]
    embedding = [cluster.start("router", **old), cluster.start("router")]
    following = [
        cluster.start("router", "--registry", registries[1].url, **old),
        cluster.start("router", "--registry", registries[0].url),
    ]
    flags = [word for router in embedding for word in ("--registry", router.url)]

    def add(role):
        return cluster.add_worker(role, *flags, **(old if role == old_role else {}))

    prefill, decode = add("prefill"), add("decode")
    await cluster.ready()
    expected = (await complete(decode.url, PROMPT, 300)).tokens
    await decode.leader.post("/flush_cache")

    for router in (*embedding, *following):
        await router.answers("/readiness")
        await assert_hands_off(router, prefill, decode, expected[:16])

    spare = add("decode")
    # The old router resumes between today's decodes, and today's router between old ones.
    cluster.router = following[old_role == "decode"]
    await cluster.ready(spare)
    await assert_resumes(cluster.router, [decode, spare], expected)


@pytest.mark.parametrize("old_part", ["router", "workers"])
async def test_a_router_serves_workers_of_the_other_version(cluster, old_part):
    router = cluster.add_router(**(released() if old_part == "router" else {}))
    options = released() if old_part == "workers" else {}
    prefill, decode = (cluster.add_worker(role, **options) for role in ("prefill", "decode"))
    await cluster.ready()
    expected = (await complete(decode.url, PROMPT, 16)).tokens
    await decode.leader.post("/flush_cache")

    await assert_hands_off(router, prefill, decode, expected)
