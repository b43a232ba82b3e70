"""SGLang workers of several ranks. The real ones run a tiny model, whose heads divide by two."""

import asyncio

import pytest

from testing.models import tiny_model
from testing.waiting import free_port, until
from tests.engines.fleet import Fleet

pytestmark = pytest.mark.dialects("sglang")
# Two ranks of one engine refuse to start without a core each.
CORES = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}


@pytest.fixture
def tiny(fleet, tmp_path):
    model = fleet.real and tiny_model(hidden_size=256, head_dim=64, intermediate_size=256)
    with Fleet(tmp_path, "sglang", fleet.real, model) as own:
        yield own


def two_nodes(fleet, role):
    flags = ["--tp-size", 2, "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_port()}"]
    return [fleet.start(role, *flags, "--node-rank", rank, env=CORES) for rank in range(2)]


async def generate(router, number):
    """By token ids, since the tiny model's output is not text."""
    ids = [number + 10, 40, 50, 60 + number]
    sampling = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True}
    return ids, await router.post("/generate", {"input_ids": ids, "sampling_params": sampling})


async def all_succeed(router, fleet, count):
    for ids, reply in await asyncio.gather(*(generate(router, n) for n in range(count))):
        assert reply.status_code == 200, reply.text
        assert reply.json()["output_ids"] == fleet.reference.greedy(ids, 6, ignore_eos=True)


async def test_followers_listed_beside_their_leaders(tiny, front):
    """All four pods are given by `--prefill URL` and `--decode URL`, with no bootstrap port."""
    prefill, prefill_follower = two_nodes(tiny, "prefill")
    decode, decode_follower = two_nodes(tiny, "decode")
    await asyncio.gather(prefill.ready(), decode.ready())
    pods = prefill_follower, prefill, decode_follower, decode
    router = await front(*pods, flags=["--policy", "round_robin", *tiny.health_flags], wait=False)
    await router.finds("ready", prefill, decode)
    await router.finds("follower", prefill_follower, decode_follower)
    for leader, follower in (prefill, prefill_follower), (decode, decode_follower):

        async def leader_of(follower=follower):
            return (await router.worker(follower))["leader"]

        leader_id = await until(leader_of, "the follower's leader to be known")
        worker = await router.worker(leader)
        assert leader_id == worker["id"]
        assert [node["url"] for node in worker["nodes"]] == [leader.url, follower.url]
        assert [rank["node_rank"] for rank in worker["ranks"]] == [0, 1]
    await all_succeed(router, tiny, 12)
    assert not await router.blamed()

    # Its own health stays green, and so do the leader's `/ready` and `/v1/loads`.
    with decode_follower.frozen(but_for_http=True):
        _, reply = await generate(router, 0)
        assert reply.status_code == 503 and decode.url in reply.json()["error"]["message"]
        await router.finds("dead", decode)
        assert (await decode_follower.get("/health")).status_code == 200
    await router.finds("ready", prefill, decode)
    await all_succeed(router, tiny, 2)

    prefill_follower.kill()
    await router.finds("dead", prefill)
    _, reply = await generate(router, 0)
    assert reply.status_code == 503 and prefill.url in reply.json()["error"]["message"]


async def test_data_parallel_prefill_ranks_share_the_work(tiny, front):
    prefill, decode = tiny.start("prefill", "--dp-size", 2, env=CORES), tiny.start("decode")
    await asyncio.gather(prefill.ready(), decode.ready())
    router = await front(prefill, decode, flags=["--policy", "round_robin"])
    assert (await router.worker(prefill))["dp_size"] == 2
    await all_succeed(router, tiny, 16)
    for rank in "01":
        assert await prefill.metric("sglang:kv_transfer_total_mb_count", dp_rank=rank) == 8
    assert not await router.blamed()
