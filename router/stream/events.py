"""Server-sent events: cutting bytes into whole ones, and reading what a worker put in them."""

import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

MAX_EVENT_BYTES = 64 * 2**20
DONE = b"data: [DONE]\n\n"
_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r")


class MalformedReply(ValueError):
    """A worker's reply cannot be read."""


class Splitter:
    """Gives the same events however the bytes were cut, in time linear in their length."""

    __slots__ = ("partial",)

    def __init__(self) -> None:
        self.partial = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes, each with its closing blank line."""
        if not self.partial and data.endswith(b"\n\n") and data.find(b"\r") < 0:
            *whole, rest = data.split(b"\n\n")  # the usual case, at a fifth of the pattern's cost
            self.partial += rest
            return [event + b"\n\n" for event in whole]
        partial, events, start = self.partial, [], 0
        searched = max(0, len(partial) - 2)
        partial += data
        for end in [blank.end() for blank in _BLANK_LINE.finditer(partial, searched)]:
            events.append(bytes(partial[start:end]))
            start = end
        del partial[:start]
        if len(partial) > MAX_EVENT_BYTES:
            raise MalformedReply(f"an event is over the limit of {MAX_EVENT_BYTES} bytes")
        return events


def data_of(event: bytes) -> bytes:
    """An event's data. A comment has none."""
    if event.startswith(b"data:") and event.count(b"\n") == 2:
        return event[5:].strip()
    lines = (line[5:].strip() for line in event.splitlines() if line.startswith(b"data:"))
    return b"\n".join(lines)


def as_event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data.replace(b"\n", b" ")


class _Details(Struct, gc=False):
    cached_tokens: int | None = None


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None

    @property
    def cached(self) -> int:
        return (self.prompt_tokens_details and self.prompt_tokens_details.cached_tokens) or 0


class _Reason(Struct, gc=False):
    type: str = ""


class Meta(Usage, gc=False):
    """`meta_info` on `/generate`."""

    id: str | None = None
    finish_reason: _Reason | str | None = None
    cached_tokens: int | None = None

    @property
    def cached(self) -> int:
        return self.cached_tokens or 0


class _Ending(Struct, gc=False):
    finish_reason: _Reason | str | None = None


class Outcome(Struct, gc=False):
    """How a reply or an event ends. Reading this skips over the text."""

    choices: list[_Ending] | None = None
    meta_info: Meta | None = None
    usage: Usage | None = None
    error: Any = None
    object: str | None = None

    @property
    def finishes(self) -> list[str]:
        """The reasons of the choices that end here."""
        reasons = []
        for ending in (self.meta_info,) if self.meta_info else self.choices or ():
            if reason := ending.finish_reason:
                reasons.append(reason if isinstance(reason, str) else reason.type)
        return reasons

    def is_failure(self, finishes: list[str]) -> bool:
        """Engines report failures inside a 200, some of them only as a finish reason."""
        if self.error or self.object == "error":
            return True
        return "abort" in finishes or "error" in finishes


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: Any = None
    function_call: Any = None
    refusal: Any = None
    audio: Any = None


class Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None

    @property
    def said(self) -> str:
        return (self.delta.content if self.delta else self.text) or ""

    @property
    def is_more_than_text(self) -> bool:
        return self.delta is not None and any(msgspec.structs.astuple(self.delta)[1:])


class Content(Struct, gc=False):
    """What an event adds to the answer."""

    id: str | None = None
    created: int | float | None = None
    choices: list[Choice] | None = None
    cached_tokens: int | None = None
    meta_info: Meta | None = None
    output_ids: list[int] | None = None

    @property
    def has_token(self) -> bool:
        """A role chunk and a native echo do not count, since they can precede a failed hand-off."""
        return self.meta_info is not None or any(
            choice.token_ids or choice.is_more_than_text or (choice.said and choice.token_ids != [])
            for choice in self.choices or ()
        )


_outcomes = msgspec.json.Decoder(Outcome | list[Outcome])
_content = msgspec.json.Decoder(Content)
_fields = msgspec.json.Decoder(dict[str, Raw])
_objects = msgspec.json.Decoder(list[dict[str, Raw]] | None)
_anything = msgspec.json.Decoder()


def _read(decoder: "msgspec.json.Decoder[Any]", data: bytes | Raw) -> Any:
    try:
        return decoder.decode(data)
    except (ValueError, RecursionError) as error:
        raise MalformedReply(f"its JSON is not as expected: {error}") from None


def outcomes_of(data: bytes) -> list[Outcome]:
    """There is one outcome, unless this is `/generate`'s reply to a batch."""
    found = _read(_outcomes, data)
    return found if isinstance(found, list) else [found]


def content_of(data: bytes) -> Content:
    content: Content = _read(_content, data)
    return content


def fields_of(data: bytes | Raw) -> dict[str, Any]:
    """An object's fields as raw JSON: encoding them again changes only those that were set."""
    fields: dict[str, Any] = _read(_fields, data)
    return fields


def objects_of(data: bytes | Raw) -> list[dict[str, Any]]:
    """An array of objects, each as `fields_of` gives it. A null counts as an empty array."""
    objects: list[dict[str, Any]] = _read(_objects, data) or []
    return objects


def value_of(data: bytes | Raw) -> Any:
    return _read(_anything, data)
