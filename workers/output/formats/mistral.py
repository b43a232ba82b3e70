"""Mistral: `[TOOL_CALLS]N[ARGS]{}`, or in older models `[TOOL_CALLS]` and a JSON list of calls."""

import hashlib
from collections.abc import Sequence
from typing import Any

from workers.grammar.spec import Concat, Exact, Marker, OneOf, Pattern
from workers.output.calls import CallWriter, Tool
from workers.output.formats.base import (
    CallFormat,
    arguments_pattern,
    call_list_pattern,
    read_arguments,
    read_call_list,
    to_json,
)
from workers.output.reader import Reader, Reading

OPEN, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class Mistral(CallFormat):
    """Reads both forms, and writes and enforces that of tokenizer versions 11 and later."""

    markers = (OPEN, CALL_ID, ARGS)
    openers = (OPEN,)
    separator = ""

    def read(self, reader: Reader, writer: CallWriter) -> Reading[None]:
        yield from reader.expect(OPEN)
        yield from reader.space()
        if (yield from reader.accept("[")):
            yield from read_call_list(reader, writer)
            return
        name = yield from reader.word()
        if (yield from reader.accept(CALL_ID)):
            yield from reader.word()
        yield from reader.accept(ARGS)
        yield from read_arguments(reader, writer, name)
        writer.end()

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{OPEN}{name}{ARGS}{to_json(arguments)}"

    def after_opener(self, tools: Sequence[Tool], single: bool) -> Pattern:
        return OneOf(
            tuple(Concat((Exact(t.name), Marker(ARGS), arguments_pattern(t))) for t in tools)
        )

    def adapt_history(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The templates refuse a call id that is not nine letters and digits."""
        adapted = [dict(message) for message in messages]
        for message in adapted:
            if message["role"] == "tool":
                message["tool_call_id"] = _short_id(message.get("tool_call_id", ""))
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [call | {"id": _short_id(call["id"])} for call in calls]
        return adapted


class MistralList(Mistral):
    """Writes and enforces the JSON list of tokenizer versions 3 and 7."""

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{OPEN}{to_json([{'name': name, 'arguments': arguments}])}"

    def after_opener(self, tools: Sequence[Tool], single: bool) -> Pattern:
        return call_list_pattern(tools, single)

    def only_calls(self, tools: Sequence[Tool], single: bool) -> Pattern:
        return Concat((Marker(OPEN), self.after_opener(tools, single)))


def _short_id(call_id: str) -> str:
    if len(call_id) == 9 and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
