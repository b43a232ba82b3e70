"""The `system`, `messages` and `tools` of a Messages request, block by block."""

from typing import Literal

from msgspec import Raw, Struct

from router.client_apis.translation.chat import ChatRequest
from router.client_apis.translation.conversation import Image, Part
from router.client_apis.translation.reading import (
    NULL,
    Name,
    Reader,
    Text,
    as_string,
    decode,
    escaped,
    invalid,
    is_string,
    json_object,
    optional_text,
    required,
    text_of,
    unsupported,
)

_BILLING = b"x-anthropic-billing-header:"
"""Claude Code opens its system prompt with this line, which is new in each conversation."""


class _Message(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: Raw = NULL


class _Block(Struct, gc=False):
    type: Name
    text: Raw = NULL
    thinking: Raw = NULL
    id: Name | None = None
    name: Name | None = None
    input: Raw = NULL
    tool_use_id: Name | None = None
    content: Raw = NULL
    is_error: bool | None = None
    source: Raw = NULL
    title: Raw = NULL
    context: Raw = NULL
    tool_name: Name | None = None
    tool: Raw = NULL


class _Source(Struct, gc=False):
    type: Name
    media_type: Raw = NULL
    data: Raw = NULL
    url: Raw = NULL
    content: Raw = NULL


class _Tool(Struct, gc=False):
    type: Name | None = None
    name: Name | None = None
    description: Raw = NULL
    input_schema: Raw = NULL
    strict: bool | None = None


class _ToolChange(Struct, gc=False):
    name: Name | None = None
    definition: _Tool | None = None


class BlockReader:
    """Adds blocks to a chat request. `cache_control` is left out, since it moves on every turn."""

    def __init__(self, reader: Reader, chat: ChatRequest) -> None:
        self._reader, self._chat, self._conversation = reader, chat, chat.conversation

    def read_tools(self, raw: Raw) -> None:
        """Deferred tools are offered from the start, so that loading one changes no prefix."""
        for tool, where in self._reader.entries(raw, _Tool, "tools"):
            self._add_tool(tool, where)

    def read_system(self, raw: Raw) -> None:
        parts = [_without_billing(part) for part in self._parts(raw, "system")]
        if any(parts):
            self._conversation.add_system(parts)

    def read_messages(self, raw: Raw) -> None:
        for message, path in self._reader.entries(raw, _Message, "messages"):
            where = f"{path}.content"
            content = required(message.content, where)
            if message.role == "system":
                self._conversation.add_system(self._parts(content, where))
            elif message.role == "user":
                self._read_user(content, where)
            else:
                self._read_assistant(content, where)

    def _add_tool(self, tool: _Tool, where: str) -> None:
        """Tools with a type of their own are left out: Anthropic runs them, or has their schema."""
        if tool.type in (None, "custom"):
            optional_text(tool.description, f"{where}.description")
            name, path = required(tool.name, f"{where}.name"), f"{where}.input_schema"
            schema = required(tool.input_schema, path)
            self._chat.add_tool(name, tool.description, schema, tool.strict, path)

    def _read_user(self, raw: Raw, where: str) -> None:
        parts: list[Part] = [text_of(raw, where)] if is_string(raw) else []
        for block, path in () if parts else self._reader.content(raw, _Block, where):
            if block.type == "tool_result":
                result = self._parts(block.content, f"{path}.content")
                call_id = required(block.tool_use_id, f"{path}.tool_use_id")
                notes: list[Part] = [b"The tool failed."] if block.is_error else []
                self._conversation.add_result(call_id, notes + result)
            else:
                parts += self._parts_of(block, path)
        self._conversation.add_user(parts)

    def _read_assistant(self, raw: Raw, where: str) -> None:
        conversation = self._conversation
        texts: list[Text] = [text_of(raw, where)] if is_string(raw) else []
        for block, path in () if texts else self._reader.content(raw, _Block, where):
            if block.type == "text":
                texts.append(text_of(block.text, f"{path}.text"))
            elif block.type == "thinking":
                conversation.add_reasoning([text_of(block.thinking, f"{path}.thinking")])
            elif block.type == "tool_use":
                call_id = required(block.id, f"{path}.id")
                name = required(block.name, f"{path}.name")
                conversation.add_call(call_id, name, _arguments(block.input, f"{path}.input"))
            elif not _is_hosted(block.type):
                raise _unsupported_block(block, path)
        conversation.add_answer(texts)

    def _parts(self, raw: Raw, where: str) -> list[Part]:
        if is_string(raw):
            return [text_of(raw, where)]
        blocks = self._reader.content(raw, _Block, where)
        return [part for block, path in blocks for part in self._parts_of(block, path)]

    def _parts_of(self, block: _Block, where: str) -> list[Part]:
        match block.type:
            case "document":
                heading = [optional_text(block.title, f"{where}.title")]
                heading.append(optional_text(block.context, f"{where}.context"))
                return [*heading, *self._document(block.source, f"{where}.source")]
            case "search_result":
                heading = [optional_text(block.title, f"{where}.title")]
                heading.append(optional_text(block.source, f"{where}.source"))
                return [*heading, *self._plain_parts(block.content, f"{where}.content")]
            case "tool_reference":
                return [_tool_note(required(block.tool_name, f"{where}.tool_name"), True)]
            case "tool_addition" | "tool_removal":
                return [self._change_tools(block, f"{where}.tool")]
        return [_plain_part(block, where)]

    def _plain_parts(self, raw: Raw, where: str) -> list[Part]:
        """Only text and images, so that no depth of nesting makes a body be read again."""
        if is_string(raw):
            return [text_of(raw, where)]
        return [_plain_part(*entry) for entry in self._reader.content(raw, _Block, where)]

    def _document(self, raw: Raw, where: str) -> list[Part]:
        source: _Source = decode(required(raw, where), _Source, where)
        if source.type == "text":
            return [text_of(source.data, f"{where}.data")]
        if source.type == "content":
            return self._plain_parts(source.content, f"{where}.content")
        raise unsupported(where, "PDF and stored documents are not supported; send the text")

    def _change_tools(self, block: _Block, where: str) -> Text:
        change: _ToolChange = decode(required(block.tool, where), _ToolChange, where)
        if change.definition:
            self._add_tool(change.definition, f"{where}.definition")
        name = required((change.definition or change).name, f"{where}.name")
        return _tool_note(name, block.type == "tool_addition")


def _plain_part(block: _Block, where: str) -> Part:
    if block.type == "text":
        return text_of(block.text, f"{where}.text")
    if block.type == "image":
        return _image(block.source, f"{where}.source")
    raise _unsupported_block(block, where)


def _image(raw: Raw, where: str) -> Image:
    source: _Source = decode(required(raw, where), _Source, where)
    if source.type == "url":
        return Image(as_string(text_of(source.url, f"{where}.url")))
    if source.type == "base64":
        media_type = text_of(source.media_type, f"{where}.media_type")
        data = text_of(source.data, f"{where}.data")
        return Image(as_string(b"data:", media_type, b";base64,", data))
    raise unsupported(where, "this server stores no files; send the image as base64 or a URL")


def _arguments(raw: Raw, where: str) -> str:
    try:
        return str(json_object(raw, where), "utf-8")
    except UnicodeError:
        raise invalid(where, "is not valid UTF-8") from None


def _without_billing(part: Part) -> Part:
    if isinstance(part, Image) or part[: len(_BILLING)] != _BILLING:
        return part
    return bytes(part).partition(b"\\n")[2]


def _is_hosted(kind: str) -> bool:
    """Whether only Anthropic can read this block of a conversation that began there."""
    hidden = ("redacted_thinking", "server_tool_use", "mcp_tool_use")
    return kind in hidden or kind.endswith("_tool_result")


def _tool_note(name: str, is_available: bool) -> Text:
    return escaped(f"The tool {name} is {'now' if is_available else 'no longer'} available.")


def _unsupported_block(block: _Block, where: str) -> Exception:
    return unsupported(where, f"blocks of type {block.type!r} are not supported in this place")
