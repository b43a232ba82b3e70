"""With a spare, the loss of a worker costs the client nothing, and that worker is blamed."""

import asyncio

import openai
import pytest

from testing.waiting import until
from tests.engines.front import CHAT, TEXT, Answer

IN_TURN = ["--policy", "round_robin"]
STORY = "Once upon a time, in a small village by the sea, there lived"


async def blames(router, victim, others):
    await router.finds("dead", victim)
    await router.finds("ready", *(engine for engine in others if engine is not victim))
    assert await router.blamed() == {victim.role}
    incidents = (await router.get("/status")).json()["incidents"]
    assert {incident["worker"] for incident in incidents} == {victim.url}


async def test_a_frozen_decode(fleet, front):
    _, victim, _ = engines = await fleet.get(decodes=2)
    router = await front(*engines, flags=[*IN_TURN, *fleet.health_flags])
    with victim.frozen():
        await asyncio.gather(*(router.serves(CHAT, stream=i < 2) for i in range(4)))
        await blames(router, victim, engines)
    await router.finds("ready", victim)
    await asyncio.gather(router.serves(CHAT), router.serves(CHAT))


async def test_a_decode_killed_in_mid_stream(fleet, front):
    prefill, victim, spare = engines = await fleet.get(decodes=2)
    router = await front(prefill, victim)
    prompts = [STORY] if fleet.dialect == "trtllm" else [STORY, CHAT]
    answers = [Answer() for _ in prompts]
    async with victim.slowed():
        streams = asyncio.gather(
            *(router.ask(p, 60, True, answer) for p, answer in zip(prompts, answers, strict=True))
        )
        await until(lambda: all(len(answer.texts[0]) >= 10 for answer in answers), "some tokens")
        with victim.frozen(but_for_http=True):
            await router.enlist(spare)
            victim.kill()
    for prompt, answer in zip(prompts, await streams, strict=True):
        answer.check(fleet.reference, [prompt], 60)
    assert await router.metric("pdgate_router_resumes_total", mode="text") == len(prompts)
    await blames(router, victim, engines)


async def test_a_killed_prefill(fleet, front):
    _, victim, decode = engines = await fleet.get(prefills=2)
    router = await front(*engines, flags=IN_TURN)
    await asyncio.gather(router.serves(), router.serves())
    with victim.frozen(but_for_http=True):
        requests = asyncio.gather(*(router.serves(CHAT, stream=i < 2) for i in range(4)))

        async def has_some():
            return await router.metric("pdgate_router_worker_bookings", worker=victim.url) == 2

        await until(has_some, "requests to wait at the prefill")
        victim.kill()
    await requests
    await blames(router, victim, engines)
    await decode.at_rest()


@pytest.mark.dialects("vllm-nixl", "vllm-mooncake", "trtllm", real=False)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_prefill_killed_between_the_legs_is_not_held_against_the_decode(
    fleet, front, stream
):
    spare, victim, decode = await fleet.get(prefills=2)
    router = await front(victim, decode)
    with decode.frozen(but_for_http=True):
        request = asyncio.create_task(router.serves(CHAT, stream=stream))
        await until(decode.holdings, "the second leg")
        await router.enlist(spare)
        victim.kill()
    await request
    assert await router.blamed() - {"prefill"} == {"link"}
    await router.finds("dead", victim)
    assert await decode.kv_moved()


@pytest.mark.dialects("vllm-nixl", "vllm-mooncake", real=False)
async def test_blocks_meant_for_a_dead_decode_are_freed_through_another(fleet, front):
    prefill, spare, victim = await fleet.get(decodes=2)
    router = await front(prefill, victim, flags=["--disable-health-check"])
    with prefill.frozen(but_for_http=True):
        request = asyncio.create_task(router.serves())
        await router.has_in_flight(1)
        await router.enlist(spare)
        victim.kill()
    await request
    await router.serves()
    await prefill.at_rest()


@pytest.mark.dialects("trtllm")
async def test_a_chat_that_cannot_be_continued_ends_with_its_cause(fleet, front):
    prefill, spare, victim = await fleet.get(decodes=2)
    router, answer = await front(prefill, victim), Answer()
    async with victim.slowed():
        stream = asyncio.create_task(router.ask(CHAT, 60, True, answer))
        await until(lambda: answer.texts[0], "some tokens")
        await router.enlist(spare)
        victim.kill()
    with pytest.raises(openai.APIError, match=f"decode {victim.url}"):
        await stream
    assert not answer.finishes
    await router.serves(TEXT)
