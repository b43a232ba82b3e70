"""What only SGLang's dialect has: `/generate`, failures inside a 200, and the prompt's logprobs."""

import asyncio
import itertools
import json
import uuid

import pytest

from testing.waiting import free_port
from tests.engines.fleet import MODEL
from tests.engines.front import CHAT, TEXT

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


@pytest.mark.parametrize("by_rid", [True, False], ids=["rid", "all"])
async def test_an_abort_at_the_engine_ends_the_request_with_its_partial_text(fleet, front, by_rid):
    prefill, decode = await fleet.get()
    router, whole = await front(prefill, decode), fleet.reference.text(TEXT, 12, ignore_eos=True)
    sampling = {"max_new_tokens": 1500, "temperature": 0, "ignore_eos": True}
    generate = {"text": TEXT, "sampling_params": sampling, "return_logprob": True}
    complete = {"model": MODEL, "prompt": TEXT, "max_tokens": 1500, "temperature": 0}
    requests = {"/generate": generate, "/v1/completions": complete | {"ignore_eos": True}}
    for (path, body), stream in itertools.product(requests.items(), (False, True)):
        async with decode.slowed():
            rid = f"rollout-{uuid.uuid4()}"
            body = body | {"rid": rid, "stream": stream}
            request = asyncio.create_task(router.post(path, body))
            await decode.has_made_tokens()
            await decode.post("/abort_request", {"rid": rid} if by_rid else {"abort_all": True})
            parts = documents(await request)
        if path == "/generate":
            text, finish = parts[-1]["text"], parts[-1]["meta_info"]["finish_reason"]["type"]
        else:
            text = "".join(part["choices"][0]["text"] for part in parts)
            finish = parts[-1]["choices"][0]["finish_reason"]
        assert finish == "abort" and text and text[: len(whole)] == whole[: len(text)]
        await decode.at_rest()
    assert await router.metric("pdgate_router_retries_total") == 0
    assert not await router.blamed()
