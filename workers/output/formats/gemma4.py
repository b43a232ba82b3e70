"""Gemma 4: `<|tool_call>call:N{key:<|"|>text<|"|>,other:[1,2]}<tool_call|>`.

Arguments are like JSON, but keys are bare and strings stand unescaped between two quote tokens.
Plain JSON is read too, since a grammar uses it for what it cannot enforce in this notation.
"""

import json
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from workers.grammar.spec import Concat, Exact, Marker, OneOf, Pattern, Repeat, Until
from workers.output.calls import CallWriter, Tool
from workers.output.formats.base import CallFormat, arguments_pattern, joined, to_json
from workers.output.formats.parameters import (
    ANNOTATIONS,
    PYTHON_LITERALS,
    GrammarBudget,
    Parameter,
    is_raw,
    json_pattern,
    listed_parameters,
    lists_properties,
    parameters_of,
    raw_pattern,
    read_string,
)
from workers.output.reader import MAX_DEPTH, Emit, MalformedCall, Reader, Reading

OPEN, CLOSE, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_BARE_KEY = re.compile(r"\w([\w .-]*\w)?")
_ENFORCED_DEPTH = 2
"""A grammar asks for JSON below this many levels, since each level multiplies its size."""


class Gemma4(CallFormat):
    """One pair of markers for each call."""

    markers = (OPEN, CLOSE, QUOTE)
    openers = (OPEN,)
    end_markers = ("<|tool_response>",)
    separator = ""

    def read(self, reader: Reader, writer: CallWriter) -> Reading[None]:
        yield from reader.expect(OPEN)
        yield from reader.expect("call:")
        name = yield from reader.word()
        yield from reader.expect("{")
        writer.begin(name)
        writer.add("{")
        yield from _read_items(reader, writer.add, "}", MAX_DEPTH)
        writer.end()
        yield from reader.space()
        yield from reader.accept(CLOSE)

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{OPEN}call:{name}{_written(arguments)}{CLOSE}"

    def after_opener(self, tools: Sequence[Tool], single: bool) -> Pattern:
        calls, budget = [], GrammarBudget()
        for tool in tools:
            parameters = list(parameters_of(tool))
            if any(parameter.most is None for parameter in parameters):
                arguments = arguments_pattern(tool)
            else:
                arguments = _Grammar(tool, budget).object(parameters, _ENFORCED_DEPTH)
            calls.append(Concat((Exact(f"call:{tool.name}"), arguments)))
        return Concat((OneOf(tuple(calls)), Marker(CLOSE)))


def _read_items(reader: Reader, emit: Emit, closer: str, depth: int) -> Reading[None]:
    """Stream the inside of an object or a list as JSON. The closer is read, and not emitted."""
    yield from reader.space()
    if (yield from reader.accept(closer)):
        return
    while True:
        if closer == "}":
            emit(f"{to_json((yield from _read_key(reader)))}: ")
        yield from _read_value(reader, emit, depth - 1)
        yield from reader.space()
        if not (yield from reader.accept(",")):
            break
        emit(", ")
    yield from reader.expect(closer)


def _read_key(reader: Reader) -> Reading[str]:
    pieces: list[str] = []
    yield from reader.space()
    if (yield from reader.sees('"')):
        pieces.append(json.loads((yield from reader.json())))
    elif (yield from reader.accept(QUOTE)):
        yield from _read_raw(reader, pieces.append)
    else:
        yield from reader.until((":", "}", CLOSE), pieces.append)
    yield from reader.expect(":")
    return "".join(pieces)


def _read_value(reader: Reader, emit: Emit, depth: int) -> Reading[None]:
    yield from reader.space()
    if (yield from reader.accept(QUOTE)):
        yield from read_string(partial(_read_raw, reader), emit)
        return
    for opener, closer in ("{}", "[]"):
        if (yield from reader.accept(opener)):
            if not depth:
                raise MalformedCall
            emit(opener)
            yield from _read_items(reader, emit, closer, depth)
            emit(closer)
            return
    for literal, meant in PYTHON_LITERALS.items():  # Some templates write a null as `None`.
        if (yield from reader.accept(literal)):
            emit(meant)
            return
    emit((yield from reader.json()))


def _read_raw(reader: Reader, emit: Emit) -> Reading[None]:
    yield from reader.until((QUOTE,), emit)
    yield from reader.expect(QUOTE)


def _written(value: object) -> str:
    match value:
        case str():
            return f"{QUOTE}{value}{QUOTE}"
        case list():
            return f"[{','.join(map(_written, value))}]"
        case dict():
            return f"{{{','.join(f'{_key(k)}:{_written(item)}' for k, item in value.items())}}}"
    return to_json(value)


def _key(key: str) -> str:
    return key if _BARE_KEY.fullmatch(key) else to_json(key)


class _Grammar:
    """Writes the grammar of one tool's arguments."""

    def __init__(self, tool: Tool, budget: GrammarBudget) -> None:
        self._tool, self._budget = tool, budget

    def object(self, parameters: list[Parameter], depth: int) -> Pattern:
        """Keys are in alphabetical order, as the model was trained to write them."""
        keys = {p.key.text: p for p in parameters if isinstance(p.key, Exact)}
        members = [
            (p, Concat((Exact(f"{_key(key)}:"), self._budget.spend(self._value(p.schema, depth)))))
            for key, p in sorted(keys.items(), key=lambda item: item[0].lower())
        ]
        if not members:
            return Exact("{}")
        required = any(parameter.least for parameter in parameters)
        return Concat((Exact("{"), Repeat(_some_of(members), int(required), 1), Exact("}")))

    def _value(self, schema: Any, depth: int) -> Pattern:
        if is_raw(schema):
            return Concat((Marker(QUOTE), raw_pattern(schema, Until(QUOTE), Marker(QUOTE))))
        match schema if depth else None:
            case {"type": "array" | ["array"], "items": dict(items), **rest} if (
                rest.keys() <= ANNOTATIONS
            ):
                listed = joined(self._value(items, depth - 1), ",")
                return Concat((Exact("["), Repeat(listed, most=1), Exact("]")))
            case {"type": "object" | ["object"], "properties": dict(properties)} if (
                properties and lists_properties(schema)
            ):
                return self.object(listed_parameters(schema), depth - 1)
        return json_pattern(schema, self._tool)


def _some_of(members: Sequence[tuple[Parameter, Pattern]]) -> Pattern:
    """The grammar of at least one member and all the required ones, in order, between commas."""
    if len(members) == 1:
        return members[0][1]
    # Halving keeps the size at n log n, where an option for each first member would square it.
    early, late = members[: len(members) // 2], members[len(members) // 2 :]
    following = (each.repeated(Concat((Exact(","), member))) for each, member in late)
    from_early = Concat((_some_of(early), *following))
    if any(each.least for each, _ in early):
        return from_early
    return OneOf((from_early, _some_of(late)))
