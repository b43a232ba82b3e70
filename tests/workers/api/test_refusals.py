"""Bad input gets an error that names the field or the limit, and never reaches the engine."""

import asyncio

import pytest

from testing.waiting import until
from tests.workers.api.answers import CHAT, COMPLETIONS, GENERATE
from tests.workers.api.edge import BODY_LIMIT, CONTEXT, POOL

GOOD = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 2},
    CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
    GENERATE: {"text": "a", "sampling_params": {"max_new_tokens": 2}},
}
HOST = {"bootstrap_host": "127.0.0.1"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
TOOL = {"type": "function", "function": {"name": "f"}}


def saying(content, role="user", **rest):
    return {"messages": [{"role": role, "content": content, **rest}]}


REFUSED = [
    (COMPLETIONS, {"prompt": None}, "prompt", "required"),
    (COMPLETIONS, {"prompt": ""}, "prompt", "empty"),
    (COMPLETIONS, {"prompt": []}, "prompt", "empty"),
    (COMPLETIONS, {"prompt": ["a", ""]}, "prompt", "empty"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt", "list of token ids"),
    (COMPLETIONS, {"prompt": [True]}, "prompt", "list of token ids"),
    (COMPLETIONS, {"prompt": [320]}, "prompt", "0 to 319"),
    (COMPLETIONS, {"prompt": [-1]}, "prompt", "0 to 319"),
    (COMPLETIONS, {"prompt": "x" * CONTEXT}, "prompt", f"context length of {CONTEXT}"),
    (COMPLETIONS, {"prompt": "x" * 50_000}, "prompt", f"context length of {CONTEXT}"),
    (COMPLETIONS, {"prompt": "x" * POOL}, "prompt", f"{POOL} tokens (--max-total-tokens)"),
    (COMPLETIONS, {"prompt": ["a"] * 129, "n": 2}, "prompt", "256"),
    (COMPLETIONS, {"max_tokens": CONTEXT}, "max_tokens", f"at most {CONTEXT - 1}"),
    (COMPLETIONS, {"max_tokens": -1}, "max_tokens", "0"),
    (COMPLETIONS, {"min_tokens": 3}, "min_tokens", "max_tokens"),
    (COMPLETIONS, {"min_tokens": CONTEXT, "max_tokens": None}, "min_tokens", "context length"),
    (COMPLETIONS, {"n": 129}, "n", "128"),
    (COMPLETIONS, {"temperature": -1}, "temperature", "0"),
    (COMPLETIONS, {"temperature": "nan"}, "temperature", "finite"),
    (COMPLETIONS, {"top_p": 1.5}, "top_p", "1"),
    (COMPLETIONS, {"repetition_penalty": 0}, "repetition_penalty", "0.01"),
    (COMPLETIONS, {"logprobs": 21}, "logprobs", "20"),
    (COMPLETIONS, {"logit_bias": {"320": 1}}, "logit_bias", "0 to 319"),
    (COMPLETIONS, {"logit_bias": {"3": 101}}, "logit_bias.3", "100"),
    (COMPLETIONS, {"stop_token_ids": [2**70]}, "stop_token_ids", "0 to 319"),
    (COMPLETIONS, {"stop": ["a"] * 65}, "stop", "64"),
    (COMPLETIONS, {"stop": "a" * 1025}, "stop.0", "1024"),
    (COMPLETIONS, {"suffix": "end"}, "suffix", "not supported"),
    (COMPLETIONS, {"best_of": 3}, "best_of", "not supported"),
    (COMPLETIONS, HOST, "bootstrap_room", "both"),
    (COMPLETIONS, {"bootstrap_room": 1}, "bootstrap_host", "both"),
    (COMPLETIONS, HOST | {"bootstrap_room": 0}, "bootstrap_room.0", "1"),
    (COMPLETIONS, HOST | {"bootstrap_room": 2**63}, "bootstrap_room.0", str(2**63 - 1)),
    (COMPLETIONS, HOST | {"bootstrap_room": [1, 2]}, "bootstrap_room", "2 entries"),
    (COMPLETIONS, HOST | {"bootstrap_room": [1, 1], "n": 2}, "bootstrap_room", "share"),
    (COMPLETIONS, {"bootstrap_host": "a/b", "bootstrap_room": 1}, "bootstrap_host.0", "host"),
    (COMPLETIONS, {"resume": {"output_ids": [9]}, "n": 2}, "resume", "one sample"),
    (COMPLETIONS, {"resume": {"output_ids": [320]}}, "resume.output_ids", "0 to 319"),
    (COMPLETIONS, {"resume": {"output_ids": [9] * 3}}, "resume.output_ids", "end"),
    (CHAT, {"messages": []}, "messages", "1 item"),
    (CHAT, saying("x" * CONTEXT), "messages", "context length"),
    (CHAT, saying(3), "messages.0.content", "string"),
    (CHAT, saying([{"type": "text"}]), "messages.0.content", "each part"),
    (CHAT, saying([IMAGE]), "messages", "'image_url' is not supported"),
    (CHAT, saying("a", "robot"), "messages.0.role", "assistant"),
    (CHAT, saying("a", "function"), "messages", "not supported"),
    (CHAT, saying(None, "assistant", tool_calls=[{}]), "messages.0.tool_calls.0.function", "req"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools.0", "must be like"),
    (CHAT, {"tools": [{"type": "custom"}]}, "tools", "'custom' is not supported"),
    (CHAT, {"tools": [{"function": {"name": "a b"}}]}, "tools.0", "no spaces"),
    (CHAT, {"tools": [{"function": {"name": "f", "parameters": 1}}]}, "tools.0", "JSON schema"),
    (CHAT, {"tools": [TOOL] * 1025}, "tools", "1024"),
    (CHAT, {"tool_choice": "required"}, "tool_choice", "no tools"),
    (CHAT, {"tool_choice": "any", "tools": [TOOL]}, "tool_choice", "none, auto, required"),
    (CHAT, {"tool_choice": TOOL}, "tool_choice", "tools has no 'f'"),
    (CHAT, {"functions": [TOOL["function"]]}, "functions", "not supported"),
    (COMPLETIONS, {"tools": [TOOL]}, "tools", "not supported"),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format", "json_object"),
    (COMPLETIONS, {"prompt_logprobs": 0}, "prompt_logprobs", "not supported"),
    (CHAT, {"echo": True}, "echo", "not supported"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", "logprobs"),
    (CHAT, {"max_completion_tokens": "many"}, "max_completion_tokens", "integer"),
    (
        CHAT,
        {"continue_final_message": True, "add_generation_prompt": True},
        "continue_final_message",
        "add_generation_prompt",
    ),
    (GENERATE, {"text": None}, "text", "input_ids"),
    (GENERATE, {"input_ids": [1]}, "text", "input_ids"),
    (GENERATE, {"max_new_tokens": 5}, "max_new_tokens", "inside sampling_params"),
    (GENERATE, {"temperature": 0}, "temperature", "inside sampling_params"),
    (GENERATE, {"image_data": "a.png"}, "image_data", "not supported"),
    (GENERATE, {"sampling_params": {"stop_regex": "a+"}}, "stop_regex", "not supported"),
    (GENERATE, {"regex": "a+"}, "regex", "inside sampling_params"),
    (GENERATE, {"sampling_params": {"top_k": -2}}, "sampling_params.top_k", "-1"),
]


@pytest.mark.parametrize(("path", "change", "param", "words"), REFUSED)
async def test_the_field_and_its_limit_are_named(http, backend, path, change, param, words):
    reply = await http.post(path, json=GOOD[path] | change | {"stream": True})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], error["owner"]) == (400, param, "client")
    assert error["message"].startswith(f"{param}: ") and words in error["message"]
    assert backend.jobs == []
    assert (await http.post(path, json=GOOD[path])).status_code == 200


@pytest.mark.parametrize(
    ("content", "status", "code"),
    [
        (b'{"prompt": ', 400, "invalid_json"),
        (b'{"prompt": "\xff"}', 400, "invalid_json"),
        (b"[" * 50_000, 400, "invalid_json"),
        (b'{"prompt": "a", "model": "other"}', 404, "model_not_found"),
        (b" " * (BODY_LIMIT + 1), 413, "body_too_large"),
    ],
    ids=["cut", "latin-1", "deep", "model", "large"],
)
async def test_a_body_that_cannot_be_served_gets_json(http, content, status, code):
    reply = await http.post(COMPLETIONS, content=content)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)


@pytest.mark.parametrize("path", GOOD)
async def test_no_value_of_any_field_is_an_internal_error(http, backend, path):
    from workers.api.schemas import ChatBody, CompletionBody, GenerateBody

    backend.script = [9] * CONTEXT
    schema = {COMPLETIONS: CompletionBody, CHAT: ChatBody, GENERATE: GenerateBody}[path]
    for name in schema.model_fields:
        for value in (True, -1, 2**80, 1e-320, "", [], [None], [[]], {}, {"messages": [1]}):
            reply = await http.post(path, json=GOOD[path] | {name: value})
            assert reply.status_code in (200, 400), (name, value, reply.text)


async def test_the_bytes_that_wait_to_be_tokenized_are_bounded(http, monkeypatch):
    monkeypatch.setattr("workers.api.routes.MAX_UNREAD_BYTES", 1000)
    begun, may_end = asyncio.Event(), asyncio.Event()

    async def slow_and_large():
        yield b'{"prompt": "a", "max_tokens": 1' + b" " * 2000
        begun.set()
        await may_end.wait()
        yield b"}"

    async def is_refused():
        return (await http.post(COMPLETIONS, json=GOOD[COMPLETIONS])).status_code == 429

    large = asyncio.create_task(http.post(COMPLETIONS, content=slow_and_large()))
    await until(begun.is_set)
    await http.get("/v1/models")  # by its answer, the bytes that were sent before it have been read
    await until(is_refused)
    may_end.set()
    assert (await large).status_code == 200
    assert not await is_refused()
