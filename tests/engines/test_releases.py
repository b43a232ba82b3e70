"""What older releases of SGLang and vLLM need, and what TensorRT-LLM's source asks for."""

import asyncio
import json
from itertools import pairwise

import openai
import pytest

from testing.waiting import free_port, until
from tests.engines.fleet import MAX_MODEL_LEN, MODEL
from tests.engines.front import CHAT, TEXT, Answer
from tests.engines.test_agents import TOOLS, turn

vllm = pytest.mark.dialects("vllm-nixl", real=False)
sglang = pytest.mark.dialects("sglang", real=False)
trtllm = pytest.mark.dialects("trtllm")
LONG = "We walked along the river, and then " * 55


async def request_ids(engine):
    return [request["headers"].get("x-request-id") for request in await engine.requests()]


async def unlimited_and_broken(router, victim, spare, body):
    """The text of a completion that has no limit, whose decode is killed."""
    body = {"model": MODEL, "prompt": LONG, "temperature": 0, "stream": True} | body
    async with victim.slowed():
        request = asyncio.create_task(router.post("/v1/completions", body))

        async def has_token():
            return await router.metric("pdgate_router_time_to_first_token_seconds_count")

        await until(has_token)
        await router.enlist(spare)
        victim.kill()
    answer = Answer()
    for event in (await request).text.split("\n\n")[:-2]:
        answer.add(openai.types.Completion.construct(**json.loads(event[5:])))
    assert await router.metric("pdgate_router_resumes_total") == 1
    return answer.texts[0]


@vllm
async def test_old_vllm_gets_an_id_for_each_attempt_and_a_new_one_gets_the_clients(fleet, front):
    mine = {"x-request-id": "mine"}
    prefill, decode = await fleet.older("0.9.2")
    router = await front(prefill, decode)
    prompts = [f"{day}. {LONG[:40]}" for day in range(4)]
    (await router.ask(prompts, extra_headers=mine)).check(fleet.reference, prompts, 6)
    ids = await request_ids(prefill)
    assert len(set(ids)) == 4 and all(each.startswith("mine-") for each in ids)
    assert sorted(await request_ids(decode)) == sorted(ids)
    await prefill.at_rest()

    prefill, decode = await fleet.get()
    await (await front(prefill, decode)).serves(extra_headers=mine)
    assert (await request_ids(prefill))[-1] == (await request_ids(decode))[-1] == "mine"


@vllm
async def test_old_vllm_serves_a_short_prompt_and_a_required_call_and_frees_blocks(fleet, front):
    prefill, decode = await fleet.older("0.9.2")
    router = await front(prefill, decode)
    await router.serves("Hi")
    called = await turn(router, "whole", tools=TOOLS, tool_choice="required")
    assert called.names == ["get_weather"] and await decode.kv_moved()
    for fields in {"max_tokens": 5000}, {"extra_body": {"min_tokens": "many"}}:
        with pytest.raises(openai.BadRequestError):
            await router.ask(CHAT, **fields)
        await prefill.at_rest()
    await router.serves(CHAT)
    assert not await router.blamed()


@vllm
async def test_a_null_limit_means_the_end_of_the_context_to_old_vllm(fleet, front):
    prefill, victim, spare = await fleet.older("0.11.0", ["prefill", "decode", "decode"])
    text = await unlimited_and_broken(
        await front(prefill, victim), victim, spare, {"max_tokens": None}
    )
    assert text == fleet.reference.text(LONG, MAX_MODEL_LEN - len(LONG))


@sglang
async def test_old_sglang_tells_a_failed_transfer_from_an_invalid_grammar(fleet, front):
    prefill, decode = await fleet.older("0.5.6")
    router = await front(prefill, decode)
    with pytest.raises(openai.BadRequestError, match="grammar"):
        await router.ask(CHAT, stream=True, extra_body={"regex": "(["})
    assert await router.metric("pdgate_router_retries_total") <= 1
    assert not await router.metric("pdgate_router_attempt_failures_total", kind="failed")

    flags = ["--prefill", prefill.url, free_port(), "--retry-max-retries", 2]
    unlinked = await front(decode, flags=flags)
    await unlinked.finds("ready", prefill)
    with pytest.raises(openai.InternalServerError):
        await unlinked.ask(CHAT, stream=True)
    assert await unlinked.metric("pdgate_router_retries_total") == 1


@trtllm
async def test_trtllms_own_failures_are_not_the_clients(fleet, front):
    prefill, decode = await fleet.get()
    messages = ["Request 7 timed out", "Generation failed: Request timed out (KV transfer)"]
    for message in [*messages, "Disagg KV cache transfer error"]:
        failing = await fleet.start("decode", env={"FAKE_FAILURE": message}).ready()
        router = await front(prefill, failing, decode, flags=["--policy", "round_robin"])
        await asyncio.gather(router.serves(), router.serves())
        assert await router.blamed() == {"link"}
        failing.kill()
    prefill.kill()  # it still holds the blocks that were never pulled


@trtllm
async def test_trtllm_resumes_to_the_end_of_the_context_and_counts_its_tags_up(fleet, front):
    prefill, spare, victim = await fleet.get(decodes=2)
    router = await front(prefill, victim)
    text = await unlimited_and_broken(router, victim, spare, {})
    assert text == fleet.reference.text(LONG, MAX_MODEL_LEN - len(LONG))
    assert "/_internal/tokenize" in {request["path"] for request in await spare.requests()}
    await router.serves(TEXT)
    params = [request["body"]["disaggregated_params"] for request in await prefill.requests()]
    numbers = [each["disagg_request_id"] for each in params[-3:]]
    assert [(later - earlier) % 2**12 for earlier, later in pairwise(numbers)] == [1, 1]
