"""What an engine gets for a Messages request."""

import json

import pytest

from pdcore.errors import ApiError
from router.client_apis.messages.api import COUNT_TOKENS, MAX_BODY_BYTES, MESSAGES
from router.stream.events import MalformedReply
from tests.router.client_apis.translating import HELLO, chat_of, read, refusal

LOOK = {"name": "look", "description": "Looks.", "input_schema": {"type": "object"}}
CACHED = {"cache_control": {"type": "ephemeral"}}


def text(said, **more):
    return {"type": "text", "text": said, **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


PICTURE = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
NOTES = {"type": "text", "media_type": "text/plain", "data": "Milk."}
SAID = [
    {"type": "thinking", "thinking": "Hm.", "signature": ""},
    {"type": "redacted_thinking", "data": "x"},
    text("So."),
    {"type": "tool_use", "id": "a", "name": "look", "input": {"at": "é"}},
    {"type": "tool_use", "id": "b", "name": "look", "input": {}},
]
FOUND = [text("Found."), {"type": "tool_reference", "tool_name": "look"}]
CONVERSATION = [
    user({"type": "image", "source": PICTURE}, text("What is it?")),
    {"role": "system", "content": "It is late."},
    {"role": "assistant", "content": SAID},
    user(
        {"type": "tool_result", "tool_use_id": "a", "content": FOUND},
        {"type": "tool_result", "tool_use_id": "b", "content": "No.", "is_error": True},
    ),
    {"role": "system", "content": [text("It is later.")]},
    {"role": "assistant", "content": "A cat."},
    user({"type": "document", "title": "Notes", "source": NOTES}),
]


def test_a_conversation_becomes_alternating_chat_turns():
    chat = chat_of(MESSAGES, system=[text("You help."), text("Be brief.")], messages=CONVERSATION)
    calls = chat["messages"][2].pop("tool_calls")
    assert [(c["id"], json.loads(c["function"]["arguments"])) for c in calls] == [
        ("a", {"at": "é"}),
        ("b", {}),
    ]
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    failed = "The tool failed.\n\nNo.\n\n<system>\nIt is later.\n</system>"
    assert chat["messages"] == [
        {"role": "system", "content": "You help.\n\nBe brief."},
        user(image, text("What is it?\n\n<system>\nIt is late.\n</system>")),
        {"role": "assistant", "reasoning_content": "Hm.", "content": "So."},
        {
            "role": "tool",
            "tool_call_id": "a",
            "content": "Found.\n\nThe tool look is now available.",
        },
        {"role": "tool", "tool_call_id": "b", "content": failed},
        {"role": "assistant", "content": "A cat."},
        {"role": "user", "content": "Notes\n\nMilk."},
    ]
    assert "continue_final_message" not in chat


def test_what_claude_code_changes_between_turns_does_not_change_the_prompt():
    first = read(
        MESSAGES,
        system=[text("x-anthropic-billing-header: cch=1;"), text("You help.", **CACHED)],
        messages=[user(text("Hi", **CACHED))],
        tools=[LOOK | CACHED | {"defer_loading": True}],
    )
    second = read(MESSAGES, system="x-anthropic-billing-header: cch=2;\nYou help.", tools=[LOOK])
    assert first.body.fields == second.body.fields
    assert b"billing" not in bytes(first.body.fields["messages"])


def test_a_last_assistant_message_is_continued():
    chat = chat_of(MESSAGES, messages=[user(text("Hi")), {"role": "assistant", "content": "{"}])
    assert (chat["continue_final_message"], chat["add_generation_prompt"]) == (True, False)
    empty = chat_of(MESSAGES, messages=[user(text("Hi")), {"role": "assistant", "content": ""}])
    assert empty == chat_of(MESSAGES)


def test_a_tool_can_be_added_in_the_conversation():
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": LOOK}}
    chat = chat_of(MESSAGES, messages=[user(text("Hi")), {"role": "system", "content": [added]}])
    assert [tool["function"]["name"] for tool in chat["tools"]] == ["look"]


def test_options_take_their_chat_names_and_nothing_else_is_passed_on():
    offered = {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}
    assert chat_of(
        MESSAGES,
        top_k=5,
        stop_sequences=["END"],
        tools=[LOOK, {"type": "web_search_20250305", "name": "web_search"}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "adaptive", "display": "omitted"},
        output_config={"effort": "high", "format": {"type": "json_schema", "schema": {}}},
        context_management={"edits": []},
        metadata={"user_id": "u"},
    ) == {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 9,
        "top_k": 5,
        "stop": ["END"],
        "tools": [{"type": "function", "function": offered}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "chat_template_kwargs": {"enable_thinking": True, "thinking": True},
        "reasoning_effort": "high",
        "response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": {}}},
    }


def test_thinking_can_be_turned_off_and_a_tool_forced():
    chat = chat_of(
        MESSAGES,
        thinking={"type": "disabled"},
        output_config={"effort": "high"},
        chat_template_kwargs={"own": 1},
        tools=[LOOK],
        tool_choice={"type": "tool", "name": "look"},
    )
    assert chat["chat_template_kwargs"] == {"enable_thinking": False, "thinking": False, "own": 1}
    assert "reasoning_effort" not in chat
    assert chat["tool_choice"] == {"type": "function", "function": {"name": "look"}}


def test_the_conversations_id_is_the_routing_key():
    metadata = {"user_id": "u"}
    assert read(MESSAGES, {"x-claude-code-session-id": "s"}, metadata=metadata).conversation == "s"
    assert read(MESSAGES, metadata=metadata).conversation == "u"


def test_tokens_are_counted_on_the_prompt_that_would_be_sent():
    fields = {"system": "You help.", "tools": [LOOK], "thinking": {"type": "disabled"}}
    sent = chat_of(MESSAGES, **fields)
    del sent["max_tokens"]
    raw = json.dumps(HELLO[MESSAGES] | fields | {"max_tokens": None, "temperature": 0}).encode()
    request = COUNT_TOKENS.read(raw, {})
    assert (request.body.route, json.loads(b"".join(request.body.parts()))) == ("/tokenize", sent)
    assert request.translator.whole(b'{"tokens": [4, 5], "count": 2}') == b'{"input_tokens":2}'
    with pytest.raises(MalformedReply):
        request.translator.whole(b'{"count": [2]}')


def test_a_body_beyond_anthropics_own_limit_is_refused_unread():
    with pytest.raises(ApiError) as caught:
        MESSAGES.read(bytes(MAX_BODY_BYTES + 1), {})
    status, reply = MESSAGES.error_reply(caught.value)
    assert (status, json.loads(reply)["error"]["type"]) == (413, "request_too_large")


PDF = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
STORED = {"type": "image", "source": {"type": "file", "file_id": "f"}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"container": "container_1"}, "container"),
        ({"mcp_servers": [{"name": "files"}]}, "mcp_servers"),
        ({"messages": [user(PDF)]}, "messages[0].content[0].source"),
        ({"messages": [user(STORED)]}, "messages[0].content[0].source"),
        ({"messages": [user(text("a"), {"type": "container_upload"})]}, "messages[0].content[1]"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(fields, param):
    error = refusal(MESSAGES, **fields)
    assert (error.code, error.param) == ("unsupported_parameter", param)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [user({"type": "tool_result"})]}, "messages[0].content[0].tool_use_id"),
        ({"system": {}}, "system"),
        ({"tools": [{"name": "look"}]}, "tools[0].input_schema"),
        ({"tool_choice": "auto"}, "tool_choice"),
        ({"stop_sequences": ["a", 1]}, "stop_sequences[1]"),
        ({"stop_sequences": ["a"] * 20000}, "stop_sequences"),
    ],
)
def test_a_mistake_is_refused_with_its_path(fields, param):
    assert refusal(MESSAGES, **fields).param == param
