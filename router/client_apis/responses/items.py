"""The `input` of a Responses request, item by item."""

from typing import Literal

from msgspec import Raw, Struct

from router.client_apis.responses.tools import Tools, custom_arguments, flat_name
from router.client_apis.translation.chat import as_json_object
from router.client_apis.translation.conversation import Conversation, Image, Part
from router.client_apis.translation.reading import (
    NULL,
    Name,
    Reader,
    Text,
    as_string,
    decode,
    invalid,
    is_string,
    required,
    text_of,
    unsupported,
)

NO_STORE = "this server stores nothing between requests"

_HOSTED = frozenset(
    {
        *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
        *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
        *("tool_search_call", "tool_search_output"),
    }
)
"""Hosted tools leave these items in a conversation that began elsewhere. They are dropped."""
_STORED = {
    "item_reference": f"{NO_STORE}; send the item itself (most clients do with `store: false`)",
    "compaction": "only the server that made a compaction can read it",
}


class _Item(Struct, gc=False):
    type: Name | None = None
    id: Raw = NULL
    role: Literal["user", "assistant", "system", "developer", "tool"] | None = None
    content: Raw = NULL
    summary: Raw = NULL
    call_id: Name | None = None
    name: Name | None = None
    namespace: Name | None = None
    arguments: Raw = NULL
    input: Raw = NULL
    output: Raw = NULL
    tools: Raw = NULL

    @property
    def kind(self) -> str:
        """Messages and references may leave their type out."""
        if self.type:
            return self.type
        return "item_reference" if self.role is None and self.id != NULL else "message"


class _Part(Struct, gc=False):
    type: Name
    text: Raw = NULL
    refusal: Raw = NULL
    image_url: Raw = NULL
    file_id: Raw = NULL
    detail: Name | None = None


class InputReader:
    """Adds a request's items to a conversation. Their ids are left out, to keep cache hits."""

    def __init__(self, reader: Reader, conversation: Conversation, tools: Tools) -> None:
        self._reader, self._conversation, self._tools = reader, conversation, tools

    def read(self, raw: Raw) -> None:
        if is_string(raw):
            self._conversation.add_user([text_of(raw, "input")])
            return
        for item, where in self._reader.content(raw, _Item, "input"):
            self._add(item, where)

    def _add(self, item: _Item, where: str) -> None:
        match kind := item.kind:
            case "message":
                self._add_message(item, where)
            case "reasoning":
                texts = self._texts(item.content, f"{where}.content")
                self._conversation.add_reasoning(
                    texts or self._texts(item.summary, f"{where}.summary")
                )
            case "function_call" | "custom_tool_call":
                name = flat_name(required(item.name, f"{where}.name"), item.namespace)
                call_id = required(item.call_id, f"{where}.call_id")
                self._conversation.add_call(call_id, name, _arguments(item, where))
            case "function_call_output" | "custom_tool_call_output":
                parts = self._parts(required(item.output, f"{where}.output"), f"{where}.output")
                self._conversation.add_result(required(item.call_id, f"{where}.call_id"), parts)
            case "additional_tools":
                self._tools.add(item.tools, f"{where}.tools")
            case _ if kind not in _HOSTED:
                why = f": {_STORED[kind]}" if kind in _STORED else ""
                raise unsupported(where, f"items of type {kind!r} are not supported{why}")

    def _add_message(self, item: _Item, where: str) -> None:
        role, path = required(item.role, f"{where}.role"), f"{where}.content"
        if role == "tool":
            raise invalid(
                f"{where}.role", "a tool's result is an item of type function_call_output"
            )
        content = required(item.content, path)
        if role == "assistant":
            self._conversation.add_answer(self._texts(content, path))
        elif role == "user":
            self._conversation.add_user(self._parts(content, path))
        else:
            self._conversation.add_system(self._parts(content, path))

    def _texts(self, raw: Raw, where: str) -> list[Text]:
        texts = []
        for part in self._parts(raw, where):
            if isinstance(part, Image):
                raise unsupported(where, "images are not supported in the assistant's turns")
            texts.append(part)
        return texts

    def _parts(self, raw: Raw, where: str) -> list[Part]:
        if is_string(raw):
            return [text_of(raw, where)]
        return [_part(part, path) for part, path in self._reader.content(raw, _Part, where)]


def _part(part: _Part, where: str) -> Part:
    match part.type:
        case "input_text" | "output_text" | "text" | "reasoning_text" | "summary_text":
            return text_of(part.text, f"{where}.text")
        case "refusal":
            return text_of(part.refusal, f"{where}.refusal")
        case "input_image" if part.image_url == NULL and part.file_id != NULL:
            raise unsupported(f"{where}.file_id", f"{NO_STORE}; send the image as `image_url`")
        case "input_image":
            return Image(as_string(text_of(part.image_url, f"{where}.image_url")), part.detail)
    raise unsupported(where, f"content of type {part.type!r} is not supported")


def _arguments(call: _Item, where: str) -> str:
    if call.type == "function_call":
        path = f"{where}.arguments"
        return as_json_object(decode(required(call.arguments, path), str, path))
    try:
        return custom_arguments(text_of(call.input, f"{where}.input"))
    except UnicodeError:
        raise invalid(f"{where}.input", "is not valid UTF-8") from None
