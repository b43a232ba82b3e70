"""What a tool-call format must provide, and the parts that the JSON formats share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from workers.grammar.spec import (
    AnyText,
    Concat,
    Exact,
    Json,
    Marker,
    OneOf,
    Pattern,
    Repeat,
    Until,
)
from workers.output.calls import CallWriter, Tool
from workers.output.reader import MalformedCall, Reader, Reading, is_json
from workers.output.schemas import enforced_schema

NamedArguments = tuple[str, dict[str, Any]]
"""A call, as its function's name and its arguments."""


class CallFormat(ABC):
    """How one family of models writes a call: how to read it, write it and enforce it."""

    markers: ClassVar[tuple[str, ...]]
    """Every string of the format that a tokenizer may have as a special token."""
    openers: ClassVar[tuple[str, ...]]
    """What starts a call anywhere in the text. A forced call starts with the first."""
    first_openers: ClassVar[tuple[str, ...]] = ()
    """What starts a call only before any text."""
    loose_openers: ClassVar[tuple[str, ...]] = ()
    """What starts a call in which the model has left out the opener."""
    ends_reasoning: ClassVar[tuple[str, ...]] = ()
    """What starts a call even though the model has not closed its reasoning."""
    end_markers: ClassVar[tuple[str, ...]] = ()
    """The tokens that end a turn, even if the model's config does not list them."""
    follows_text: ClassVar[bool] = True
    """Whether the grammar of `text_and_calls` constrains a call that comes after text."""
    separator: ClassVar[str] = "\n"
    """What stands between two calls."""

    @abstractmethod
    def read(self, reader: Reader, writer: CallWriter) -> Reading[None]:
        """Read the calls that start at the opener which comes next, or raise MalformedCall."""

    @abstractmethod
    def write(self, name: str, arguments: dict[str, Any]) -> str:
        """A call as the model would write it, for a chat template that cannot."""

    def write_all(self, calls: Sequence[NamedArguments]) -> str:
        """The calls of one message."""
        return self.separator.join(self.write(*call) for call in calls)

    def write_history(self, calls: list[dict[str, Any]]) -> str:
        """The `tool_calls` of an earlier message."""
        functions = (call["function"] for call in calls)
        return self.write_all([(function["name"], function["arguments"]) for function in functions])

    @abstractmethod
    def after_opener(self, tools: Sequence[Tool], single: bool) -> Pattern:
        """The grammar of what follows the opener, up to the end of the call."""

    def only_calls(self, tools: Sequence[Tool], single: bool) -> Pattern:
        """The grammar of an answer that is one or more calls."""
        call = Concat((Marker(self.openers[0]), self.after_opener(tools, single)))
        return call if single else joined(call, self.separator)

    def marked_calls(self, tools: Sequence[Tool], single: bool) -> Pattern:
        """Like `only_calls`, but always with the opener, so a call differs from a JSON answer."""
        return self.only_calls(tools, single)

    def text_and_calls(self, tools: Sequence[Tool], single: bool) -> Pattern:
        """The grammar of free text in which any call is well formed."""
        call = Concat((OneOf(tuple(map(Until, self.openers))), self.after_opener(tools, single)))
        return Concat((Repeat(call), AnyText()))

    def as_answer(self, answer: Pattern) -> Pattern:
        """The grammar of an answer that makes no call, given that of its text."""
        return answer

    def adapt_tools(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Change the tools as this family's chat templates require."""
        return tools

    def adapt_history(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Change the messages as this family's chat templates require."""
        return messages


def joined(part: Pattern, separator: str) -> Pattern:
    """The grammar of one or more parts, with a separator between them."""
    return Concat((part, Repeat(Concat((Exact(separator), part)) if separator else part)))


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def arguments_pattern(tool: Tool) -> Pattern:
    return Json.of(enforced_schema(tool), "tools")


def json_call_pattern(tools: Sequence[Tool], key: str = "arguments") -> Pattern:
    """The grammar of `{"name": ..., "arguments": ...}`."""
    calls = (
        Concat((Exact(f'{to_json(tool.name)}, "{key}": '), arguments_pattern(tool)))
        for tool in tools
    )
    return Concat((Exact('{"name": '), OneOf(tuple(calls)), Exact("}")))


def call_list_pattern(tools: Sequence[Tool], single: bool) -> Pattern:
    """The grammar of a JSON list of calls."""
    call = json_call_pattern(tools)
    calls = call if single else joined(call, ", ")
    return Concat((Repeat(Exact(" "), most=1), Exact("["), calls, Exact("]")))


def read_call_list(reader: Reader, writer: CallWriter) -> Reading[None]:
    """Read a JSON list of calls, whose opening bracket has been read."""
    while True:
        yield from read_json_call(reader, writer)
        yield from reader.space()
        if not (yield from reader.accept(",")):
            break
    yield from reader.accept("]")


def read_arguments(reader: Reader, writer: CallWriter, name: str) -> Reading[None]:
    """Begin a call, and stream the JSON object that comes next. The caller ends the call."""
    yield from reader.space()
    if not (yield from reader.sees("{")):
        raise MalformedCall
    writer.begin(name)
    yield from reader.json(writer.add)


def read_json_call(reader: Reader, writer: CallWriter, bare: bool = False) -> Reading[None]:
    """Read an object with a name and arguments, in any order.

    A `bare` object has no marker and may be an ordinary answer. So it counts as a call only if it
    has arguments and no unknown key.
    """
    name, arguments, begun = None, None, False
    yield from reader.expect("{")
    while True:
        key = yield from _read_string(reader)
        if bare and key not in ("name", "type", "arguments", "parameters"):
            raise MalformedCall
        yield from reader.expect(":")
        yield from reader.space()
        if key == "name" and name is None:
            name = yield from _read_string(reader)
        elif key not in ("arguments", "parameters") or begun:
            yield from reader.json()
        elif begun := name is not None and (yield from reader.sees("{")):
            yield from read_arguments(reader, writer, name or "")
        else:
            arguments = yield from reader.json()
        yield from reader.space()
        if not (yield from reader.accept(",")):
            break
    yield from reader.expect("}")
    if not begun:
        if name is None or (bare and arguments is None):
            raise MalformedCall
        source = _object_source(arguments or "{}")
        writer.begin(name)
        writer.add(source[:-1])
    writer.end()


def _read_string(reader: Reader) -> Reading[str]:
    yield from reader.space()
    if not (yield from reader.sees('"')):
        raise MalformedCall
    return str(json.loads((yield from reader.json())))


def _object_source(source: str) -> str:
    """Small models sometimes put their arguments in a string, as OpenAI's replies do."""
    if source.startswith('"'):
        source = json.loads(source).strip().encode(errors="replace").decode()
    if not (source.startswith("{") and is_json(source)):
        raise MalformedCall
    return source
