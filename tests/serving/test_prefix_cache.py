"""The prefix cache on both roles: what is computed, what is sent, and what the client is told."""

import os

import pytest

from testing.cluster import complete, prompts
from tests.serving.counters import counting

PAGE = 16
PROMPT, OTHER = (prompt[:70] for prompt in prompts(2, length=200))
"""Four whole pages, and six tokens more."""


@pytest.fixture
def cost(shared):
    """Tokens computed, sent and reported as cached for a prompt, whose answer must be right."""
    tenant = os.urandom(8).hex()

    async def cost(prompt, salt="", **fields):
        async with counting(shared.prefill, shared.decode) as (prefill, decode):
            answer = await shared.complete(prompt, 30, cache_salt=tenant + salt, **fields)
        assert answer.tokens == (await complete(shared.alone.url, prompt, 30)).tokens
        assert (decode.computed, decode.moved) == (0, prefill.moved)
        cost.tokens = answer.tokens
        cached = answer.usage["prompt_tokens_details"]["cached_tokens"]
        assert prefill.computed + cached == len(prompt)
        return prefill.computed, decode.moved, cached

    return cost


async def test_only_what_is_new_is_computed_and_sent(cost):
    assert await cost(PROMPT) == (70, 70, 0)
    assert await cost(PROMPT) == (6, 6, 64)
    assert await cost(PROMPT[:40] + OTHER[:30]) == (38, 38, 32)
    assert await cost(OTHER[:PAGE] + PROMPT[PAGE:]) == (70, 70, 0)


async def test_a_prompt_of_whole_pages_needs_its_last_page_computed_and_nothing_sent(cost):
    await cost(PROMPT[:64])
    assert await cost(PROMPT[:64]) == (PAGE, 0, 48)


async def test_the_next_turn_does_not_send_back_what_decode_wrote(cost):
    await cost(PROMPT)
    assert await cost(PROMPT + cost.tokens + OTHER[:10]) == (46, 110 - 96, 64)


async def test_each_role_keeps_its_own_cache(shared, cost):
    await cost(PROMPT)
    (await shared.decode.leader.post("/flush_cache")).raise_for_status()
    assert await cost(PROMPT) == (6, 70, 64)
    (await shared.prefill.leader.post("/flush_cache")).raise_for_status()
    assert await cost(PROMPT) == (70, 6, 0)


async def test_a_flush_at_the_router_empties_both(shared, cost):
    await cost(PROMPT)
    (await shared.router.post("/flush_cache")).raise_for_status()
    for worker in (shared.prefill, shared.decode):
        assert await worker.metric("pdgate_kv_pages_cached") == 0
    assert await cost(PROMPT) == (70, 70, 0)


async def test_a_salt_keeps_tenants_apart(cost):
    assert await cost(PROMPT, salt="a") == (70, 70, 0)
    assert await cost(PROMPT, salt="b") == (70, 70, 0)
    assert await cost(PROMPT, salt="a") == (6, 6, 64)


async def test_a_scored_prompt_is_computed_whole_and_not_called_cached(cost):
    await cost(PROMPT)
    assert await cost(PROMPT, echo=True, logprobs=0) == (70, 6, 0)


async def test_the_least_recently_used_prefix_is_evicted_first(cluster):
    cluster.add_router()
    for role in ("prefill", "decode"):
        cluster.add_worker(role, "--max-total-tokens", 7 * PAGE)
    await cluster.ready()
    a, b, c, d = (prompt[: 2 * PAGE + 1] for prompt in prompts(4, length=80))

    async def cached(prompt):
        return (await cluster.complete(prompt, 1)).usage["prompt_tokens_details"]["cached_tokens"]

    assert [await cached(prompt) for prompt in (a, b, c, a, d)] == [0, 0, 0, 32, 0]
    assert [await cached(prompt) for prompt in (a, c, d, b)] == [32, 32, 32, 0]
