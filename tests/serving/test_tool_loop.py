"""A trained model uses a tool through a router and a hand-off, on each client API."""

import asyncio
import json
import re
from pathlib import Path

import anthropic
import openai
import pytest

from testing.cluster import MODEL_NAME, Cluster
from testing.models import TOOL_MODEL

pytestmark = pytest.mark.programs

QUESTION = {"role": "user", "content": "What is the temperature in Oslo right now?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ABOUT = {"name": "get_temperature", "description": "The current temperature in a city."}
FUNCTION = ABOUT | {"parameters": SCHEMA}
GREEDY = {"model": MODEL_NAME, "extra_body": {"temperature": 0}}


def get_temperature(city):
    return {"Oslo": "17 degrees Celsius"}[city]


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("granite"), TOOL_MODEL) as cluster:
        cluster.add_router()
        flags = "--context-length", 2048, "--max-total-tokens", 2048
        cluster.add_worker("prefill", *flags)
        cluster.decode = cluster.add_worker("decode", *flags)
        asyncio.run(cluster.ready())
        yield cluster


@pytest.fixture
def url(granite):
    """The router's URL. The test must make two hand-offs through it."""

    def handoffs():
        return asyncio.run(granite.decode.metric("pdgate_kv_handoffs_total"))

    before = handoffs()
    yield granite.router.url
    assert handoffs() == before + 2


@pytest.mark.parametrize("strict", [False, True])
def test_chat(url, strict):
    tools = [{"type": "function", "function": FUNCTION | ({"strict": True} if strict else {})}]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client:
        with client.chat.completions.stream(messages=[QUESTION], tools=tools, **GREEDY) as stream:
            pieces = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
            [choice] = stream.get_final_completion().choices
        [call] = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls" and len(pieces) > 2
        result = get_temperature(**json.loads(call.function.arguments))
        answer = {"role": "tool", "tool_call_id": call.id, "content": result}
        messages = [QUESTION, choice.message.to_dict(), answer]
        [choice] = client.chat.completions.create(messages=messages, tools=tools, **GREEDY).choices
    assert "17" in choice.message.content and choice.finish_reason == "stop"


def test_the_example_in_the_readme(url, capsys):
    page = (Path(__file__).parents[2] / "README.md").read_text()
    source = re.search(r"# Call tools\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    exec(source.replace("http://127.0.0.1:30000", url), {})
    assert "17" in capsys.readouterr().out


def test_responses(url):
    tools = [{"type": "function", **FUNCTION}]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client:
        [call] = client.responses.create(input=[QUESTION], tools=tools, **GREEDY).output
        result = get_temperature(**json.loads(call.arguments))
        answer = {"type": "function_call_output", "call_id": call.call_id, "output": result}
        reply = client.responses.create(input=[QUESTION, call, answer], tools=tools, **GREEDY)
    assert "17" in reply.output_text


def test_messages(url):
    options = GREEDY | {"tools": [ABOUT | {"input_schema": SCHEMA}], "max_tokens": 100}
    with anthropic.Anthropic(base_url=url, api_key="-", max_retries=0) as client:
        with client.messages.stream(messages=[QUESTION], **options) as stream:
            first = stream.get_final_message()
        [call] = first.content
        result = get_temperature(**call.input)
        answer = {"type": "tool_result", "tool_use_id": call.id, "content": result}
        turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [answer]}]
        reply = client.messages.create(messages=[QUESTION, *turns], **options)
        counted = client.messages.count_tokens(
            model=MODEL_NAME, messages=[QUESTION], tools=options["tools"]
        )
    assert first.stop_reason == "tool_use" and "17" in reply.content[0].text
    used = first.usage.input_tokens + (first.usage.cache_read_input_tokens or 0)
    assert counted.input_tokens == used
