"""Bad input gets an error that names the field or the limit, and costs the next request nothing."""

import asyncio

import pytest

from tests.serving.cases import CHATTY, GREEDY, ask, path_of, sent
from tests.serving.counters import counting
from tests.workers.api.answers import CHAT, COMPLETIONS

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
TOOL = {"type": "function", "function": {"name": "f"}}
REFUSALS = [
    (GREEDY | {"model": "other"}, 404, "model", "other"),
    (GREEDY | {"prompt": ""}, 400, "prompt", "empty"),
    (GREEDY | {"prompt": []}, 400, "prompt", "empty"),
    (GREEDY | {"prompt": ["", ""]}, 400, "prompt", "empty"),
    (GREEDY | {"prompt": None}, 400, "prompt", "required"),
    (GREEDY | {"prompt": 7}, 400, "prompt", "string"),
    (GREEDY | {"prompt": [5, 320]}, 400, "prompt", "0 to 319"),
    (GREEDY | {"prompt": "x" * 2048}, 400, "prompt", "2048 tokens"),
    (GREEDY | {"prompt": "long " * 600_000}, 400, "prompt", "2048 tokens"),
    (GREEDY | {"max_tokens": 2040}, 400, "max_tokens", "2048 tokens"),
    (GREEDY | {"max_tokens": -1}, 400, "max_tokens", "0"),
    (GREEDY | {"temperature": "hot"}, 400, "temperature", "number"),
    (GREEDY | {"n": 0}, 400, "n", "1"),
    (GREEDY | {"n": 10**6}, 400, "n", ""),
    (CHATTY | {"messages": []}, 400, "messages", "at least 1"),
    (CHATTY | {"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "messages", "image_url"),
    (CHATTY | {"functions": [TOOL["function"]]}, 400, "functions", "not supported"),
    (CHATTY | {"tool_choice": TOOL}, 400, "tool_choice", "tools has no 'f'"),
    (CHATTY | {"response_format": {"type": "yaml"}}, 400, "response_format", "json_object"),
]


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"].startswith("application/json")
    assert response.headers["x-request-id"]
    error = response.json()["error"]
    assert error["type"] == "invalid_request_error" and error["code"]
    return error


async def assert_serves(cluster, prefill, decode):
    async with counting(prefill, decode) as (_, counted):
        answer = await ask(cluster.router, GREEDY | {"prompt": "Next."})
    assert (len(answer["choices"][0]["token_ids"]), counted.handoffs) == (24, 1)


@pytest.mark.parametrize(("body", "status", "param", "words"), REFUSALS, ids=range(len(REFUSALS)))
async def test_a_refusal_names_its_field(shared, body, status, param, words):
    for stream in (False, True):
        error = error_of(await shared.router.post(path_of(body), sent(body, stream)), status)
        assert error["param"] == param
        assert words in error["message"]
    await assert_serves(shared, shared.prefill, shared.decode)


async def test_malformed_json_is_refused(shared):
    both = b'{"prompt": "%b", "messages": [{"role": "user", "content": "%b"}]}'
    for raw in (b"", b'{"prompt": "a"', b"[]", both % (b"\xff", b"\xff")):
        for path in (COMPLETIONS, CHAT):
            error = error_of(await shared.router.request("POST", path, content=raw), 400)
            assert "JSON" in error["message"] or "UTF-8" in error["message"]
    await assert_serves(shared, shared.prefill, shared.decode)


async def test_fifty_refusals_take_no_worker_out(shared):
    body = sent(GREEDY | {"prompt": "x" * 3000}, stream=True)
    for reply in await asyncio.gather(*(shared.router.post(COMPLETIONS, body) for _ in range(50))):
        error_of(reply, 400)
    await assert_serves(shared, shared.prefill, shared.decode)


async def test_a_client_cannot_steer_a_hand_off_or_a_resume(shared):
    forged = GREEDY | shared.alone.room() | {"resume": {"output_ids": [5, 6, 7]}}
    assert await ask(shared.router, forged) == await ask(shared.router, GREEDY)


async def test_a_prompt_that_one_leg_can_never_take_is_refused_with_that_limit(cluster):
    router = cluster.add_router()
    prefill = cluster.add_worker("prefill", "--context-length", 100)
    decode = cluster.add_worker("decode", "--max-total-tokens", 64)
    await cluster.ready()
    error = error_of(await router.post(COMPLETIONS, sent(GREEDY | {"prompt": [7] * 70}, True)), 400)
    assert "KV pool of 64 tokens (--max-total-tokens)" in error["message"]
    await assert_serves(cluster, prefill, decode)

    decode.kill()
    await cluster.ready(decode := cluster.add_worker("decode"))
    long = sent(GREEDY | {"prompt": [7] * 150}, True)
    error = error_of(await prefill.leader.post(COMPLETIONS, long | prefill.room()), 400)
    assert "context length of 100 tokens" in error["message"]
    served = await router.post(COMPLETIONS, long)  # The decode has room, so it prefills for itself.
    assert (served.status_code, served.headers["x-pdgate-prefill"]) == (200, decode.url)
    await assert_serves(cluster, prefill, decode)
    for worker in (prefill, decode):
        await worker.at_rest()
