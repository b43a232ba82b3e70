"""What the engines do with the requests that the router must never send. No router takes part.

These keep the fakes as strict as the engines, and show that the other tests could fail. The last
ones end an engine, which is why this file sorts last.
"""

import asyncio
import contextlib
import json
import random
import uuid

import httpx
import pytest

from testing.waiting import until
from tests.engines.fleet import MODEL

sglang = pytest.mark.dialects("sglang")
vllm = pytest.mark.dialects("vllm-nixl", "vllm-mooncake")
COMPLETIONS = "/v1/completions"


def body(prompt="The capital of France is", **fields):
    return {"model": MODEL, "prompt": prompt, "max_tokens": 4, "temperature": 0} | fields


def twins(number):
    """Two prompts of one length, which differ only in their first block of KV and their answers."""
    line = "{}. The password is {}. " + "It was a very long way, and the weather was fine. " * 3
    return [line.format(number, word) + "The password is" for word in ("Italy", "Japan")]


def text(reply, index=0):
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][index]["text"]


def events(reply):
    assert reply.status_code == 200 and reply.text.endswith("data: [DONE]\n\n"), reply.text
    return [json.loads(line[5:]) for line in reply.text.split("\n\n")[:-2]]


def room(prefill):
    address = {"bootstrap_host": prefill.host, "bootstrap_port": prefill.side_port}
    return address | {"bootstrap_room": random.getrandbits(62) + 1}


async def prefilled(prefill, prompt="The capital of France is", **fields):
    """Runs vLLM's first leg, and gives the field that the second needs."""
    params = {"do_remote_decode": True, "transfer_id": uuid.uuid4().hex}
    first = body(prompt, max_tokens=1, kv_transfer_params=params, **fields)
    reply = (await prefill.post(COMPLETIONS, first)).json()
    if prefill.dialect == "vllm-nixl":
        return {"kv_transfer_params": reply["kv_transfer_params"]}
    assert reply["kv_transfer_params"] is None
    bootstrap = f"http://{prefill.host}:{prefill.side_port}"
    engine_id = httpx.get(f"{bootstrap}/query", trust_env=False).json()["0"]["engine_id"]
    source = {"remote_bootstrap_addr": bootstrap, "remote_engine_id": engine_id}
    params |= source | {"do_remote_decode": False, "do_remote_prefill": True}
    return {"kv_transfer_params": params}


async def crashes(engine, request):
    with contextlib.suppress(httpx.TransportError):
        await engine.post(COMPLETIONS, request)
    assert await engine.exited() is not None


@sglang
async def test_sglang_answers_from_the_kv_of_another_prompt(fleet):
    prefill, decode = await fleet.get()
    (italy, japan), fields = twins(1), room(prefill)
    _, reply = await asyncio.gather(
        prefill.post(COMPLETIONS, body(italy, **fields)),
        decode.post(COMPLETIONS, body(japan, **fields)),
    )
    assert text(reply) == fleet.reference.text(italy, 4) != fleet.reference.text(japan, 4)


@sglang
async def test_sglang_refuses_several_samples(fleet):
    prefill, _ = await fleet.get()
    reply = await prefill.post(COMPLETIONS, body(n=2, temperature=1, **room(prefill)))
    assert reply.status_code == 400


@sglang
async def test_sglang_hides_the_refusal_of_a_stream_in_a_200(fleet):
    _, decode = await fleet.get()
    assert (await decode.post(COMPLETIONS, body())).status_code == 400
    chat = body(messages=[{"role": "user", "content": "Hi"}], stream=True)
    assert events(await decode.post("/v1/chat/completions", chat))[0]["error"]["code"] == 400
    (event,) = events(await decode.post("/generate", {"text": "Hi", "stream": True}))
    assert "error" not in event
    assert event["meta_info"]["finish_reason"]["status_code"] == 400


@sglang
async def test_sglang_aborts_by_prefix_and_words_that_as_a_failed_transfer(fleet):
    prefill, _ = await fleet.get()
    legs = (prefill.post(COMPLETIONS, body(rid=rid, **room(prefill))) for rid in ("r1", "r10"))
    waiting = asyncio.gather(*legs)

    async def both_wait():
        return 2 in (await prefill.holdings()).values()

    await until(both_wait)
    await prefill.post("/abort_request", {"rid": "r1"})
    for reply in await waiting:
        assert reply.status_code == 500
        assert reply.json()["message"].startswith("Prefill bootstrap failed")


@sglang
async def test_sglang_crashes_on_a_room_of_64_bits(fleet):
    prefill, decode = await fleet.get()
    request = body(**room(prefill) | {"bootstrap_room": 2**63})
    other_leg = asyncio.create_task(decode.post(COMPLETIONS, request))
    await crashes(prefill, request)
    other_leg.cancel()


@vllm
@pytest.mark.parametrize("field", [{"min_tokens": 2}, {"stream_options": {"include_usage": True}}])
async def test_vllm_refuses_a_first_leg_that_keeps(fleet, field):
    prefill, _ = await fleet.get()
    assert (await prefill.post(COMPLETIONS, body(max_tokens=1, **field))).status_code == 400


@vllm
async def test_vllm_frees_blocks_on_a_refusal_but_not_on_the_schemas(fleet):
    prefill, decode = await fleet.get()
    params = await prefilled(prefill)
    assert (await decode.post(COMPLETIONS, body(min_tokens="x", **params))).status_code == 400
    # By the end of a whole hand-off, a notice would have come. NIXL's first also needs a handshake.
    reply = await decode.post(COMPLETIONS, body(**await prefilled(prefill)))
    assert text(reply) == fleet.reference.text(body()["prompt"], 4)
    assert await prefill.holdings()
    assert (await decode.post(COMPLETIONS, body(model="none", **params))).status_code == 404
    await prefill.at_rest()


@vllm
async def test_vllm_keeps_the_kv_of_another_prompt_in_its_cache(fleet):
    prefill, decode = await fleet.get()
    italy, japan = twins(2)
    right = fleet.reference.text(japan, 4)
    params = await prefilled(prefill, italy)
    assert text(await decode.post(COMPLETIONS, body(japan, **params))) != right
    assert text(await decode.post(COMPLETIONS, body(japan))) != right


@pytest.mark.dialects("vllm-mooncake")
async def test_mooncake_holds_nothing_if_the_first_token_ends_the_answer(fleet):
    prefill, _ = await fleet.get()
    ending = fleet.reference.greedy(body()["prompt"], 1)
    await prefilled(prefill, stop_token_ids=ending)
    await prefill.at_rest()


@pytest.mark.dialects("vllm-nixl")
async def test_nixl_continues_a_list_of_prompts_from_the_first_ones_kv(fleet):
    prefill, decode = await fleet.get()
    prompts = twins(3)
    reply = await decode.post(COMPLETIONS, body(prompts, **await prefilled(prefill, prompts)))
    assert text(reply, 0) == fleet.reference.text(prompts[0], 4)
    assert text(reply, 1) != fleet.reference.text(prompts[1], 4)
    assert await prefill.holdings()


@pytest.mark.dialects("vllm-nixl")
async def test_nixl_crashes_on_params_that_name_no_blocks(fleet):
    _, decode = await fleet.get()
    await crashes(decode, body(kv_transfer_params={"do_remote_prefill": True}))


@pytest.mark.dialects("vllm-mooncake")
async def test_mooncake_crashes_on_the_leg_of_the_other_role(fleet):
    _, decode = await fleet.get()
    await crashes(decode, body(kv_transfer_params={"do_remote_decode": True, "transfer_id": "x"}))
