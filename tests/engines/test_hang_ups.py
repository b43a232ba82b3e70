"""A client that hangs up leaves nothing in either engine, by the engines' own figures.

The engines' leases and polls are set far beyond these tests' patience.
"""

import contextlib

import pytest

from tests.engines.front import CHAT, TEXT
from tests.support.waiting import until

REQUESTS = (CHAT, True), (TEXT, False)


async def leaves_nothing(router, *engines):
    # An engine's figures show a request only once its scheduler has got that far.
    await router.serves()
    for engine in engines:
        await engine.at_rest()
    assert not await router.blamed()


async def hang_up(router, prompt, stream, hindrance, reached):
    with hindrance:
        async with router.asking(prompt, stream):
            await until(reached, "the request to get that far")
        await router.has_in_flight(0)


async def test_while_the_prefill_is_busy(fleet, front):
    prefill, decode = await fleet.get()
    router = await front(prefill, decode)
    await router.serves()
    for request in REQUESTS:
        # Only SGLang's decode has heard of it by then.
        reached = (
            decode.holdings if fleet.dialect == "sglang" else lambda: prefill.get("/v1/models")
        )
        await hang_up(router, *request, prefill.frozen(but_for_http=True), reached)
        await leaves_nothing(router, prefill, decode)


@pytest.mark.dialects("sglang", "vllm-nixl", "vllm-mooncake")  # TensorRT-LLM has only its timeout
@pytest.mark.parametrize("but_for_http", [True, False], ids=["busy", "deaf"])
async def test_while_the_prefill_waits_for_a_decode_that_is(fleet, front, but_for_http):
    prefill, decode = await fleet.get()
    router = await front(prefill, decode)
    await router.serves()

    async def waits():
        if fleet.dialect == "sglang":
            return await prefill.holdings()
        return await router.metric("pdgate_router_prefill_seconds_count") > ended

    for request in REQUESTS:
        await prefill.at_rest()
        ended = await router.metric("pdgate_router_prefill_seconds_count")
        await hang_up(router, *request, decode.frozen(but_for_http), waits)
        await leaves_nothing(router, prefill, decode)


async def test_while_the_decode_makes_tokens(fleet, front):
    prefill, decode = await fleet.get()
    router = await front(prefill, decode)

    async def decoding():
        running = any("running" in name for name in await decode.holdings())
        return running and not await prefill.holdings()

    async with decode.slowed():
        for request in REQUESTS:
            await hang_up(router, *request, contextlib.nullcontext(), decoding)
            await leaves_nothing(router, prefill, decode)
