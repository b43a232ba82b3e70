"""Times the tokens of one streamed answer, and checks how it ends. It does no I/O."""

import re
from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from router.stream.events import Splitter, data_of

_LONGEST_EVENT = 2**24
_FAILED_FINISHES = ("abort", "error")
_CODE = re.compile(r"[A-Za-z][\w.-]{0,39}", re.ASCII)


class Failure(NamedTuple):
    """Why a request failed."""

    cause: str
    """The short label under which failures are counted."""
    detail: str


@dataclass(slots=True)
class Outcome:
    """What became of one request. Times are on one clock, in seconds."""

    number: int
    sent: float
    prompt_tokens: int
    """The server's count if it gave one, else the workload's."""
    asked_tokens: int
    late: float = 0.0
    """How far behind schedule the request was sent, not counting --max-concurrency's wait."""
    first_token: float | None = None
    last_token: float = 0.0
    ended: float = 0.0
    gaps: "array[float]" = field(default_factory=lambda: array("f"))
    """The times between events that carried tokens."""
    output_tokens: int = 0
    cached_tokens: int = 0
    failure: Failure | None = None


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


class StreamFailed(Exception):
    """Carries a `Failure` out of the code that reads a reply."""

    def __init__(self, cause: str, detail: str) -> None:
        self.failure = Failure(cause, detail[:300])


def server_error(where: str, body: bytes) -> StreamFailed:
    """The failure that an error body describes, in any of the shapes that servers use."""
    try:
        reply = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, ValueError, RecursionError):
        return StreamFailed(where, " ".join(body[:1000].decode(errors="replace").split()))
    error = reply.get("error") or reply
    if not isinstance(error, dict):
        return StreamFailed(where, str(error))
    names = (str(error.get(key) or "") for key in ("code", "type"))
    name = next(filter(_CODE.fullmatch, names), "")
    return StreamFailed(f"{where} {name}".strip(), str(error.get("message") or error))


class StreamReader:
    """Fills in an outcome from the bytes of server-sent events, however they were cut."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._splitter = Splitter()
        self._counted = 0
        self._finished = self._done = False

    def feed(self, data: bytes, now: float) -> None:
        """Raises StreamFailed."""
        for event in self._splitter.feed(data):
            if payload := data_of(event):
                self._read(payload, now)
        if len(self._splitter.partial) > _LONGEST_EVENT:
            raise StreamFailed("bad event", f"an event is over {_LONGEST_EVENT} bytes")

    def close(self) -> None:
        """The body has ended. Raises StreamFailed unless it held a whole answer."""
        # Some servers leave out the blank line after the last event.
        if not self._done and data_of(bytes(self._splitter.partial)) != b"[DONE]":
            raise StreamFailed("cut stream", "it ended without [DONE]")
        if not self._finished:
            raise StreamFailed("cut stream", "it ended without a finish reason")
        self._outcome.output_tokens = self._outcome.output_tokens or self._counted

    def _read(self, data: bytes, now: float) -> None:
        if data == b"[DONE]":
            self._done = True
            return
        try:
            event = _decode_event(data)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise StreamFailed("bad event", str(error)) from None
        if event.error or event.object == "error":
            raise server_error("error event", data)
        for choice in event.choices or ():
            if choice.token_ids or choice.text or _has_text(choice.delta):
                self._token(len(choice.token_ids or ()) or 1, now)
            if choice.finish_reason in _FAILED_FINISHES:
                raise StreamFailed(f"finish reason {choice.finish_reason}", "")
            if choice.finish_reason:
                self._finished = True
        if usage := event.usage:
            outcome = self._outcome
            outcome.prompt_tokens = usage.prompt_tokens or outcome.prompt_tokens
            outcome.output_tokens = usage.completion_tokens or 0
            outcome.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens or 0

    def _token(self, count: int, now: float) -> None:
        outcome = self._outcome
        if outcome.first_token is None:
            outcome.first_token = now
        else:
            outcome.gaps.append(now - outcome.last_token)
        outcome.last_token = now
        self._counted += count


def _has_text(delta: _Delta | None) -> bool:
    return delta is not None and bool(delta.content or delta.reasoning_content or delta.reasoning)
