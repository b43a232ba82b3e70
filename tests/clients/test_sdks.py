"""The makers' SDKs run a tool loop through a real router, and a decode may die inside a call."""

import json

import anthropic
import openai
import pytest
from pydantic import BaseModel

from router.client_apis.messages.api import MESSAGES
from router.client_apis.responses.api import RESPONSES
from tests.clients.scripted import (
    ANSWER,
    CACHED_TOKENS,
    FILE,
    TASK,
    THOUGHTS,
    ScriptedModel,
    check_no_client_retried,
)
from tests.router.client_apis.translating import checked_events, rebuilt
from tests.router.puppets import MODEL

SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}}
each_fate = pytest.mark.parametrize("dies_in_turn", [None, 2], ids=["calm", "decode dies"])


class Write(BaseModel):
    word: str


def run_tool(name, arguments, written):
    if name == "read":
        return FILE
    written.append(Write(**arguments).word)
    return "Written."


async def openai_loop(stage, ask):
    tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in ("read", "write")]
    items, written = [{"role": "user", "content": TASK}], []
    async with openai.AsyncOpenAI(base_url=f"{stage.url}/v1", api_key="k", max_retries=0) as client:
        for thought in THOUGHTS:
            response = await ask(client, model=MODEL, input=items, tools=tools)
            assert response.output[0].content[0].text == thought
            items += response.output
            if (call := response.output[-1]).type == "function_call":
                result = run_tool(call.name, json.loads(call.arguments), written)
                items += [
                    {"type": "function_call_output", "call_id": call.call_id, "output": result}
                ]
    assert (response.output_text, written) == (ANSWER, ["reward"])
    assert response.usage.input_tokens_details.cached_tokens == CACHED_TOKENS


async def anthropic_loop(stage, ask):
    tools = [{"name": name, "input_schema": SCHEMA} for name in ("read", "write")]
    messages, written = [{"role": "user", "content": TASK}], []
    async with anthropic.AsyncAnthropic(base_url=stage.url, api_key="k", max_retries=0) as client:
        for thought in THOUGHTS:
            reply = await ask(client, model=MODEL, max_tokens=99, messages=messages, tools=tools)
            assert reply.content[0].thinking == thought
            messages.append({"role": "assistant", "content": reply.content})
            if reply.stop_reason == "tool_use":
                call = reply.content[-1]
                result = {
                    "tool_use_id": call.id,
                    "content": run_tool(call.name, call.input, written),
                }
                messages.append({"role": "user", "content": [{"type": "tool_result", **result}]})
    assert (reply.content[-1].text, reply.stop_reason, written) == (ANSWER, "end_turn", ["reward"])
    assert reply.usage.cache_read_input_tokens == CACHED_TOKENS


async def openai_stream(client, **request):
    async with client.responses.stream(**request) as stream:
        return await stream.get_final_response()


async def anthropic_stream(client, **request):
    async with client.messages.stream(**request) as stream:
        return await stream.get_final_message()


@each_fate
@pytest.mark.parametrize(
    ("api", "loop", "ask"),
    [(RESPONSES, openai_loop, openai_stream), (MESSAGES, anthropic_loop, anthropic_stream)],
    ids=["openai", "anthropic"],
)
async def test_the_stream_helpers(stage, api, loop, ask, dies_in_turn):
    model = await ScriptedModel().start(stage, "--api-key", "k")
    model.dies_in_turn = dies_in_turn
    await loop(stage, ask)
    model.check_prompts()
    await check_no_client_retried(stage, model, api.path)


async def test_whole_replies(stage):
    model = await ScriptedModel().start(stage)
    await openai_loop(stage, lambda client, **request: client.responses.create(**request))
    model.check_prompts()
    model.requests.clear()
    await anthropic_loop(stage, lambda client, **request: client.messages.create(**request))
    model.check_prompts()


@pytest.mark.parametrize("api", [RESPONSES, MESSAGES], ids=["responses", "messages"])
async def test_every_event_of_a_stream_that_broke_inside_a_call_is_valid(stage, api):
    model = await ScriptedModel(read=lambda: ("read", {"word": "any at all"})).start(stage)
    model.dies_in_turn = 1
    tool = {"type": "function"} if api is RESPONSES else {"input_schema": SCHEMA}
    turns = [{"role": "user", "content": TASK}]
    fields = {"input": turns, "messages": turns, "max_tokens": 99, "stream": True}
    call = await stage.ask(api.path, tools=[{"name": "read", **tool}], **fields)
    reply = rebuilt(api, checked_events(api, call.raw))
    _, said, made = reply.get("output") or reply["content"]
    assert said.get("content", [said])[0]["text"] == "One moment."
    assert (made.get("input") or json.loads(made["arguments"])) == {"word": "any at all"}
    assert model.deaths == 1
