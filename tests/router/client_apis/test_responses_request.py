"""What an engine gets for a Responses request."""

import pytest

from router.client_apis.responses.api import RESPONSES
from tests.router.client_apis.translating import chat_of, read, refusal

LOOK = {"type": "function", "name": "look", "parameters": {"type": "object"}}
PATCH = {
    "type": "custom",
    "name": "patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'},
}
FILES = {"type": "namespace", "name": "files", "description": "Files.", "tools": [LOOK]}
IMAGE = "data:image/png;base64,AAAA"
CONVERSATION = [
    {"role": "developer", "id": "new in each conversation", "content": "Be brief."},
    {"role": "user", "content": [{"type": "input_text", "text": 'Say "é"'}]},
    {
        "type": "reasoning",
        "summary": [{"type": "summary_text", "text": "In short."}],
        "content": [{"type": "reasoning_text", "text": "Hm."}],
        "encrypted_content": None,
    },
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
    {"type": "web_search_call", "id": "hosted", "action": {}},
    {
        "type": "function_call",
        "call_id": "a",
        "namespace": "files",
        "name": "look",
        "arguments": "",
    },
    {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": 'x\n"y"'},
    {"type": "function_call", "call_id": "c", "name": "look", "arguments": '{"cut'},
    {
        "type": "function_call_output",
        "call_id": "a",
        "output": [
            {"type": "input_text", "text": "A picture."},
            {"type": "input_image", "image_url": IMAGE, "detail": "low"},
        ],
    },
    {"role": "user", "content": "Hurry."},
    {"type": "custom_tool_call_output", "call_id": "b", "output": "Patched."},
    {"type": "function_call_output", "call_id": "c", "output": ""},
    {"role": "developer", "content": "It is late."},
]


def called(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def test_a_conversation_becomes_alternating_chat_turns():
    assert chat_of(RESPONSES, instructions="You help.", input=CONVERSATION)["messages"] == [
        {"role": "system", "content": "You help.\n\nBe brief."},
        {"role": "user", "content": 'Say "é"'},
        {
            "role": "assistant",
            "reasoning_content": "Hm.",
            "content": "So.",
            "tool_calls": [
                called("a", "files__look", "{}"),
                called("b", "patch", '{"input": "x\\n\\"y\\""}'),
                called("c", "look", '{"invalid_json":"{\\"cut"}'),
            ],
        },
        {"role": "tool", "tool_call_id": "a", "content": "A picture."},
        {"role": "tool", "tool_call_id": "b", "content": "Patched."},
        {"role": "tool", "tool_call_id": "c", "content": ""},
        {
            "role": "user",
            "content": [
                {"type": "image_url", "image_url": {"url": IMAGE, "detail": "low"}},
                {"type": "text", "text": "Hurry.\n\n<system>\nIt is late.\n</system>"},
            ],
        },
    ]


def test_a_later_turn_keeps_the_bytes_of_the_prompt_before_it():
    more = [{"role": "assistant", "content": "Done."}, {"role": "system", "content": "Again."}]
    before, after = (
        bytes(read(RESPONSES, input=items).body.fields["messages"])
        for items in (CONVERSATION, CONVERSATION + more)
    )
    assert after.startswith(before.removesuffix(b"]")) and b"Again." in after


def test_every_kind_of_tool_is_offered_as_a_function():
    added = {"type": "additional_tools", "role": "developer", "tools": [LOOK | {"name": "late"}]}
    tools = [LOOK | {"strict": True}, {"type": "web_search"}, PATCH, FILES]
    chat = chat_of(RESPONSES, tools=tools, input=[added, CONVERSATION[1]])
    look, patch, *others = (tool["function"] for tool in chat["tools"])
    assert look == {"name": "look", "parameters": {"type": "object"}, "strict": True}
    assert patch["description"].startswith("Edits files.")
    assert patch["description"].endswith('lark grammar:\nstart: "x"')
    assert patch["parameters"]["required"] == ["input"]
    assert [tool["name"] for tool in others] == ["files__look", "late"]


@pytest.mark.parametrize(
    ("choice", "expected", "offered"),
    [
        ("auto", None, 3),
        ("none", "none", 3),
        ("required", "required", 3),
        (
            {"type": "custom", "name": "patch"},
            {"type": "function", "function": {"name": "patch"}},
            3,
        ),
        ({"type": "allowed_tools", "mode": "required", "tools": [LOOK, FILES]}, "required", 2),
    ],
)
def test_tool_choice(choice, expected, offered):
    tools = [LOOK, PATCH, FILES]
    chat = chat_of(RESPONSES, tools=tools, tool_choice=choice, parallel_tool_calls=False)
    assert (chat.get("tool_choice"), len(chat["tools"])) == (expected, offered)
    assert chat["parallel_tool_calls"] is False


def test_options_take_their_chat_names_and_nothing_else_is_passed_on():
    schema = {"name": "n", "schema": {"type": "object"}, "strict": True}
    assert chat_of(
        RESPONSES,
        stream=True,
        max_output_tokens=50,
        temperature=0,
        top_p=None,
        seed=3,
        reasoning={"effort": "low", "summary": "auto"},
        text={"format": {"type": "json_schema", **schema}, "verbosity": "low"},
        tools=[{"type": "web_search"}],
        tool_choice="none",
        store=True,
        previous_response_id=None,
        background=False,
        n=4,
        bootstrap_host="example.invalid",
    ) == {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi"}],
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": 50,
        "temperature": 0,
        "seed": 3,
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": schema},
    }


def test_the_conversations_id_is_the_routing_key():
    assert read(RESPONSES, {"session-id": "s"}, prompt_cache_key="k").conversation == "k"
    assert read(RESPONSES, {"session-id": "s"}).conversation == "s"


def user(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": {"id": "conv_1"}}, "conversation"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"input": [{"id": "msg_1"}]}, "input[0]"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0]"),
        ({"input": [{"type": "computer_call"}]}, "input[0]"),
        ({"input": user({"type": "input_image", "file_id": "f"})}, "input[0].content[0].file_id"),
        ({"input": user({"type": "input_file", "file_id": "f"})}, "input[0].content[0]"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(fields, param):
    error = refusal(RESPONSES, **fields)
    assert (error.code, error.param) == ("unsupported_parameter", param)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": 3}, "input"),
        ({"input": [{"role": "user", "content": "a"}, {"role": "robot"}]}, "input[1].role"),
        ({"input": [{"role": "tool", "content": "a"}]}, "input[0].role"),
        ({"input": user({"type": "input_text", "text": 1})}, "input[0].content[0].text"),
        ({"input": [{"type": "function_call_output", "output": "a"}]}, "input[0].call_id"),
        ({"instructions": []}, "instructions"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"temperature": "warm"}, "temperature"),
        ({"tools": [{"type": "function", "function": {"name": "as in chat"}}]}, "tools[0].name"),
        ({"tools": [LOOK | {"parameters": []}]}, "tools[0].parameters"),
        ({"tools": [FILES, LOOK | {"name": "files__look"}]}, "tools[1].name"),
        ({"tools": [FILES | {"tools": [FILES]}]}, "tools[0].tools[0]"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [LOOK], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "n"}}}, "text.format.schema"),
    ],
)
def test_a_mistake_is_refused_with_its_path(fields, param):
    assert refusal(RESPONSES, **fields).param == param
