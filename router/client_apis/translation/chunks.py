"""The parts of a chat reply, or of a chunk of one, that translation reads."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from router.stream.events import MalformedReply, Splitter, data_of

_Count = Annotated[int, Meta(ge=0)] | None


class Function(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class ToolCall(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Delta(Struct, gc=False):
    """A chunk's delta, or a whole reply's message."""

    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    """vLLM's name for `reasoning_content`."""
    tool_calls: list[ToolCall] | None = None


class ChatChoice(Struct, gc=False):
    delta: Delta | None = None
    message: Delta | None = None
    finish_reason: str | None = None
    matched_stop: Any = None
    """The stop string or the token id that ended the answer."""
    stop_reason: Any = None
    """vLLM's name for `matched_stop`."""


class _Details(Struct, gc=False):
    cached_tokens: _Count = None
    reasoning_tokens: _Count = None


class ChatUsage(Struct, gc=False):
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    reasoning_tokens: _Count = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None

    @property
    def prompt(self) -> int:
        return self.prompt_tokens or 0

    @property
    def completion(self) -> int:
        return self.completion_tokens or 0

    @property
    def cached(self) -> int:
        """After a resume, an engine also counts the part of the answer that it had cached."""
        details = self.prompt_tokens_details or _Details()
        return min(details.cached_tokens or 0, self.prompt)

    @property
    def reasoning(self) -> int:
        details = self.completion_tokens_details or _Details()
        return details.reasoning_tokens or self.reasoning_tokens or 0


class Chunk(Struct, gc=False):
    choices: list[ChatChoice] | None = None
    usage: ChatUsage | None = None


_decode = msgspec.json.Decoder(Chunk).decode


def read_chunk(data: bytes) -> Chunk:
    try:
        return _decode(data)
    except (ValueError, RecursionError) as error:
        raise MalformedReply(f"its JSON is not as expected: {error}") from None


def read_chunks(events: bytes) -> list[Chunk]:
    """The chunks in whole events. Nearly always there is one, on one line."""
    if events.startswith(b"data: {") and events.find(b"\n") == len(events) - 2:
        return [read_chunk(events[6:])]
    found = map(data_of, Splitter().feed(events))
    return [read_chunk(data) for data in found if data and data != b"[DONE]"]
