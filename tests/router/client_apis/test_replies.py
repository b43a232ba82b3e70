"""Chat answers come out right in both APIs, however an engine cuts them up."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdcore.errors import ApiError
from router.client_apis.messages.api import MESSAGES
from router.client_apis.responses.api import RESPONSES
from router.client_apis.translation import answer
from router.stream.events import MalformedReply
from tests.router.client_apis.translating import (
    checked_events,
    checked_reply,
    each_api,
    read,
    rebuilt,
)

USAGE = {"prompt_tokens": 10, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 7}}
USAGE["completion_tokens_details"] = {"reasoning_tokens": 3}
OFFERS = {
    RESPONSES: {
        "tools": [
            {"type": "function", "name": "look"},
            {"type": "custom", "name": "patch"},
            {
                "type": "namespace",
                "name": "mcp__files",
                "tools": [{"type": "function", "name": "read__all"}],
            },
        ]
    },
    MESSAGES: {"tools": [{"name": "look", "input_schema": {}}], "stop_sequences": ["END"]},
}


def event(delta=None, finish=None, **more):
    choice = {"index": 0, "delta": delta or {}, "finish_reason": finish, **more}
    return b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode()


def ending(finish, **more):
    usage = json.dumps({"choices": [], "usage": USAGE}).encode()
    return event(finish=finish, **more) + b"data: %b\n\n" % usage


def call(name, arguments, id="c0", **more):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}} | more


def whole(api, message, finish="stop", **more):
    reply = {"choices": [{"message": message, "finish_reason": finish, **more}], "usage": USAGE}
    return checked_reply(api, read(api, **OFFERS[api]).translator.whole(json.dumps(reply).encode()))


def streamed(api, batches):
    translator = read(api, stream=True, **OFFERS[api]).translator
    stream = b"".join(map(translator.events, batches)) + translator.end()
    return rebuilt(api, checked_events(api, stream))


def comparable(reply):
    """Without what differs between any two requests."""
    text = re.sub("[0-9a-f]{32}", "", json.dumps(reply))
    return {name: value for name, value in json.loads(text).items() if not name.endswith("_at")}


def blocks(reply):
    return reply["output"] if "output" in reply else reply["content"]


texts = st.text('ab \n"\\%é😀{}\u2028', max_size=8)
objects = st.dictionaries(st.sampled_from(["input", "path"]), texts | st.integers(0, 9), max_size=2)
names = st.sampled_from(["look", "patch", "mcp__files__read__all", "made_up"])
good_arguments = objects.map(json.dumps) | st.just("")


def cut(draw, text):
    places = sorted(draw(st.lists(st.integers(0, len(text)), max_size=3)))
    return [text[start:end] for start, end in zip([0, *places], [*places, None], strict=True)]


@st.composite
def answers(draw, arguments, late_text):
    """A whole chat message, and its deltas: those before any call, and the rest."""
    reasoning, text = draw(texts), draw(texts)
    made = draw(st.lists(st.tuples(names, arguments), max_size=3))
    calls = [call(name, written, f"c{index}") for index, (name, written) in enumerate(made)]
    field = draw(st.sampled_from(["reasoning", "reasoning_content"]))
    message = {"role": "assistant", field: reasoning, "content": text, "tool_calls": calls}
    said = [{"content": piece} for piece in cut(draw, text)]
    early = draw(st.integers(0, len(said))) if late_text else len(said)
    head = [{field: piece} for piece in cut(draw, reasoning)]
    if early and draw(st.booleans()):  # one delta ends the reasoning and starts the text
        head[-1] |= said[0]
        said[0] = {}
    running, unstarted, rest = [said[early:]], [], []
    for index, (name, written) in enumerate(made):
        first, *others = cut(draw, written)
        parts = [call(name, first, f"c{index}", index=index)]
        parts += [{"index": index, "function": {"arguments": piece}} for piece in others]
        unstarted.append([{"tool_calls": [part]} for part in parts])
    while choices := [deltas for deltas in running if deltas] + unstarted[:1]:
        deltas = choices[draw(st.integers(0, len(choices) - 1))]
        if unstarted and deltas is unstarted[0]:
            running.append(unstarted.pop(0))
        rest.append(deltas.pop(0))
    return message, [{"role": "assistant", "content": ""}, *head, *said[:early]], rest


def batched(data, deltas):
    batches = [b""]
    for delta in deltas:
        batches[-1] += event(delta)
        batches += [b""] * data.draw(st.booleans())
    return batches


finishes = st.sampled_from(["stop", "tool_calls", "length", "content_filter"])


@each_api
@settings(max_examples=80)
@given(answers(good_arguments | texts, late_text=True), finishes, st.data())
def test_a_stream_whose_calls_are_held_equals_the_whole_reply(api, made, finish, data):
    message, early, rest = made
    batches = [*batched(data, early), b"".join(map(event, rest)) + ending(finish)]
    assert comparable(streamed(api, batches)) == comparable(whole(api, message, finish))


@each_api
@settings(max_examples=80)
@given(answers(good_arguments, late_text=False), finishes, st.data())
def test_a_stream_whose_calls_flow_equals_the_whole_reply(api, made, finish, data):
    message, early, rest = made
    batches = [*batched(data, early + rest), ending(finish)]
    assert comparable(streamed(api, batches)) == comparable(whole(api, message, finish))


@each_api
def test_a_flowing_call_is_sent_as_it_comes_and_text_never_breaks_into_it(api):
    translator = read(api, stream=True).translator
    deltas = [
        {"tool_calls": [call("look", '{"a":', index=0)]},
        {"content": "\n"},
        {"tool_calls": [{"index": 0, "function": {"arguments": "123}"}}]},
        {"content": "Done."},
        {"tool_calls": [call("look", '{"a":456', "c1", index=1)]},
        {"tool_calls": [{"index": 1, "function": {"arguments": "}"}}]},
    ]
    sent = [translator.events(event(delta)) for delta in deltas]
    assert sent[1] == sent[3] == b"" and b"123}" in sent[2] and b":456" in sent[4]
    stream = b"".join(sent) + translator.events(ending("tool_calls")) + translator.end()
    *calls, text = blocks(rebuilt(api, checked_events(api, stream)))
    assert [made.get("input") or json.loads(made["arguments"]) for made in calls] == [
        {"a": 123},
        {"a": 456},
    ]
    assert text.get("content", [text])[0]["text"] == "\nDone."


def test_a_response_has_an_item_for_each_kind_of_output():
    calls = [
        call("look", '{"a": 1}', "c0"),
        call("patch", '{"input": "*** Begin\\n"}', "c1"),
        call("mcp__files__read__all", "", "c2"),
    ]
    message = {"reasoning_content": "Hm.", "content": "So.", "tool_calls": calls}
    response = whole(RESPONSES, message, "tool_calls")
    assert len({item.pop("id") for item in response["output"]}) == 5
    assert {item.pop("status") for item in response["output"]} == {"completed"}
    said = {"type": "output_text", "text": "So.", "annotations": [], "logprobs": []}
    in_namespace = {"name": "read__all", "namespace": "mcp__files"}
    assert response["output"] == [
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
        },
        {"type": "message", "role": "assistant", "content": [said]},
        {"type": "function_call", "call_id": "c0", "name": "look", "arguments": '{"a": 1}'},
        {"type": "custom_tool_call", "call_id": "c1", "name": "patch", "input": "*** Begin\n"},
        {"type": "function_call", "call_id": "c2", **in_namespace, "arguments": "{}"},
    ]
    assert response["usage"] == {
        "input_tokens": 10,
        "input_tokens_details": {"cached_tokens": 7, "cache_write_tokens": 0},
        "output_tokens": 4,
        "output_tokens_details": {"reasoning_tokens": 3},
        "total_tokens": 14,
    }
    assert (response["status"], response["store"], response["model"]) == ("completed", False, "m")


def test_a_message_has_a_block_for_each_kind_of_output():
    calls = [call("look", '{"a": 1}', "c0"), call("look", '{"a": ', "c1")]
    reply = whole(MESSAGES, {"reasoning": "Hm.", "content": "So.", "tool_calls": calls})
    assert reply["content"] == [
        {"type": "thinking", "thinking": "Hm.", "signature": "unsigned"},
        {"type": "text", "text": "So."},
        {"type": "tool_use", "id": "c0", "name": "look", "input": {"a": 1}},
        {"type": "tool_use", "id": "c1", "name": "look", "input": {"invalid_json": '{"a": '}},
    ]
    assert reply["stop_reason"] == "tool_use"
    assert reply["usage"] == {
        "input_tokens": 3,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 7,
        "output_tokens": 4,
    }


@pytest.mark.parametrize(
    ("finish", "more", "reason", "sequence"),
    [
        ("stop", {"matched_stop": 2}, "end_turn", None),
        ("stop", {"matched_stop": "<|im_end|>"}, "end_turn", None),
        ("stop", {"matched_stop": "END"}, "stop_sequence", "END"),
        ("stop", {"stop_reason": "END"}, "stop_sequence", "END"),
        ("tool_calls", {}, "end_turn", None),
        ("length", {}, "max_tokens", None),
        ("content_filter", {}, "refusal", None),
    ],
)
def test_stop_reasons(finish, more, reason, sequence):
    for reply in (
        whole(MESSAGES, {"content": "Hi"}, finish, **more),
        streamed(MESSAGES, [event({"content": "Hi"}), ending(finish, **more)]),
    ):
        assert (reply["stop_reason"], reply["stop_sequence"]) == (reason, sequence)


def test_an_answer_that_reaches_its_limit_is_an_incomplete_response():
    response = whole(RESPONSES, {"reasoning": "Hm.", "content": "So"}, "length")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]


@each_api
def test_blanks_are_kept_in_text_but_make_no_block_beside_a_call(api):
    for text in ("\n\n Hi \n", " "):
        [block] = blocks(whole(api, {"reasoning": "\n\n", "content": text}))
        assert block.get("content", [block])[0]["text"] == text
    [block] = blocks(whole(api, {"content": "\n\n", "tool_calls": [call("look", "{}")]}))
    assert block["name"] == "look"


@each_api
def test_calls_are_told_apart_without_indexes_and_get_ids_if_they_have_none(api):
    deltas = [{"tool_calls": [call("look", "{}", id)]} for id in ("c0", "c1")]
    made = blocks(streamed(api, [*map(event, deltas), ending("tool_calls")]))
    made += blocks(whole(api, {"tool_calls": [call("look", "{}", None, index=0)] * 2}))
    ids = [block.get("call_id") or block["id"] for block in made]
    assert ids[:2] == ["c0", "c1"] and len(set(ids)) == 4


@each_api
def test_keep_alives_are_valid_anywhere_in_a_stream(api):
    translator = read(api, stream=True).translator
    stream = translator.keep_alive() + translator.events(event({"content": "a"}))
    relayed = translator.events(b": an engine's comment\n\n")
    assert relayed.startswith(b"event: ")
    stream += relayed + translator.events(event({"content": "b"}) + ending("stop"))
    [block] = blocks(rebuilt(api, checked_events(api, stream + translator.end())))
    assert block.get("content", [block])[0]["text"] == "ab"


def test_json_that_is_echoed_cannot_break_an_event():
    tool = {"type": "function", "name": "look", "parameters": {"type": "object"}}
    raw = json.dumps({"input": "Hi", "stream": True, "tools": [tool]}, indent=2)
    translator = RESPONSES.read(raw.replace("\n", "\r\n").encode(), {}).translator
    created, *_ = checked_events(RESPONSES, translator.end())
    assert created["response"]["tools"] == [tool | {"description": None, "strict": None}]


@each_api
def test_a_failure_in_mid_stream_is_an_error_event(api):
    translator = read(api, stream=True).translator
    stream = translator.events(event({"content": "a"}))
    events = checked_events(api, stream + translator.error(ApiError(503, "worker_crashed", "gone")))
    if api is RESPONSES:
        assert events.pop()["response"]["error"] == {"code": "server_error", "message": "gone"}
    else:
        assert events[-1]["error"]["type"] == "overloaded_error"
    assert (events[-1]["type"], events[-1]["error"]["message"]) == ("error", "gone")


@each_api
def test_an_answer_that_was_aborted_at_its_worker_is_an_error(api):
    translator = read(api, stream=True).translator
    stream = translator.events(event({"content": "a"}) + event(finish="abort")) + translator.end()
    events = checked_events(api, stream)
    assert [event["error"]["code"] for event in events if "error" in event] == ["aborted"]
    assert events[-1]["type"] in ("error", "response.failed")
    with pytest.raises(ApiError, match="aborted"):
        whole(api, {"content": "a"}, "abort")


@each_api
@pytest.mark.parametrize(
    "reply",
    [
        b"[]",
        b'{"choices": []}',
        b'{"choices": [{"message": {"content": 1}}]}',
        b'{"choices": [{"message": {"content": "\xff"}}]}',
        b'{"choices": [{"message": {"tool_calls": [{"id": "nameless"}]}}]}',
    ],
)
def test_a_reply_that_no_engine_should_send_is_malformed(api, reply):
    with pytest.raises(MalformedReply):
        read(api).translator.whole(reply)


@each_api
@pytest.mark.parametrize(
    "delta_for",
    [
        lambda n: {"content": "long " * 5},
        lambda n: {"tool_calls": [call("look", "long " * 5, index=0)]},
        lambda n: {"tool_calls": [{"index": n}]},
        lambda n: {"reasoning": "a", "content": "b"},
    ],
)
def test_what_is_kept_of_an_endless_answer_is_bounded(api, delta_for, monkeypatch):
    monkeypatch.setattr(answer, "MAX_CHARACTERS", 100)
    monkeypatch.setattr(answer, "MAX_BLOCKS", 8)
    translator = read(api, stream=True).translator
    with pytest.raises(MalformedReply, match="over the limit"):
        for n in range(10):
            translator.events(event(delta_for(n)))
