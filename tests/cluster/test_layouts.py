"""Any layout hands its KV to any other, and the tokens are those of one plain model."""

import asyncio

import pytest

from testing.cluster import Cluster, complete, hand_off, prompts
from testing.models import DEFAULT_MODEL, reference

# Small chunks and pieces, so that a prompt takes several of each.
PREFILL_FLAGS = ("--page-size", 4, "--chunked-prefill-size", 32, "--handoff-piece-tokens", 24)


async def check_pair(cluster, prefill, decode, batch, max_tokens):
    legs = await asyncio.gather(*(hand_off(prefill, decode, p, max_tokens) for p in batch))
    assert [(p.error, d.error) for p, d in legs] == [(None, None)] * len(batch)
    expected = reference(cluster.model).greedy_batch(batch, max_tokens, ignore_eos=True)
    assert [answer.tokens for _, answer in legs] == expected
    assert await decode.metric("pdgate_engine_prefill_tokens_total") == 0
    await prefill.at_rest()
    await decode.at_rest()


@pytest.mark.parametrize(
    ("sender", "receiver"),
    [
        pytest.param((1, 1), (2, 1), id="tp1-tp2"),
        pytest.param((2, 1), (1, 1), id="tp2-tp1"),
        pytest.param((2, 1), (2, 1), id="tp2-tp2"),
        pytest.param((1, 2), (2, 1), id="pp2-tp2"),
        pytest.param((2, 2), (1, 3), id="tp2pp2-pp3"),
        pytest.param((1, 4), (1, 4), id="pp4-pp4"),
    ],
)
async def test_tokens_equal_the_reference(cluster, sender, receiver):
    prefill = cluster.add_worker("prefill", *PREFILL_FLAGS, tp=sender[0], pp=sender[1])
    decode = cluster.add_worker("decode", tp=receiver[0], pp=receiver[1])
    await cluster.ready()
    batch = prompts(6, 60)

    await check_pair(cluster, prefill, decode, batch, 12)

    token_bytes = 4 * 2 * 2 * 16 * 4  # layers, key and value, KV heads, head size, float32
    for worker in (prefill, decode):
        moved = await worker.metric("pdgate_kv_handoff_bytes_total")
        assert moved == sum(map(len, batch)) * token_bytes
        assert "over tcp" in worker.leader.log and "is slow" not in worker.leader.log
        assert " MB/s" in worker.leader.log
    [link] = (await decode.account())["links"]
    assert (link["transport"], link["warning"]) == ("tcp", "") and link["bytes_per_second"] > 0


async def test_every_pair_of_tensor_sizes_with_fewer_kv_heads_than_ranks(cluster):
    prefills = [cluster.add_worker("prefill", tp=tp) for tp in (1, 2, 4)]
    decodes = [cluster.add_worker("decode", "--disable-radix-cache", tp=tp) for tp in (1, 2, 4)]
    await cluster.ready()

    for prefill in prefills:
        for decode in decodes:
            await check_pair(cluster, prefill, decode, prompts(2), 6)


async def test_the_default_model_from_tp2_to_pp2(tmp_path):
    with Cluster(tmp_path, DEFAULT_MODEL) as cluster:
        small = ("--max-total-tokens", 1024, "--chunked-prefill-size", 64)
        prefill = cluster.add_worker("prefill", *small, tp=2)
        decode = cluster.add_worker("decode", *small, pp=2)
        await cluster.ready()

        batch = ["The capital of France is", "Once upon a time, in a land far away, there lived"]
        await check_pair(cluster, prefill, decode, batch, 10)


async def test_losing_the_kv_on_its_way_would_change_the_tokens(cluster):
    """The control: the comparisons above would notice a hand-off that moved nothing."""
    prefill, decode = cluster.add_worker("prefill"), cluster.add_worker("decode")
    await cluster.ready()
    [prompt] = prompts(1)
    await decode.arm(0, "corrupt", at="scatter")

    _, answer = await hand_off(prefill, decode, prompt, 12)

    alone = await complete(prefill.url, prompt, 12)
    assert alone.tokens == reference(cluster.model).greedy(prompt, 12, ignore_eos=True)
    assert answer.tokens[0] == alone.tokens[0] and answer.tokens != alone.tokens
