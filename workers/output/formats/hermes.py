"""Hermes, Qwen2.5, Qwen3 and Granite 4: `<tool_call>{"name": N, "arguments": {}}</tool_call>`."""

from collections.abc import Sequence
from typing import Any

from workers.grammar.spec import Concat, Exact, Marker, Pattern
from workers.output.calls import CallWriter, Tool
from workers.output.formats.base import CallFormat, json_call_pattern, read_json_call, to_json
from workers.output.reader import Reader, Reading

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(CallFormat):
    """A JSON object between two tags."""

    markers = (OPEN, CLOSE)
    openers = (OPEN,)

    def read(self, reader: Reader, writer: CallWriter) -> Reading[None]:
        yield from reader.expect(OPEN)
        yield from read_json_call(reader, writer)
        yield from reader.space()
        yield from reader.accept(CLOSE)

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{OPEN}\n{to_json({'name': name, 'arguments': arguments})}\n{CLOSE}"

    def after_opener(self, tools: Sequence[Tool], single: bool) -> Pattern:
        return Concat((Exact("\n"), json_call_pattern(tools), Exact("\n"), Marker(CLOSE)))
