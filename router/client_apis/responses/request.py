"""A Responses request as a chat request."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Raw, Struct

from router.client_apis.responses.items import NO_STORE, InputReader
from router.client_apis.responses.tools import ToolName, Tools
from router.client_apis.translation.chat import ChatRequest, TokenLimit
from router.client_apis.translation.reading import (
    NULL,
    Name,
    Reader,
    json_object,
    optional_text,
    required,
    unsupported,
)
from router.request.bodies import Body

_REFUSED = {
    "previous_response_id": f"{NO_STORE}; send the whole conversation as `input`",
    "conversation": f"{NO_STORE}; send the whole conversation as `input`",
    "background": f"{NO_STORE}; use `stream` for a long answer",
    "prompt": f"{NO_STORE}; send the prompt's text as `instructions`",
}
_NO_LOGPROBS = "logprobs are not supported here; /v1/chat/completions has them"


class _Reasoning(Struct):
    effort: Name | None = None
    summary: Name | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: Name | None = None
    schema: Raw = NULL
    description: str | None = None
    strict: bool | None = None


class _TextOptions(Struct):
    format: _Format | None = None


@dataclass(slots=True)
class ResponsesRequest:
    body: Body
    tools: dict[str, ToolName]
    """The client's names for the tools, by the names that the model sees."""
    echo: dict[str, object]
    """The request's fields that every response object repeats."""
    conversation: str


def translate(given: Body) -> ResponsesRequest:
    """Raises ApiError."""
    reader = Reader(given)
    _refuse_unsupported(reader)
    chat = ChatRequest(reader)
    tools = Tools(reader, chat)
    offered = tools.add(reader.raw("tools"), "tools")
    if instructions := optional_text(reader.raw("instructions"), "instructions"):
        chat.conversation.add_system([instructions])
    InputReader(reader, chat.conversation, tools).read(required(reader.raw("input"), "input"))
    parallel = reader.field("parallel_tool_calls", bool, True)
    tools.choose(reader.raw("tool_choice"), parallel)
    if limit := reader.field("max_output_tokens", TokenLimit, None):
        chat.options["max_tokens"] = limit
    reasoning = reader.field("reasoning", _Reasoning, _Reasoning())
    if reasoning.effort:
        chat.options["reasoning_effort"] = reasoning.effort
    cache_key = reader.field("prompt_cache_key", Name, "")
    echo = _echo(reader, chat) | {
        "tools": offered,
        "parallel_tool_calls": parallel,
        "reasoning": reasoning,
        "text": {"format": _apply_format(reader, chat)},
        "prompt_cache_key": cache_key or None,
    }
    return ResponsesRequest(chat.body(given.stream, "input"), tools.names, echo, cache_key)


def _refuse_unsupported(reader: Reader) -> None:
    reader.refuse(_REFUSED)
    if reader.field("top_logprobs", int, 0):
        raise unsupported("top_logprobs", _NO_LOGPROBS)
    if "message.output_text.logprobs" in reader.option("include", list[str], [""]):
        raise unsupported("include", _NO_LOGPROBS)


def _apply_format(reader: Reader, chat: ChatRequest) -> object:
    """Returns the format as a response states it."""
    wanted = reader.field("text", _TextOptions, _TextOptions()).format or _Format("text")
    if wanted.type == "json_schema":
        wanted.name = required(wanted.name, "text.format.name")
        more = {"description": wanted.description, "strict": wanted.strict}
        chat.require_schema(
            wanted.name,
            json_object(wanted.schema, "text.format.schema"),
            **{name: value for name, value in more.items() if value is not None},
        )
        return wanted
    if wanted.type == "json_object":
        chat.options["response_format"] = {"type": "json_object"}
    return {"type": wanted.type}


def _echo(reader: Reader, chat: ChatRequest) -> dict[str, object]:
    """Strict clients want all of these, even those that are fixed here."""
    options, choice = chat.options, reader.raw("tool_choice")
    return {
        "model": options.get("model", ""),
        "instructions": reader.raw("instructions"),
        "tool_choice": "auto" if choice == NULL else choice,
        "max_output_tokens": options.get("max_tokens"),
        "temperature": options.get("temperature", 1.0),
        "top_p": options.get("top_p", 1.0),
        "presence_penalty": options.get("presence_penalty", 0.0),
        "frequency_penalty": options.get("frequency_penalty", 0.0),
        "metadata": reader.option("metadata", dict[str, str], {}),
        "safety_identifier": reader.field("safety_identifier", Name, None),
        "previous_response_id": None,
        "max_tool_calls": None,
        "top_logprobs": 0,
        "truncation": "disabled",
        "service_tier": "default",
        "store": False,
        "background": False,
    }
