# DeepSeek's markers have full-width bars.
# ruff: noqa: RUF001
"""DeepSeek-V3, R1 and V3.1, and Kimi K2: a section of calls, each a name and a JSON object."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from workers.grammar.spec import Concat, Exact, Marker, OneOf, Pattern, Regex
from workers.output.calls import CallWriter, Tool
from workers.output.formats.base import (
    CallFormat,
    NamedArguments,
    arguments_pattern,
    joined,
    read_arguments,
    to_json,
)
from workers.output.reader import Reader, Reading

DEEPSEEK = (
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
)
KIMI = (
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
)
_KIMI_INDEX = re.compile(r":\d+$")


class _Section(CallFormat):
    """`markers` are the section's start, a call's start, middle and end, and the section's end."""

    separator = ""
    trailer: ClassVar[str] = ""
    """What stands between the arguments and the call's end."""

    def __init__(self) -> None:
        self._open, self._call, self._middle, self._end_call, self._close = self.markers

    @abstractmethod
    def _read_head(self, reader: Reader) -> Reading[str]:
        """Read what comes before a call's arguments, and return the function's name."""

    @abstractmethod
    def _write_head(self, name: str, index: int) -> str: ...

    @abstractmethod
    def _head_pattern(self, name: str) -> Pattern: ...

    def read(self, reader: Reader, writer: CallWriter) -> Reading[None]:
        yield from reader.accept(self._open)
        yield from reader.space()
        while not (yield from reader.accept(self._close)):
            yield from reader.expect(self._call)
            yield from read_arguments(reader, writer, (yield from self._read_head(reader)))
            writer.end()
            for closer in (self.trailer.strip(), self._end_call):
                yield from reader.space()
                yield from reader.accept(closer)
            yield from reader.space()
            reader.take_recent()
            if not (yield from reader.sees(self._call, self._close)):
                return

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return self.write_all([(name, arguments)])

    def write_all(self, calls: Sequence[NamedArguments]) -> str:
        written = (
            f"{self._call}{self._write_head(name, index)}{to_json(arguments)}"
            f"{self.trailer}{self._end_call}"
            for index, (name, arguments) in enumerate(calls)
        )
        return self._open + self.separator.join(written) + self._close

    def after_opener(self, tools: Sequence[Tool], single: bool) -> Pattern:
        options = (Concat((self._head_pattern(t.name), arguments_pattern(t))) for t in tools)
        trailer = [Exact(self.trailer)] if self.trailer else []
        call = Concat((Marker(self._call), OneOf(tuple(options)), *trailer, Marker(self._end_call)))
        return Concat((call if single else joined(call, self.separator), Marker(self._close)))

    def only_calls(self, tools: Sequence[Tool], single: bool) -> Pattern:
        return Concat((Marker(self._open), self.after_opener(tools, single)))


class DeepSeekV31(_Section):
    """A call is its name, the middle marker and its arguments."""

    markers = DEEPSEEK
    openers, loose_openers = markers[:1], markers[1:2]

    def _read_head(self, reader: Reader) -> Reading[str]:
        name = yield from reader.word()
        yield from reader.expect(self._middle)
        return name

    def _write_head(self, name: str, index: int) -> str:
        return name + self._middle

    def _head_pattern(self, name: str) -> Pattern:
        return Concat((Exact(name), Marker(self._middle)))


class DeepSeekV3(_Section):
    """A call is `function`, the middle marker, its name, and its arguments in a code fence."""

    markers = DEEPSEEK
    openers, loose_openers = markers[:1], markers[1:2]
    separator, trailer = "\n", "\n```"

    def _read_head(self, reader: Reader) -> Reading[str]:
        yield from reader.expect("function")
        yield from reader.expect(self._middle)
        name = yield from reader.word()
        yield from reader.expect("```json")
        return name

    def _write_head(self, name: str, index: int) -> str:
        return f"function{self._middle}{name}\n```json\n"

    def _head_pattern(self, name: str) -> Pattern:
        return Concat((Exact("function"), Marker(self._middle), Exact(f"{name}\n```json\n")))


class KimiK2(_Section):
    """A call is an id like `functions.N:0`, the middle marker and its arguments."""

    markers = KIMI
    openers, loose_openers = markers[:1], markers[1:2]
    ends_reasoning = openers

    def _read_head(self, reader: Reader) -> Reading[str]:
        yield from reader.space()
        call_id = yield from reader.word()
        yield from reader.expect(self._middle)
        return _KIMI_INDEX.sub("", call_id).removeprefix("functions.")

    def _write_head(self, name: str, index: int) -> str:
        return f"functions.{name}:{index}{self._middle}"

    def _head_pattern(self, name: str) -> Pattern:
        return Concat((Exact(f"functions.{name}:"), Regex("[0-9]{1,4}"), Marker(self._middle)))

    def adapt_history(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The templates show a call's name only in its id, and number a chat's calls in order."""
        adapted, ids, count = [dict(message) for message in messages], {}, 0
        for message in adapted:
            if calls := message.get("tool_calls"):
                message["tool_calls"] = []
                for call in calls:
                    ids[call["id"]] = f"functions.{call['function']['name']}:{count}"
                    message["tool_calls"].append(call | {"id": ids[call["id"]]})
                    count += 1
            elif message.get("tool_call_id") in ids:
                message["tool_call_id"] = ids[message["tool_call_id"]]
        return adapted
