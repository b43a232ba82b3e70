"""GLM-4.5 on: `<tool_call>N<arg_key>K</arg_key><arg_value>value</arg_value></tool_call>`."""

from collections.abc import Sequence
from typing import Any

from workers.grammar.spec import Concat, Exact, Marker, OneOf, Pattern, Until
from workers.output.calls import CallWriter, Tool
from workers.output.formats.base import CallFormat
from workers.output.formats.parameters import (
    Arguments,
    GrammarBudget,
    Parameter,
    as_text,
    read_name,
    untyped_pattern,
)
from workers.output.reader import Emit, MalformedCall, Reader, Reading

OPEN, CLOSE = "<tool_call>", "</tool_call>"
KEY, END_KEY = "<arg_key>", "</arg_key>"
VALUE, END_VALUE = "<arg_value>", "</arg_value>"


class Glm(CallFormat):
    """Reads both forms, and writes and enforces GLM-4.5's, which has a line for each tag."""

    markers = (OPEN, CLOSE, KEY, END_KEY, VALUE, END_VALUE)
    openers = (OPEN,)
    end_markers = ("<|observation|>",)

    def read(self, reader: Reader, writer: CallWriter) -> Reading[None]:
        closed = False

        def read_raw(emit: Emit) -> Reading[None]:
            nonlocal closed
            closed = yield from _read_raw(reader, arguments.tool.strict, emit)

        yield from reader.expect(OPEN)
        yield from reader.space()
        arguments = Arguments(writer, (yield from reader.word()))
        yield from reader.space()
        while not (closed or (yield from reader.accept(CLOSE))):
            yield from reader.expect(KEY)
            arguments.add_key((yield from read_name(reader, END_KEY)))
            yield from reader.expect(VALUE)
            yield from arguments.read_value(reader, read_raw, END_VALUE)
            yield from reader.space()
        writer.end()

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        lines = [OPEN + name]
        for key, value in arguments.items():
            lines += f"{KEY}{key}{END_KEY}", f"{VALUE}{as_text(value)}{END_VALUE}"
        return self.separator.join([*lines, CLOSE])

    def after_opener(self, tools: Sequence[Tool], single: bool) -> Pattern:
        budget = GrammarBudget()
        calls = (
            Concat((Exact(tool.name + self.separator), *budget.parameters(tool, self._parameter)))
            for tool in tools
        )
        return Concat((OneOf(tuple(calls)), Marker(CLOSE)))

    def _parameter(self, parameter: Parameter, tool: Tool) -> Pattern:
        gap = [Exact(self.separator)] if self.separator else []
        value = untyped_pattern(parameter.schema, tool, Until(END_VALUE), Marker(END_VALUE))
        key = Marker(KEY), parameter.key, Marker(END_KEY)
        return Concat((*key, *gap, Marker(VALUE), value, *gap))


class GlmCompact(Glm):
    """Writes and enforces the form of GLM-4.7 and later, which has no newlines."""

    separator = ""


def _read_raw(reader: Reader, strict: bool, emit: Emit) -> Reading[bool]:
    """Read a value and its closing tag. A tag is only text unless what follows it fits.

    Without a grammar, a model may leave out the last value's closing tag. This then reads the
    call's closing tag instead, and returns True.
    """
    while end := (yield from reader.until([END_VALUE] if strict else [END_VALUE, CLOSE], emit)):
        yield from reader.accept(end)
        space = yield from reader.space()
        if end == END_VALUE and (yield from reader.sees(KEY, CLOSE)):
            return False
        if end == CLOSE and (reader.exhausted or (yield from reader.sees(OPEN))):
            return True
        emit(end + space)
    raise MalformedCall
