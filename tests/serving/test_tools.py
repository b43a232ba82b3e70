"""An answer with reasoning, text and two calls survives a killed decode and preemption."""

import asyncio
import json

import httpx
import pytest

from testing.cluster import Cluster
from testing.waiting import until
from tests.serving.reciting import reciting_model
from tests.serving.stall import stall_after
from tests.workers.api.answers import CHAT, events_of, message_of, streamed

PIECES = [
    *("<thi", "nk>\nTwo", " cities", ".\n</th", "ink>\n\nOne", " moment", ".\n<tool", "_call>\n{"),
    *('"name": "wea', 'ther", "arguments": {"', 'city": "Zü', 'rich"}', "}\n</tool_", "call>\n<"),
    *(
        'tool_call>\n{"name"',
        ': "weather", "argu',
        'ments": {"city',
        '": "東',
        '京"}}',
        "\n</tool_call>",
    ),
]
EXPECTED = {
    "reasoning": "Two cities.",
    "content": "One moment.",
    "calls": [["weather", '{"city": "Zürich"}'], ["weather", '{"city": "東京"}']],
    "finish": "tool_calls",
}
CUTS = (1, 3, 6, 9, 11, 14, 18, 20)
"""In a marker, the reasoning, the text, a name, each call's arguments, and after each call."""
TOOL = {"type": "function", "function": {"name": "weather"}}
BODY = {"messages": [{"role": "user", "content": "Hi"}], "tools": [TOOL], "temperature": 0}
FLAGS = "--reasoning-parser", "qwen3"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return reciting_model(tmp_path_factory.mktemp("reciting") / "model", PIECES)


def without_ids(message):
    return message | {"calls": [call[1:] for call in message["calls"]]}


async def read_events(http, body, events):
    async with http.stream("POST", CHAT, json=streamed(body)) as reply:
        async for line in reply.aiter_lines():
            if line == "data: [DONE]":
                return
            if line:
                events.append(json.loads(line.removeprefix("data: ")))
    raise AssertionError("the stream had no end")


async def test_a_killed_decode_changes_nothing(tmp_path, model):
    with Cluster(tmp_path, model) as cluster:
        router = cluster.add_router()
        cluster.add_worker("prefill", *FLAGS)
        doomed = cluster.add_worker("decode", *FLAGS, prepare=stall_after)
        spare = cluster.add_worker("decode", *FLAGS, start=False)
        await cluster.ready(*cluster.workers[:2])
        async with httpx.AsyncClient(base_url=router.url, timeout=120, trust_env=False) as http:
            streams = {cut: [] for cut in CUTS}
            reading = asyncio.gather(
                *(read_events(http, BODY | {"rid": str(cut)}, streams[cut]) for cut in CUTS)
            )
            await until(lambda: all(len(streams[cut]) == cut for cut in CUTS), "every cut")
            await cluster.ready(spare.start())
            doomed.kill()
            await reading
        assert await spare.metric("pdgate_kv_handoffs_total") == len(CUTS)
        for events in streams.values():
            # A resume from no tokens is an unbroken run under the same reply id.
            again = BODY | {"resume": {"output_ids": [], "id": events[0]["id"]}}
            unbroken = message_of(events_of(await spare.leader.post(CHAT, streamed(again))))
            assert message_of(events) == unbroken
            assert without_ids(unbroken) == EXPECTED | {"usage": unbroken["usage"]}
            assert unbroken["usage"][1] == len(PIECES) + 1


async def test_preemption_changes_nothing(tmp_path, model):
    with Cluster(tmp_path, model) as cluster:
        flags = *FLAGS, "--page-size", 1, "--max-total-tokens", 2048
        worker = await cluster.add_worker("null", *flags).ready()
        # The samples share their prompt's pages, and then outgrow the pool together.
        await worker.leader.post(CHAT, BODY)
        events = events_of(await worker.leader.post(CHAT, streamed(BODY | {"n": 128})))
        assert await worker.metric("pdgate_engine_preemptions_total") > 0
    for index in range(128):
        own = [event for event in events if [c["index"] for c in event["choices"]] == [index]]
        assert without_ids(message_of(own)) == EXPECTED | {"usage": None}


async def test_a_required_call_is_valid_through_a_hand_off_even_from_a_random_model(shared):
    schema = {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tool = {"type": "function", "function": {"name": "switch", "parameters": schema}}
    body = BODY | {"tools": [TOOL, tool], "tool_choice": tool, "temperature": 1, "seed": 1}
    message = message_of([(await shared.router.post(CHAT, body)).json()])
    [(_, name, arguments)] = message["calls"]
    assert (name, message["content"], message["finish"]) == ("switch", "", "tool_calls")
    assert json.loads(arguments) in ({"on": True}, {"on": False})
