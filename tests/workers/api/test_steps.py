"""The path that most tokens take, from the engine's sink to the connection."""

import asyncio
import json

import pytest

from pdcore.errors import ApiError
from tests.workers.api.edge import ids_of
from workers.api.replies import EventStream
from workers.api.steps import StepQueue
from workers.engine.jobs import StepOutput
from workers.messages import Token

CHAT = {"messages": [{"role": "user", "content": "hi"}]}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
ANSWER = 'né "日本" <tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


def step(token, finish=None):
    return StepOutput(Token(token), finish)


async def test_a_consumer_gets_steps_after_the_engines_turn_and_until_it_declines():
    steps, seen = StepQueue(), []
    feeding = asyncio.create_task(steps.feed(lambda s: seen.append(s.token.id) or s.token.id < 2))
    await asyncio.sleep(0)
    steps.put(step(1))
    assert not seen
    await asyncio.sleep(0)
    assert seen == [1] and not feeding.done()
    for later in (step(2), step(3), step(4, "stop")):
        steps.put(later)
    assert await feeding and seen == [1, 2]
    assert [later.token.id async for later in steps] == [3, 4]


async def test_the_engines_error_comes_after_the_steps_before_it():
    steps, seen = StepQueue(), []
    steps.put(step(1))
    steps.put(ApiError(503, "worker_crashed", "gone"))
    with pytest.raises(ApiError, match="gone"):
        await steps.feed(lambda s: not seen.append(s.token.id))
    assert (seen, steps.outcome) == ([1], "worker_crashed")


async def test_a_consumers_exception_is_raised_in_its_task():
    steps = StepQueue()
    asyncio.get_running_loop().call_soon(steps.put, step(1))
    with pytest.raises(ZeroDivisionError):
        await steps.feed(lambda s: 1 / 0)


async def test_a_cancelled_reader_is_given_nothing_more():
    steps, seen = StepQueue(), []
    feeding = asyncio.create_task(steps.feed(seen.append))
    await asyncio.sleep(0)
    steps.put(step(1))
    feeding.cancel()
    await asyncio.wait([feeding])
    assert feeding.cancelled() and not seen


def events_of(body):
    events = [json.loads(line[6:]) for line in body.split("\n\n") if line.startswith("data: {")]
    assert body.endswith("data: [DONE]\n\n")
    return events


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"prompt": "hi", "stop": "name!"}),
        ("/v1/completions", {"prompt": "hi", "echo": True}),
        ("/v1/completions", {"prompt": "hi", "logprobs": 0}),
        ("/v1/chat/completions", CHAT),
        ("/v1/chat/completions", CHAT | {"tools": TOOLS}),
        ("/v1/chat/completions", CHAT | {"logprobs": True}),
        ("/v1/chat/completions", CHAT | {"stream_options": {"continuous_usage_stats": True}}),
    ],
    ids=["text", "echo", "text logprobs", "chat", "tools", "chat logprobs", "usage"],
)
async def test_a_stream_is_the_same_on_both_paths(http, backend, monkeypatch, path, fields):
    backend.script, backend.context = ids_of(ANSWER), (2000, 2000)
    monkeypatch.setattr("workers.api.forms.os.urandom", bytes)
    body, sent_now = fields | {"stream": True, "max_tokens": len(backend.script)}, []
    send_now = EventStream._send_now

    async def stream_with(quick):
        monkeypatch.setattr(EventStream, "_send_now", quick)
        return [e | {"created": 0} for e in events_of((await http.post(path, json=body)).text)]

    direct = await stream_with(lambda *given: sent_now.append(send_now(*given)) or sent_now[-1])
    assert sent_now == [False] + [True] * (len(backend.script) - 2)
    assert direct == await stream_with(lambda *given: False)


async def test_an_http_1_0_client_gets_no_chunk_framing(http, backend):
    body = json.dumps({"prompt": "hi", "stream": True, "max_tokens": 5}).encode()
    reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
    writer.write(
        b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    )
    reply = await asyncio.wait_for(reader.read(), 60)
    writer.close()
    events = events_of(reply.decode().partition("\r\n\r\n")[2])
    assert [event["choices"][0]["token_ids"] for event in events] == [
        [t] for t in backend.script[:5]
    ]
