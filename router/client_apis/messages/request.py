"""A Messages request as a chat request."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Raw, Struct

from router.client_apis.messages.blocks import BlockReader
from router.client_apis.translation.chat import ChatRequest, TokenLimit
from router.client_apis.translation.reading import NULL, Name, Reader, json_object, required
from router.request.bodies import Body

_REFUSED = {
    "container": "this server stores nothing between requests, and runs no code",
    "thread": "this server stores nothing between requests; send the whole conversation",
    "mcp_servers": "this server calls no tools itself; offer them as `tools`",
}
_MODES = {"auto": "auto", "any": "required", "none": "none", "tool": "auto"}
_THINKING_SWITCHES = ("enable_thinking", "thinking")
"""The names by which chat templates turn reasoning on and off."""


class _ToolChoice(Struct):
    type: Literal["auto", "any", "none", "tool"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Name


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Raw = NULL


class _OutputConfig(Struct):
    effort: Name | None = None
    format: _Format | None = None


class _Metadata(Struct):
    user_id: str | None = None


@dataclass(slots=True)
class MessagesRequest:
    body: Body
    model: str
    stop_sequences: list[str]
    user: str


def translate(given: Body) -> MessagesRequest:
    """Raises ApiError."""
    reader = Reader(given)
    limit: int = required(reader.field("max_tokens", TokenLimit, None), "max_tokens")
    chat = _read_prompt(reader)
    chat.options["max_tokens"] = limit
    stops: list[str] = reader.option("stop_sequences", list[str], [])
    if stops:
        chat.options["stop"] = stops
    user = reader.option("metadata", _Metadata, _Metadata()).user_id or ""
    body = chat.body(given.stream, "messages")
    return MessagesRequest(body, chat.options.get("model", ""), stops, user)


def translate_to_count(given: Body) -> Body:
    """Raises ApiError."""
    return _read_prompt(Reader(given)).body_to_count("messages")


def _read_prompt(reader: Reader) -> ChatRequest:
    reader.refuse(_REFUSED)
    chat = ChatRequest(reader)
    blocks = BlockReader(reader, chat)
    blocks.read_tools(reader.raw("tools"))
    blocks.read_system(reader.raw("system"))
    blocks.read_messages(required(reader.raw("messages"), "messages"))
    if chat.conversation.ends_in_answer:
        chat.options |= {"continue_final_message": True, "add_generation_prompt": False}
    choice = reader.field("tool_choice", _ToolChoice, _ToolChoice("auto"))
    chat.choose_tools(_MODES[choice.type], parallel=not choice.disable_parallel_tool_use)
    if choice.type == "tool":
        chat.force_tool(required(choice.name, "tool_choice.name"))
    output = reader.field("output_config", _OutputConfig, _OutputConfig())
    _apply_thinking(reader, chat, output.effort)
    if output.format:
        chat.require_schema(
            "output", json_object(output.format.schema, "output_config.format.schema")
        )
    elif older := reader.field("output_format", _Format | None, None):
        chat.require_schema("output", json_object(older.schema, "output_format.schema"))
    return chat


def _apply_thinking(reader: Reader, chat: ChatRequest, effort: str | None) -> None:
    """Without `thinking`, the model does what it does on chat."""
    thinking: _Thinking | None = reader.field("thinking", _Thinking, None)
    may_think = thinking is None or thinking.type != "disabled"
    if thinking:
        switches = dict.fromkeys(_THINKING_SWITCHES, may_think)
        chat.options["chat_template_kwargs"] = switches | chat.options.get(
            "chat_template_kwargs", {}
        )
    if effort and may_think:
        chat.options["reasoning_effort"] = effort
