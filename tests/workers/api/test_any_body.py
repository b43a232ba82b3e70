"""Any body gets a result or a typed error."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.workers.api.any_body import PARSERS, serve_or_refuse
from workers.api.schemas import ChatBody, CompletionBody, GenerateBody

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "enum": ["x"]},
        "b": {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/n"}}, {"type": ["null"]}]},
    },
    "required": ["a"],
    "$defs": {"n": {"type": "integer"}},
}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "x"}'}}
VALID = {
    "prompt": "a",
    "text": "a",
    "sampling_params": {"stop": ["b"], "logit_bias": {"5": 1}, "regex": "a"},
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "reasoning": "b", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "c"},
    ],
    "resume": {"output_ids": [9], "sent_chars": 0, "id": "a"},
    "bootstrap_host": ["::1"],
    "bootstrap_room": [1],
    "thinking": {"type": "enabled"},
}
WITH_TOOLS = [
    {"messages": VALID["messages"], "tools": [{"function": function}], "tool_choice": choice}
    for strict in (False, True)
    for function in [{"name": "f", "strict": strict, "parameters": SCHEMA}]
    for choice in ("auto", {"function": {"name": "f"}})
]
NAMES = sorted({name for s in (ChatBody, CompletionBody, GenerateBody) for name in s.model_fields})
words = st.sampled_from([*NAMES, *SCHEMA, "enum", "anyOf", "string", "required", "f", "", "\ud83d"])
values = st.recursive(
    st.sampled_from([None, True, False, -1, 0, 1, 2, 2**64, 0.5, 1e308]) | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=4,
)


def places(value):
    """Every list or dict in a value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("parser", PARSERS)
def test_the_bodies_that_are_changed_below_are_served(parser):
    assert serve_or_refuse(json.dumps(VALID).encode(), parser) == 3
    assert [serve_or_refuse(json.dumps(body).encode(), parser) for body in WITH_TOOLS] == [2] * 4


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.sampled_from([VALID, VALID, *WITH_TOOLS]), st.sampled_from(PARSERS), st.data())
def test_any_value_in_any_place(valid, parser, data):
    body = valid | data.draw(st.dictionaries(words, values, max_size=1))
    found = list(places(body := json.loads(json.dumps(body))))
    holder, key = found[data.draw(st.integers(0, len(found) - 1))]
    holder[key] = data.draw(values)
    serve_or_refuse(json.dumps(body).encode(), parser)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(0, 500), st.integers(0, 8), st.binary(max_size=8))
def test_any_bytes_in_any_place(start, length, replacement):
    raw = json.dumps(VALID).encode()
    serve_or_refuse(raw[:start] + replacement + raw[start + length :])
