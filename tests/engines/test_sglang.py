"""What only SGLang's dialect has: `/generate`, failures inside a 200, and the prompt's logprobs."""

import asyncio
import json

import pytest

from testing.waiting import free_port, until
from tests.engines.fleet import MODEL
from tests.engines.front import CHAT, TEXT, Answer

pytestmark = pytest.mark.dialects("sglang")
GREEDY = {"max_new_tokens": 4, "temperature": 0}


def documents(reply):
    assert reply.status_code == 200, reply.text
    if not reply.text.startswith("data:"):
        return [reply.json()]
    return [json.loads(event[5:]) for event in reply.text.split("\n\n")[:-2]]


async def test_generate_and_the_prompts_logprobs(fleet, front):
    router, reference = await front(*await fleet.get()), fleet.reference
    ids = reference.encode(TEXT)
    for stream in False, True:
        body = {"text": TEXT, "sampling_params": GREEDY, "stream": stream, "rid": "mine"}
        body |= {"return_logprob": True, "logprob_start_len": 0}
        last = documents(await router.post("/generate", body))[-1]
        assert (last["text"], last["meta_info"]["id"]) == (reference.text(TEXT, 4), "mine")
        assert [entry[1] for entry in last["meta_info"]["input_token_logprobs"]] == ids

        body = {"model": MODEL, "prompt": TEXT, "max_tokens": 4, "temperature": 0}
        body |= {"echo": True, "logprobs": 1, "stream": stream}
        chunks = documents(await router.post("/v1/completions", body))
        tokens = [token for chunk in chunks for token in chunk["choices"][0]["logprobs"]["tokens"]]
        assert "".join(tokens) == TEXT + reference.text(TEXT, 4)
    reply = await router.post("/generate", {"text": [TEXT, "One, two,"], "sampling_params": GREEDY})
    assert [one["text"] for one in reply.json()] == [
        reference.text(p, 4) for p in (TEXT, "One, two,")
    ]


async def test_a_failed_transfer_is_never_a_200(fleet, front):
    prefill, decode = await fleet.get()
    flags = ["--prefill", prefill.url, free_port(), "--disable-retries"]
    router = await front(decode, flags=flags)
    await router.finds("ready", prefill)
    requests = {"/generate": {"text": TEXT}, "/v1/chat/completions": {"messages": CHAT}}
    replies = await asyncio.gather(
        *(
            router.post(path, body | {"stream": stream})
            for path, body in requests.items()
            for stream in (False, True)
        )
    )
    for reply in replies:
        error = reply.json()["error"]
        assert (reply.status_code, error["owner"]) == (502, "link")
        assert prefill.url in error["message"] and decode.url in error["message"]
    await prefill.at_rest()


async def test_an_answer_that_the_engine_aborts_is_not_taken_for_a_whole_one(fleet, front):
    prefill, decode = await fleet.get()
    router, answer = await front(prefill, decode), Answer()
    async with decode.slowed():
        requests = asyncio.gather(
            router.serves(CHAT, 60, stream=True, answer=answer), router.serves(CHAT, 60)
        )
        await decode.has_running(2)
        await until(lambda: len(answer.texts[0]) >= 10, "some tokens")
        await decode.post("/abort_request", {"abort_all": True})
    await requests
    assert await router.metric("pdgate_router_attempt_failures_total", owner="decode") == 2
