# DeepSeek's markers have full-width bars.
# ruff: noqa: RUF001
"""DeepSeek-V3.2 on: DSML, a block of `invoke` tags whose parameters say if they are strings."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from workers.grammar.spec import AnyText, Concat, Exact, Marker, OneOf, Pattern, Repeat, Until
from workers.output.calls import CallWriter, Tool
from workers.output.formats.base import CallFormat, NamedArguments
from workers.output.formats.parameters import (
    Arguments,
    GrammarBudget,
    Parameter,
    as_text,
    is_raw,
    json_pattern,
    raw_pattern,
    read_name,
    read_string,
)
from workers.output.reader import Emit, MalformedCall, Reader, Reading

DSML = "｜DSML｜"
"""One token, which starts the name of every tag."""


class DeepSeekV32(CallFormat):
    """Later versions differ only in the names of their tags."""

    block: ClassVar[str] = "function_calls"
    invoke: ClassVar[str] = "invoke"
    parameter: ClassVar[str] = "parameter"
    markers = (DSML,)
    openers = (f"<{DSML}{block}>",)

    def read(self, reader: Reader, writer: CallWriter) -> Reading[None]:
        invoke, close = f"<{DSML}{self.invoke}", f"</{DSML}{self.block}>"
        yield from reader.expect(self.openers[0])
        yield from reader.space()
        while not (yield from reader.accept(close)):
            yield from reader.expect(f'{invoke} name="')
            yield from self._read_call(reader, writer)
            yield from reader.space()
            if not (yield from reader.sees(invoke, close)):
                return

    def _read_call(self, reader: Reader, writer: CallWriter) -> Reading[None]:
        arguments = Arguments(writer, (yield from read_name(reader, '"')))
        yield from reader.space()
        if not (yield from reader.accept("/>")):
            yield from reader.expect(">")
            yield from reader.space()
            while not (yield from reader.accept(f"</{DSML}{self.invoke}>")):
                yield from reader.expect(f'<{DSML}{self.parameter} name="')
                arguments.add_key((yield from read_name(reader, '" string="')))
                yield from self._read_value(reader, writer)
                yield from reader.space()
        writer.end()

    def _read_value(self, reader: Reader, writer: CallWriter) -> Reading[None]:
        if (yield from reader.accept('true">')):
            yield from read_string(partial(self._read_raw, reader), writer.add)
            return
        yield from reader.expect('false">')
        yield from reader.space()
        writer.add((yield from reader.json()))
        yield from reader.expect(f"</{DSML}{self.parameter}>")

    def _read_raw(self, reader: Reader, emit: Emit) -> Reading[None]:
        # A grammar ends free text at the token, and cannot insist on the `</` before it.
        bare = f"{DSML}{self.parameter}>"
        if not (end := (yield from reader.until((f"</{bare}", bare), emit))):
            raise MalformedCall
        yield from reader.accept(end)

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return self.write_all([(name, arguments)])

    def write_all(self, calls: Sequence[NamedArguments]) -> str:
        lines, tag = [self.openers[0]], DSML + self.parameter
        for name, arguments in calls:
            lines.append(f'<{DSML}{self.invoke} name="{name}">')
            for key, value in arguments.items():
                string = str(isinstance(value, str)).lower()
                lines.append(f'<{tag} name="{key}" string="{string}">{as_text(value)}</{tag}>')
            lines.append(f"</{DSML}{self.invoke}>")
        return "\n".join([*lines, f"</{DSML}{self.block}>"])

    def after_opener(self, tools: Sequence[Tool], single: bool) -> Pattern:
        budget = GrammarBudget()
        options = (
            Concat((Exact(f'{tool.name}">\n'), *budget.parameters(tool, self._parameter)))
            for tool in tools
        )
        start, end = _tag("<", f'{self.invoke} name="'), _tag("</", f"{self.invoke}>\n")
        # The model leaves an empty line in a call that has no arguments.
        call = Concat((start, OneOf(tuple(options)), Repeat(Exact("\n"), most=1), end))
        calls = call if single else Repeat(call, least=1)
        return Concat((Exact("\n"), calls, _tag("</", f"{self.block}>")))

    def only_calls(self, tools: Sequence[Tool], single: bool) -> Pattern:
        opener = Repeat(Exact("\n"), most=2), _tag("<", f"{self.block}>")
        return Concat((*opener, self.after_opener(tools, single)))

    def text_and_calls(self, tools: Sequence[Tool], single: bool) -> Pattern:
        block = Concat((Until(DSML), Exact(f"{self.block}>"), self.after_opener(tools, single)))
        return Concat((Repeat(block), AnyText()))

    def _parameter(self, parameter: Parameter, tool: Tool) -> Pattern:
        schema, end = parameter.schema, Concat((Exact("</"), Marker(DSML)))
        raw = Concat((Exact('true">'), raw_pattern(schema, Until(DSML), end)))
        value = raw
        if not is_raw(schema):
            value = Concat((Exact('false">'), json_pattern(schema, tool), end))
        head = _tag("<", f'{self.parameter} name="'), parameter.key, Exact('" string="')
        return Concat((*head, value, Exact(f"{self.parameter}>\n")))


class DeepSeekV4(DeepSeekV32):
    block = "tool_calls"
    openers = (f"<{DSML}{block}>",)


class DeepSeekV41(DeepSeekV32):
    block, invoke, parameter = " calls", " invoke", " parameter"
    openers = (f"<{DSML}{block}>",)


def _tag(before: str, after: str) -> Pattern:
    return Concat((Exact(before), Marker(DSML), Exact(after)))
