"""Any body gives a chat request or a 400, and the work that a body can cause is bounded."""

import copy
import json

from hypothesis import given
from hypothesis import strategies as st

from pdcore.errors import ApiError
from router.client_apis.messages.api import MESSAGES
from router.client_apis.responses.api import RESPONSES
from router.client_apis.translation.reading import MAX_ENTRIES
from tests.router.client_apis import test_messages_request as messages
from tests.router.client_apis import test_responses_request as responses
from tests.router.client_apis.translating import chat_of, checked_events, each_api, refusal

SCHEMA = {"type": "json_schema", "name": "n", "schema": {}}
RICH = {
    RESPONSES: {
        "model": "m",
        "instructions": "You help.",
        "input": responses.CONVERSATION,
        "tools": [responses.LOOK, responses.PATCH, responses.FILES],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [responses.LOOK]},
        "text": {"format": SCHEMA},
        "reasoning": {"effort": "low"},
        "metadata": {"a": "b"},
        "max_output_tokens": 9,
        "stream": True,
    },
    MESSAGES: {
        "model": "m",
        "system": [messages.text("You help.")],
        "messages": messages.CONVERSATION,
        "tools": [messages.LOOK],
        "tool_choice": {"type": "tool", "name": "look"},
        "output_config": {"effort": "low", "format": SCHEMA},
        "thinking": {"type": "adaptive"},
        "stop_sequences": ["END"],
        "max_tokens": 9,
        "stream": True,
    },
}


def places(holder):
    """Every value in a body, as its holder and its key."""
    for key in range(len(holder)) if isinstance(holder, list) else holder:
        yield holder, key
        if isinstance(holder[key], list | dict):
            yield from places(holder[key])


def check(api, raw):
    try:
        request = api.read(raw, {})
    except ApiError as error:
        assert error.status == 400 and len(error.message) < 1000
        assert error.param or error.code == "invalid_json"
        assert json.loads(api.error_reply(error)[1])["error"]["message"]
        return
    # Text is passed on unread, so bytes that are not UTF-8 are the engine's to refuse, as on chat.
    chat = json.loads(b"".join(request.body.parts()).decode(errors="replace"))
    assert chat["messages"]
    for message in chat["messages"]:
        assert isinstance(message["content"], str | list)
        for call in message.get("tool_calls", ()):
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
    for event in request.translator.end().split(b"\n\n")[:-1]:
        json.loads(event.partition(b"\ndata: ")[2].decode(errors="replace"))


@each_api
def test_the_bodies_that_are_changed_below_are_valid(api):
    request = api.read(json.dumps(RICH[api]).encode(), {})
    assert "tools" in request.body.fields
    assert checked_events(api, request.translator.end())


odd_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('a"\\\n\0\ud800', max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("type"), inner),
    max_leaves=3,
)


@each_api
@given(st.data())
def test_a_body_with_values_changed_moved_or_removed(api, data):
    body = copy.deepcopy(RICH[api])
    for _ in range(data.draw(st.integers(1, 3))):
        found = list(places(body))
        anywhere = st.integers(0, len(found) - 1).map(found.__getitem__)
        holder, key = data.draw(anywhere)
        match data.draw(st.sampled_from(["change", "move", "remove"])):
            case "change":
                holder[key] = data.draw(odd_values)
            case "move":
                source, name = data.draw(anywhere)
                holder[key] = copy.deepcopy(source[name])
            case "remove":
                del holder[key]
    check(api, json.dumps(body).encode())


@each_api
def test_a_body_with_any_one_value_of_another_type_or_with_bad_bytes(api):
    body = copy.deepcopy(RICH[api])
    for holder, key in list(places(body)):
        kept = holder[key]
        for value in (None, 1, "", "BAD", [], [{}], {}):
            holder[key] = value
            check(api, json.dumps(body).encode().replace(b"BAD", b"\xff"))
        holder[key] = kept


@each_api
@given(st.data())
def test_a_body_with_bytes_overwritten(api, data):
    raw = json.dumps(RICH[api]).encode()
    start, noise = data.draw(st.integers(0, len(raw))), data.draw(st.binary(max_size=3))
    check(api, raw[:start] + noise + raw[start + data.draw(st.integers(0, 3)) :])


@each_api
def test_entries_are_counted_across_the_whole_request(api):
    field = "input" if api is RESPONSES else "messages"
    turn = {"role": "user", "content": [{"type": "text", "text": "a"}] * (MAX_ENTRIES // 2 - 1)}
    assert len(chat_of(api, **{field: [turn] * 2})["messages"]) == 1
    error = refusal(api, **{field: [turn] * 3})
    assert error.param == f"{field}[1].content" and str(MAX_ENTRIES) in error.message


@each_api
def test_text_reaches_the_engine_as_the_bytes_that_the_client_wrote(api):
    written = rb'"caf\u00e9 \/ \ud83d\ude00"'
    turns = b'[{"role": "user", "content": %b}]' % written
    raw = b'{"max_tokens": 1, "input": %b, "messages": %b}' % (turns, turns)
    assert written in bytes(api.read(raw, {}).body.fields["messages"])
