"""A client that hangs up leaves nothing in either engine, by the engines' own figures.

The engines' leases and polls are set far beyond these tests' patience.
"""

import contextlib

import pytest

from testing.waiting import until
from tests.engines.front import CHAT, TEXT

REQUESTS = (CHAT, True), (TEXT, False)


@pytest.fixture
async def stack(fleet, front):
    """Answers are slow, so a request that was left behind cannot just run to its end."""
    prefill, decode = await fleet.get()
    router = await front(prefill, decode)
    await router.serves()
    async with decode.slowed():
        yield router, prefill, decode


async def hang_up(stack, request, hindrance, reached):
    router, *engines = stack
    with hindrance:
        async with router.asking(*request):
            await until(reached, "the request to get that far")
        await router.has_in_flight(0)
    await router.serves()  # an engine's figures are only as new as its last step
    for engine in engines:
        await engine.at_rest()
    assert not await router.blamed()


async def test_while_the_prefill_is_busy(fleet, stack):
    _, prefill, decode = stack

    async def sent():
        """Only SGLang's decode has heard of it by then."""
        return await (decode.holdings() if fleet.dialect == "sglang" else prefill.get("/v1/models"))

    for request in REQUESTS:
        await hang_up(stack, request, prefill.frozen(but_for_http=True), sent)


@pytest.mark.dialects("sglang", "vllm-nixl", "vllm-mooncake")  # TensorRT-LLM has only its timeout
@pytest.mark.parametrize("but_for_http", [True, False], ids=["busy", "deaf"])
async def test_while_the_prefill_waits_for_a_decode_that_is(fleet, stack, but_for_http):
    router, prefill, decode = stack

    async def waits():
        if fleet.dialect == "sglang":
            return await prefill.holdings()
        return await router.metric("pdgate_router_prefill_seconds_count") > ended

    for request in REQUESTS:
        await prefill.at_rest()
        ended = await router.metric("pdgate_router_prefill_seconds_count")
        await hang_up(stack, request, decode.frozen(but_for_http), waits)


async def test_while_the_decode_makes_tokens(fleet, stack):
    _, prefill, decode = stack

    async def decoding():
        running = any("running" in name for name in await decode.holdings())
        return running and not await prefill.holdings()

    for request in REQUESTS:
        await decode.at_rest()
        await hang_up(stack, request, contextlib.nullcontext(), decoding)
