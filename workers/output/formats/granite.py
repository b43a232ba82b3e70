"""Granite 3: `<|tool_call|>[{"name": N, "arguments": {}}]`."""

from collections.abc import Sequence
from typing import Any

from workers.grammar.spec import Concat, Marker, OneOf, Pattern
from workers.output.calls import CallWriter, Tool
from workers.output.formats.base import (
    CallFormat,
    NamedArguments,
    call_list_pattern,
    read_call_list,
    to_json,
)
from workers.output.reader import Reader, Reading

OPEN = "<|tool_call|>"
SPELLED = "<tool_call>"
"""Granite 3.1 writes this, although its template asks for the token."""


class Granite(CallFormat):
    """A marker, and then a JSON list of calls."""

    markers = (OPEN,)
    openers = (OPEN, SPELLED)

    def read(self, reader: Reader, writer: CallWriter) -> Reading[None]:
        if not (yield from reader.accept(SPELLED)):
            yield from reader.expect(OPEN)
        yield from reader.expect("[")
        yield from read_call_list(reader, writer)

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return self.write_all([(name, arguments)])

    def write_all(self, calls: Sequence[NamedArguments]) -> str:
        return OPEN + to_json([{"name": name, "arguments": given} for name, given in calls])

    def after_opener(self, tools: Sequence[Tool], single: bool) -> Pattern:
        return call_list_pattern(tools, single)

    def only_calls(self, tools: Sequence[Tool], single: bool) -> Pattern:
        return Concat((OneOf(tuple(map(Marker, self.openers))), self.after_opener(tools, single)))

    def adapt_history(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The templates show only a message's content, so its calls are written into that."""
        adapted = [dict(message) for message in messages]
        for message in adapted:
            if calls := message.pop("tool_calls", None):
                message["content"] += self.write_history(calls)
        return adapted
