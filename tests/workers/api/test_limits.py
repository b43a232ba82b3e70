"""What a request can cost is bounded before the work is done."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from pdcore.errors import ApiError
from tests.workers.api.answers import CHAT, COMPLETIONS
from tests.workers.api.edge import CONTEXT, POOL
from workers.api import limits, template
from workers.api.replies import encode_in_parts
from workers.api.schemas import ChatBody

HELLO = [{"role": "user", "content": "a"}]
json_values = st.recursive(
    st.none() | st.integers(0, 9) | st.text('\\",:[{a', max_size=6),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text('\\":', max_size=2), inner),
    max_leaves=12,
)


def parts_in(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(parts_in, value.values()))
    return 1 + sum(map(parts_in, value)) if isinstance(value, list) else 0


@settings(max_examples=150, deadline=None, derandomize=True)
@given(json_values, st.integers(1, 9))
def test_punctuation_inside_strings_is_not_counted_wherever_a_slice_ends(value, slice_bytes):
    body = {"a": value}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "_SMALL_BYTES", 0)
        patch.setattr(limits, "_SLICE_BYTES", slice_bytes)
        patch.setattr(limits, "MAX_JSON_PARTS", parts_in(body))
        assert limits.parse_json_object(json.dumps(body).encode()) == body
        patch.setattr(limits, "MAX_JSON_PARTS", parts_in(body) - 1)
        with pytest.raises(ApiError, match="lists, objects and keys"):
            limits.parse_json_object(json.dumps(body).encode())


@pytest.mark.parametrize(
    ("entry", "count", "words"),
    [
        (b"1", limits.MAX_JSON_VALUES + 2, "values"),
        (b"[]", limits.MAX_JSON_PARTS, "lists"),
        (b'""', limits.MAX_JSON_STRINGS, "strings"),
        (b"5e-324", limits.MAX_SLOW_NUMBERS + 1, "an exponent"),
        (b"7" * 19, limits.MAX_SLOW_NUMBERS + 9, "19 digits"),
        (b"7" * 101, 200, "100 digits"),
    ],
    ids=["values", "lists", "strings", "fractions", "long", "digits"],
)
def test_a_costly_body_is_refused_unparsed(entry, count, words, monkeypatch):
    monkeypatch.delattr(limits, "parse_object")
    with pytest.raises(ApiError, match=words) as caught:
        limits.parse_json_object(b'{"unknown": [%b]}' % b",".join([entry] * count))
    assert (caught.value.status, caught.value.code) == (400, "body_too_complex")


WRONG = [[]] * 100_000
LISTS = "rid bootstrap_host bootstrap_port bootstrap_room stop stop_token_ids messages tools"


@pytest.mark.parametrize(
    "fields",
    [
        *({name: WRONG} for name in LISTS.split()),
        {"logit_bias": {f"x{i}": [] for i in range(100_000)}},
        {"resume": {"output_ids": WRONG}},
        {"messages": [{"role": "assistant", "tool_calls": WRONG[:9999]}]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_list_of_wrong_entries_costs_no_more_than_one(fields):
    with pytest.raises(ValidationError) as caught:
        ChatBody.model_validate({"messages": HELLO} | fields)
    assert caught.value.error_count() == 1


async def refusal(http, path, body):
    reply = await http.post(path, json=body)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]


@pytest.mark.parametrize(
    ("fields", "limit", "wording"),
    [
        (
            {"prompt": "x" * CONTEXT},
            CONTEXT,
            "tokens leave no room in the maximum context length of",
        ),
        ({"prompt": "x" * 9000}, CONTEXT, "tokens leave no room in the maximum context length of"),
        ({"max_tokens": CONTEXT}, CONTEXT, f"ask for at most {CONTEXT - 1}"),
        ({"prompt": "x" * POOL}, POOL, "can never fit this worker's KV pool"),
    ],
    ids=["prompt", "uncounted", "answer", "pool"],
)
async def test_an_overflow_has_the_words_that_clients_look_for(http, fields, limit, wording):
    error = await refusal(http, COMPLETIONS, {"prompt": "a"} | fields)
    assert error["code"] == "context_length_exceeded" and wording in error["message"]
    assert f"This model's maximum context length is {limit} tokens" in error["message"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"n": 128}, "over 4194304 tokens in all"),
        ({"n": 4, "echo": True, "logprobs": 20}, "over 2097152 logprobs"),
    ],
)
async def test_a_fan_out_is_bounded_as_a_whole(http, backend, fields, words):
    backend.context = 10**5, 10**5
    error = await refusal(http, COMPLETIONS, {"prompt": "x" * 33_000} | fields)
    assert words in error["message"] and not backend.jobs


def test_what_adds_up_over_a_list_is_refused_before_its_entries_are_read():
    calls = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * 1000}
    with pytest.raises(ValidationError, match="at most 16384 tool calls"):
        ChatBody.model_validate({"messages": [calls] * 17})
    with pytest.raises(ApiError, match="guided_json: it is over the limit"):
        limits.read_bounded_grammar({"guided_json": {"enum": [["abc"]] * 300_000}})


async def test_a_list_of_prompts_is_bounded_before_it_is_tokenized(http, monkeypatch):
    monkeypatch.setattr("workers.api.samples.MAX_BATCH_CHARS", 100)
    error = await refusal(http, COMPLETIONS, {"prompt": ["", "a" * 51, "b" * 50]})
    assert "over 100 characters in all" in error["message"]


async def test_too_much_for_a_template_is_never_rendered(http, monkeypatch):
    monkeypatch.setattr(limits, "MIN_TEXT_LIMIT", 0)
    monkeypatch.setattr(template.ChatTemplate, "render", None)
    nested = json.loads("[" * 70 + "]" * 70)
    for fields, param, words in [
        ({"messages": HELLO * 1000}, "messages", "context length"),
        ({"tools": [{"function": {"name": "f", "x": [0] * 9000}}]}, "tools", "context length"),
        ({"chat_template_kwargs": {"x": nested}}, "chat_template_kwargs", "64 levels"),
    ]:
        error = await refusal(http, CHAT, {"messages": HELLO} | fields)
        assert error["param"] == param and words in error["message"]


def test_a_template_is_stopped_at_its_limits_of_work_and_of_output(monkeypatch):
    monkeypatch.setattr(template, "MAX_LOOKUPS", 1000)
    source = "{% for a in messages %}{% for b in messages %}{{ b.content }}{% endfor %}{% endfor %}"
    squared = template.ChatTemplate(source, {})
    with pytest.raises(ApiError, match="more than 1000 lookups"):
        squared.render(HELLO * 32, {}, True)
    with pytest.raises(template.PromptTooLong):
        squared.render(HELLO * 32, {}, True, max_chars=900)
    assert squared.render(HELLO * 31, {}, True) == "a" * 31**2


def test_a_reply_that_is_encoded_in_parts_is_the_same_json():
    choice = {"ids": list(range(2500)), "logprobs": {"content": [{"a": []}] * 1024}, "none": []}
    for reply in ({"choices": [choice, {}], "id": "é"}, [choice], []):
        assert json.loads(encode_in_parts(reply)) == reply
