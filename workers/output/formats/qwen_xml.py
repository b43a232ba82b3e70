"""Qwen3-Coder, and Qwen3.5 on: `<function=N><parameter=K>value</parameter></function>`."""

from collections.abc import Sequence
from functools import partial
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
FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"


class QwenXml(CallFormat):
    """One tag for the function, and one for each of its parameters."""

    markers = (OPEN, CLOSE)
    openers = (OPEN,)
    loose_openers = (FUNCTION,)
    ends_reasoning = (f"{OPEN}\n{FUNCTION}",)

    def read(self, reader: Reader, writer: CallWriter) -> Reading[None]:
        yield from reader.accept(OPEN)
        yield from reader.expect(FUNCTION)
        arguments = Arguments(writer, (yield from read_name(reader, ">")))
        read_raw = partial(_read_raw, reader, arguments.tool.strict)
        yield from reader.space()
        while not (yield from reader.accept(END_FUNCTION)):
            yield from reader.expect(PARAMETER)
            arguments.add_key((yield from read_name(reader, ">")))
            yield from reader.accept("\n")
            yield from arguments.read_value(reader, read_raw, END_PARAMETER)
            yield from reader.space()
        writer.end()
        yield from reader.space()
        yield from reader.accept(CLOSE)

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        parameters = "".join(
            f"{PARAMETER}{key}>\n{as_text(value)}\n{END_PARAMETER}\n"
            for key, value in arguments.items()
        )
        return f"{OPEN}\n{FUNCTION}{name}>\n{parameters}{END_FUNCTION}\n{CLOSE}"

    def after_opener(self, tools: Sequence[Tool], single: bool) -> Pattern:
        budget = GrammarBudget()
        functions = (
            Concat((Exact(f"{tool.name}>\n"), *budget.parameters(tool, _parameter_pattern)))
            for tool in tools
        )
        ending = Exact(f"{END_FUNCTION}\n"), Marker(CLOSE)
        return Concat((Exact(f"\n{FUNCTION}"), OneOf(tuple(functions)), *ending))


def _read_raw(reader: Reader, strict: bool, emit: Emit) -> Reading[None]:
    """Read up to the next parameter or the function's end. A tag inside a line is only text."""
    ends = [f"\n{END_PARAMETER}"]
    if not strict:  # With no grammar, a model may leave out the newline or the closing tag.
        ends += END_PARAMETER, f"\n{PARAMETER}", f"\n{END_FUNCTION}"
    while end := (yield from reader.until(ends, emit)):
        if not end.endswith(END_PARAMETER):
            return
        yield from reader.accept(end)
        space = yield from reader.space()
        if (yield from reader.sees(PARAMETER, END_FUNCTION)):
            return
        emit(end + space)
    raise MalformedCall


def _parameter_pattern(parameter: Parameter, tool: Tool) -> Pattern:
    end = f"\n{END_PARAMETER}"
    value = untyped_pattern(parameter.schema, tool, Until(end), Exact(end))
    return Concat((Exact(PARAMETER), parameter.key, Exact(">\n"), value, Exact("\n")))
