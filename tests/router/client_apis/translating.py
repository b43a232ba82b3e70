"""Running the translators, and reading what they write with the types of the APIs' own SDKs."""

import json

import anthropic.types
import openai.types.responses
import pytest
from pydantic import TypeAdapter

from pdcore.errors import ApiError
from router.client_apis.messages.api import MESSAGES
from router.client_apis.responses.api import RESPONSES

HELLO = {
    RESPONSES: {"model": "m", "input": "Hi"},
    MESSAGES: {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]},
}
each_api = pytest.mark.parametrize("api", [RESPONSES, MESSAGES], ids=["responses", "messages"])

_EVENTS = {
    RESPONSES: TypeAdapter(openai.types.responses.ResponseStreamEvent),
    MESSAGES: TypeAdapter(anthropic.types.RawMessageStreamEvent),
}
_WHOLE = {RESPONSES: openai.types.responses.Response, MESSAGES: anthropic.types.Message}


def read(api, headers=None, **fields):
    body = HELLO[api] | fields
    return api.read(json.dumps(body).encode(), headers or {})


def chat_of(api, **fields):
    return json.loads(b"".join(read(api, **fields).body.parts()))


def refusal(api, **fields):
    with pytest.raises(ApiError) as caught:
        read(api, **fields)
    assert caught.value.status == 400
    assert caught.value.message.startswith(f"{caught.value.param}: ")
    return caught.value


def checked_events(api, stream):
    """The events of a stream, each of which must be valid for the SDK."""
    assert stream.endswith(b"\n\n")
    events = []
    for text in stream.split(b"\n\n")[:-1]:
        name, data = text.split(b"\n")
        assert b"\r" not in data
        event = json.loads(data.removeprefix(b"data: "))
        assert name.decode() == f"event: {event['type']}"
        if api is MESSAGES and event["type"] == "error":
            anthropic.types.ErrorResponse.model_validate(event, strict=True)
        elif event != {"type": "ping"} or api is not MESSAGES:
            _EVENTS[api].validate_python(event, strict=True)
        events.append(event)
    if api is RESPONSES:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def checked_reply(api, reply):
    _WHOLE[api].model_validate(value := json.loads(reply), strict=True)
    return value


def rebuilt(api, events):
    """The reply that a client builds from the deltas. This also checks the order of events."""
    return _rebuilt_response(events) if api is RESPONSES else _rebuilt_message(events)


def _rebuilt_response(events):
    first, second, *inner, last = events
    assert (first["type"], second["type"]) == ("response.created", "response.in_progress")
    assert first["response"]["id"] == last["response"]["id"]
    items, opened = [], None
    for event in inner:
        kind = event["type"].removeprefix("response.")
        if kind == "in_progress":
            continue
        assert event["output_index"] == len(items)
        assert (opened is None) == (kind == "output_item.added")
        if opened is None:
            opened, said = event["item"], ""
            assert _text_of(opened) == ""
        elif kind == "output_item.done":
            assert (event["item"]["id"], _text_of(event["item"])) == (opened["id"], said)
            items.append(event["item"])
            opened = None
        else:
            assert event["item_id"] == opened["id"]
            said += event.get("delta", "")
            assert "delta" in event or _text_of(event.get("part", event)) == said
    assert opened is None and last["response"]["output"] == items
    assert last["type"] == f"response.{last['response']['status']}"
    return last["response"]


def _text_of(holder):
    own = (holder.get(name, "") for name in ("text", "arguments", "input"))
    return "".join([*own, *map(_text_of, holder.get("content", ()))])


def _rebuilt_message(events):
    first, *inner, ending, last = [event for event in events if event["type"] != "ping"]
    assert events[0] is first and last == {"type": "message_stop"}
    message, block = first["message"], None
    for event in inner:
        assert event["index"] == len(message["content"])
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block, arguments = event["content_block"], ""
        elif event["type"] == "content_block_stop":
            message["content"].append(
                block | ({"input": json.loads(arguments)} if arguments else {})
            )
            block = None
        elif event["delta"]["type"] == "input_json_delta":
            assert block["type"] == "tool_use"
            arguments += event["delta"]["partial_json"]
        else:
            name = event["delta"]["type"].removesuffix("_delta")
            block[name] += event["delta"][name]
    assert block is None
    return message | ending["delta"] | {"usage": message["usage"] | ending["usage"]}
