"""Each engine behind a router that was given nothing but URLs."""

import asyncio
import json

import openai
import pytest

from testing.waiting import until
from tests.engines.fleet import MAX_MODEL_LEN, MODEL
from tests.engines.front import CHAT, TEXT

PROMPTS = [f"Day {day}. " + "We walked along the river. " * day + "Then" for day in range(1, 9)]


async def test_the_dialect_is_detected_and_answers_equal_the_reference(fleet, front):
    engines = await fleet.get()
    router = await front(*engines)
    for engine in engines:
        worker = await router.worker(engine)
        assert (worker["dialect"], worker["worker_type"]) == (fleet.dialect, engine.role)

    async def moved():
        return sum([await engine.kv_moved() for engine in engines])

    # New prompts, since a decode pulls nothing of one that it has cached.
    for stream in False, True:
        for prompt in f"{stream}. {TEXT}", [{"role": "user", "content": f"{stream}? Why?"}]:
            before = await moved()
            await router.serves(prompt, 12, stream)

            async def kv_has_moved(before=before):
                return await moved() > before

            await until(kv_has_moved, "the engine to count a transfer")
    assert not await router.blamed()


async def test_eight_at_once_and_lists_of_prompts(fleet, front):
    router = await front(*await fleet.get())
    await asyncio.gather(*(router.serves(p, stream=i % 2) for i, p in enumerate(PROMPTS)))
    as_ids = [fleet.reference.encode(prompt) for prompt in PROMPTS[:2]]
    for prompts, stream in (PROMPTS[:3], False), (PROMPTS[:3], True), (as_ids, False):
        (await router.ask(prompts, 6, stream)).check(fleet.reference, prompts, 6)
    assert not await router.blamed()


async def test_three_samples(fleet, front):
    router = await front(*await fleet.get())
    for prompt, stream in (TEXT, False), (CHAT, True):
        options = {"n": 3, "temperature": 1.5, "extra_body": {"ignore_eos": True}}
        answer = await router.ask(prompt, 8, stream, **options)
        assert answer.finishes == dict.fromkeys(range(3), "length")
        assert len(set(answer.texts.values())) > 1
        given = len(fleet.reference.encode(prompt))
        assert answer.usage == (given, 24, given + 24)


async def test_answers_that_end_with_the_prefills_token(fleet, front):
    engines = await fleet.get()
    router = await front(*engines)
    for prompt in TEXT, CHAT:
        first, given = fleet.reference.greedy(prompt, 1), len(fleet.reference.encode(prompt))
        for stream in False, True:
            await router.serves(prompt, 1, stream)
            for ending in {"stop": fleet.reference.decode(first)}, {"stop_token_ids": first}:
                answer = await router.ask(prompt, 6, stream, extra_body=ending)
                assert answer.finishes == {0: "stop"}
                assert answer.usage == (given, 1, given + 1)
    for engine in engines:
        await engine.at_rest()


async def test_limits_are_the_decodes_alone(fleet, front):
    router = await front(*await fleet.get())
    await router.serves(TEXT, 6, extra_body={"min_tokens": 5})
    answer = await router.ask(CHAT, openai.omit, max_completion_tokens=6)
    answer.check(fleet.reference, [CHAT], 6)


async def test_an_engines_refusal_reaches_the_client_and_leaves_nothing_behind(fleet, front):
    engines = await fleet.get()
    router = await front(*engines)
    await router.serves()
    # The first leg of vLLM has neither field, so only the decode refuses.
    for fields in {"max_tokens": 5000}, {"extra_body": {"min_tokens": "many"}}:
        for stream in False, True:
            with pytest.raises(openai.BadRequestError):
                await router.ask(CHAT, stream=stream, **fields)
    await router.serves()
    for engine in engines:
        await engine.at_rest()
    assert not await router.blamed()


@pytest.mark.dialects("vllm-nixl", "vllm-mooncake")
async def test_vllms_decode_computes_the_prompts_logprobs_alone(fleet, front):
    router = await front(*await fleet.get())
    body = {"prompt": TEXT, "max_tokens": 2, "temperature": 0, "prompt_logprobs": 1}
    (choice,) = (await router.post("/v1/completions", body)).json()["choices"]
    assert choice["text"] == fleet.reference.text(TEXT, 2)
    scored = zip(fleet.reference.encode(TEXT), choice["prompt_logprobs"], strict=True)
    assert all(str(token) in scores for token, scores in list(scored)[1:])
    assert await router.metric("pdgate_router_prefill_seconds_count") == 0


@pytest.mark.dialects(real=False)
async def test_a_worker_that_does_both_is_routed_too(fleet, front):
    whole = await fleet.start("both").ready()
    router = await front(whole)
    await router.serves(CHAT, stream=True)
    (await router.ask(PROMPTS[:2])).check(fleet.reference, PROMPTS[:2], 6)
    whole.kill()


async def test_responses_and_messages_give_the_same_text_as_chat(fleet, front):
    router = await front(*await fleet.get())
    common = {"model": MODEL, "temperature": 0}
    messages = common | {"messages": CHAT, "max_tokens": 12}
    responses = common | {"input": CHAT, "max_output_tokens": 12}
    chat = (await router.ask(CHAT, 12)).texts[0]
    assert chat == fleet.reference.text(CHAT, 12)
    assert (await router.post("/v1/messages", messages)).json()["content"][0]["text"] == chat
    (item,) = (await router.post("/v1/responses", responses)).json()["output"]
    assert item["content"][0]["text"] == chat

    async def events(path, body, kind):
        lines = (await router.post(path, body | {"stream": True})).text.split("\n")
        found = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
        return [event["delta"] for event in found if event["type"] == kind]

    deltas = await events("/v1/messages", messages, "content_block_delta")
    assert "".join(delta["text"] for delta in deltas) == chat
    assert "".join(await events("/v1/responses", responses, "response.output_text.delta")) == chat


@pytest.mark.dialects("sglang", "vllm-nixl")
async def test_messages_lowers_a_limit_that_cannot_fit_and_names_a_long_prompt(fleet, front):
    router = await front(*await fleet.get())
    first = fleet.reference.text(CHAT, 1)
    body = {"model": MODEL, "temperature": 0, "messages": CHAT, "stop_sequences": [first]}
    for limit in MAX_MODEL_LEN - 2, 32000:
        reply = await router.post("/v1/messages", body | {"max_tokens": limit})
        assert reply.status_code == 200, reply.text
    long = [{"role": "user", "content": "word " * MAX_MODEL_LEN}]
    reply = await router.post("/v1/messages", body | {"messages": long, "max_tokens": 5})
    assert "prompt is too long" in reply.json()["error"]["message"]
