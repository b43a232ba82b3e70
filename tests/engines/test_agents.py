"""Streams with reasoning and tools survive a break, and a resume never changes the prompt."""

import asyncio
import json
from dataclasses import dataclass, field

import pytest

from tests.engines.agent_model import END_OF_TEXT
from tests.engines.cutter import Cutter
from tests.engines.fleet import MODEL

on_real_engines = pytest.mark.dialects("sglang", "vllm-nixl", agent=True)
THOUGHT = "<think>\nA {} is an animal, and it lives on a farm.\n</think>\n\n"
QUESTION = [
    {"role": "user", "content": "Cow?"},
    {"role": "assistant", "content": THOUGHT.format("cow") + "You will find a cow on a farm."},
    {"role": "user", "content": "Pig?"},
    {"role": "assistant", "content": THOUGHT.format("pig") + "You will find a pig on a farm."},
    {"role": "user", "content": "Goat?"},
]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]


def thought_in(deltas):
    return "".join(d.get("reasoning_content") or d.get("reasoning") or "" for d in deltas)


def text_in(deltas):
    return "".join(delta.get("content") or "" for delta in deltas)


def calls_in(deltas):
    return [call["function"] for delta in deltas for call in delta.get("tool_calls") or ()]


def in_thought(deltas):
    return len(thought_in(deltas).strip()) >= 6


def in_text(deltas):
    return len(text_in(deltas).strip()) >= 6


def after_thought(deltas):
    return bool(text_in(deltas))


def in_call(deltas):
    return any(call.get("arguments") for call in calls_in(deltas))


@dataclass
class Turn:
    """All that a client learns from a stream."""

    thought: str
    text: str
    names: list
    arguments: str
    finishes: list
    usage: list
    error: dict | None = field(compare=False)


async def turn(router, user, style=None, messages=QUESTION, **fields):
    options = {"style": style} if style else {"enable_thinking": False}
    body = {"model": MODEL, "messages": messages, "chat_template_kwargs": options, "user": user}
    body |= {"max_tokens": 150, "temperature": 0, "stream": True}
    body |= {"stream_options": {"include_usage": True}} | fields
    reply = await router.post("/v1/chat/completions", body)
    assert reply.status_code == 200, reply.text
    events = [json.loads(e[5:]) for e in reply.text.split("\n\n") if e.startswith("data: {")]
    choices = [choice for event in events for choice in event.get("choices", ())]
    deltas = [choice["delta"] for choice in choices]
    assert len({event["id"] for event in events if "id" in event}) == 1
    assert sum(bool(delta.get("role")) for delta in deltas) == 1
    usages = [event["usage"] for event in events if event.get("usage")]
    return Turn(
        thought_in(deltas),
        text_in(deltas),
        [call["name"] for call in calls_in(deltas) if call.get("name")],
        "".join(call.get("arguments") or "" for call in calls_in(deltas)),
        [choice["finish_reason"] for choice in choices if choice.get("finish_reason")],
        [(usage["prompt_tokens"], usage["completion_tokens"]) for usage in usages],
        events[-1].get("error"),
    )


async def resumes(router):
    name = "pdgate_router_resumes_total"
    counts = {mode: await router.metric(name, mode=mode) for mode in ("text", "rethink")}
    return {mode: count for mode, count in counts.items() if count}


@on_real_engines
async def test_a_break_inside_reasoning_or_after_it_is_continued_exactly(fleet, front):
    prefill, decode, _ = await fleet.get(decodes=2)  # the next test's spare starts meanwhile
    # The limit falls inside the text, and the model may not end before it.
    limit = (
        {"max_tokens": 24, "logit_bias": {END_OF_TEXT: -100}} if fleet.real else {"max_tokens": 42}
    )
    async with Cutter(decode) as cutter:
        router = await front(prefill, cutter)
        for style in "qwen3", "r1":
            cutter.cuts = {"thought": [in_thought], "text": [in_text]}
            users = "whole", "thought", "text"
            turns = (turn(router, user, style, **limit) for user in users)
            whole, *broken = await asyncio.gather(*turns)
            assert len(whole.thought) > 12 and len(whole.text) > 12, whole
            assert broken == [whole, whole] and whole.finishes == ["length"]
        assert await resumes(router) == {"text": 4}


@on_real_engines
async def test_a_decode_killed_inside_a_call_costs_the_client_nothing(fleet, front):
    prefill, spare, victim = await fleet.get(decodes=2)
    asked = {"messages": [{"role": "user", "content": "What is the weather in San Francisco?"}]}
    async with Cutter(victim, on_cut=victim.kill) as cutter:
        router = await front(prefill, cutter)
        # This goes first. Later it could reach the dead decode's proxy, and leave blocks held.
        whole = await turn(router, "whole", tools=TOOLS, **asked)
        await router.has_in_flight(0)
        cutter.cuts = {"call": [in_call]}
        with prefill.frozen(but_for_http=True):
            request = asyncio.create_task(turn(router, "call", tools=TOOLS, **asked))
            await router.has_in_flight(1)
            await router.enlist(spare)
        broken = await request
        assert victim.status is not None
        assert broken == whole
    assert (broken.names, broken.finishes) == (["get_weather"], ["tool_calls"])
    assert json.loads(broken.arguments).keys() == {"city"}
    assert fleet.real or not await prefill.holdings()


@pytest.mark.dialects("sglang", "vllm-nixl", "vllm-mooncake", real=False)
@pytest.mark.parametrize("style", [None, "qwen3", "r1"])
async def test_a_turn_that_ends_in_a_call_survives_a_break_in_each_of_its_parts(
    fleet, front, style
):
    prefill, decode = await fleet.get()
    async with Cutter(decode) as cutter:
        router = await front(prefill, cutter)
        fields = {"tools": TOOLS, "reasoning_effort": "high"}
        whole = await turn(router, "wordy", style, **fields)
        assert (
            whole.text and whole.finishes == ["tool_calls"] and bool(whole.thought) == bool(style)
        )
        for cut in [in_text, in_call] + [in_thought, after_thought] * bool(style):
            cutter.cuts = {"wordy": [cut]}
            assert await turn(router, "wordy", style, **fields) == whole
            assert cutter.cuts == {"wordy": []}
        assert await resumes(router) == {"text": 4 if style else 2}


@pytest.mark.dialects("vllm-nixl", real=False)
async def test_an_older_vllm_never_resumes_on_a_changed_prompt(fleet, front):
    prefill, decode = await fleet.older("0.11.0")
    async with Cutter(decode) as cutter:
        router = await front(prefill, cutter)
        whole = await turn(router, "whole", "qwen3")
        cutter.cuts = {"thought": [in_thought], "text": [in_text], "r1": [in_text]}
        # Qwen3's template renders a closed thought as it was made, but cannot leave one open.
        assert await turn(router, "text", "qwen3") == whole
        assert await turn(router, "thought", "qwen3") == whole
        assert await resumes(router) == {"text": 1, "rethink": 1}
        # DeepSeek-R1-Distill's drops the thought, or raises.
        refused = await turn(router, "r1", "r1")
    assert cutter.url in refused.error["message"] and not refused.finishes
    assert "without a change to the prompt" in router.log
    assert await resumes(router) == {"text": 1, "rethink": 1}


@pytest.mark.dialects("sglang", "trtllm", real=False)
async def test_a_thought_that_cannot_be_continued_is_thought_afresh(fleet, front):
    prefill, decode = await fleet.get()
    fields = {"response_format": {"type": "json_object"}}
    async with Cutter(decode) as cutter:
        router = await front(prefill, cutter)
        cutter.cuts = {"greedy": [in_thought], "sampled": [in_thought], "off": [in_thought]}
        whole = await turn(router, "whole", "r1", **fields)
        assert await turn(router, "greedy", "r1", **fields) == whole
        sampled = await turn(router, "sampled", "r1", temperature=1, **fields)
        abandoned, second = sampled.thought.split("\n\n")
        assert (len(abandoned), len(second)) == (6, len(whole.thought))
        assert (len(sampled.text), sampled.usage) == (len(whole.text), whole.usage)
        assert await resumes(router) == {"rethink": 2}

        strict = await front(prefill, cutter, flags=["--disable-rethink"])
        ended = await turn(strict, "off", "r1", **fields)
    assert cutter.url in ended.error["message"] and not await resumes(strict)
