"""Llama 3.1 to 3.3: `{"name": N, "parameters": {}}`, at the start or after `<|python_tag|>`."""

from collections.abc import Sequence
from typing import Any

from workers.grammar.spec import Concat, Marker, OneOf, Pattern, Regex, Repeat
from workers.output.calls import CallWriter, Tool
from workers.output.formats.base import (
    CallFormat,
    joined,
    json_call_pattern,
    read_json_call,
    to_json,
)
from workers.output.reader import Reader, Reading

TAG = "<|python_tag|>"
_TEXT = Regex(r"\s*([^{<\s]|<[^|])(?s:.*)")
"""Text that starts neither with a brace nor with the tag spelled out."""


class Llama3(CallFormat):
    """Bare JSON objects, separated by semicolons."""

    markers = openers = (TAG,)
    first_openers = ("{",)
    follows_text = False
    separator = "; "

    def read(self, reader: Reader, writer: CallWriter) -> Reading[None]:
        yield from reader.accept(TAG)
        while True:
            yield from read_json_call(reader, writer, bare=True)
            yield from reader.space()
            if not (yield from reader.accept(";")):
                return
            yield from reader.space()
            if not (yield from reader.sees("{")):
                return

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return to_json({"name": name, "parameters": arguments})

    def after_opener(self, tools: Sequence[Tool], single: bool) -> Pattern:
        call = json_call_pattern(tools, "parameters")
        return call if single else joined(call, self.separator)

    def only_calls(self, tools: Sequence[Tool], single: bool) -> Pattern:
        return Concat((Repeat(Marker(TAG), most=1), self.after_opener(tools, single)))

    def marked_calls(self, tools: Sequence[Tool], single: bool) -> Pattern:
        return Concat((Marker(TAG), self.after_opener(tools, single)))

    def text_and_calls(self, tools: Sequence[Tool], single: bool) -> Pattern:
        return OneOf((self.only_calls(tools, single), _TEXT))

    def adapt_history(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The templates refuse a message with several calls, so each call gets its own."""
        split = []
        for message in messages:
            first, *rest = message.get("tool_calls") or [None]
            split.append(message | {"tool_calls": [first]} if rest else message)
            split += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in rest]
        return split
