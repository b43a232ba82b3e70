"""Qwen3-Coder, and Qwen3.5 on: `<function=N><parameter=K>value</parameter></function>`.

Values are written raw, so only the tool's schema says whether `1` is a number or a string.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from workers.grammar.limits import MAX_GRAMMAR_BYTES
from workers.grammar.spec import (
    Concat,
    Exact,
    Json,
    Marker,
    OneOf,
    Pattern,
    Regex,
    Repeat,
    Until,
    refusal,
)
from workers.output.calls import CallWriter, Tool
from workers.output.formats.base import CallFormat, to_json
from workers.output.reader import Emit, MalformedCall, Reader, Reading
from workers.output.schemas import enforced_schema

OPEN, CLOSE = "<tool_call>", "</tool_call>"
FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"

_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_ANNOTATIONS = {"type", "description", "title", "default", "examples", "$schema"}
_DEFINITIONS = ("$defs", "definitions")
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}


class QwenXml(CallFormat):
    """One tag for the function, and one for each of its parameters."""

    markers = (OPEN, CLOSE)
    openers = (OPEN,)
    loose_openers = (FUNCTION,)
    ends_reasoning = (f"{OPEN}\n{FUNCTION}",)

    def read(self, reader: Reader, writer: CallWriter) -> Reading[None]:
        yield from reader.accept(OPEN)
        name = yield from _read_tag(reader, FUNCTION)
        writer.begin(name)
        writer.add("{")
        seen: set[str] = set()
        yield from reader.space()
        while not (yield from reader.accept(END_FUNCTION)):
            key = yield from _read_tag(reader, PARAMETER)
            if key in seen:
                raise MalformedCall
            writer.add(f"{', ' if seen else ''}{to_json(key)}: ")
            seen.add(key)
            yield from _read_value(reader, writer, writer.tools[name], key)
        writer.end()
        yield from reader.space()
        yield from reader.accept(CLOSE)

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        parameters = "".join(
            f"{PARAMETER}{key}>\n{value if isinstance(value, str) else to_json(value)}\n"
            f"{END_PARAMETER}\n"
            for key, value in arguments.items()
        )
        return f"{OPEN}\n{FUNCTION}{name}>\n{parameters}{END_FUNCTION}\n{CLOSE}"

    def after_opener(self, tools: Sequence[Tool], single: bool) -> Pattern:
        functions, room = [], MAX_GRAMMAR_BYTES
        for tool in tools:
            parts: list[Pattern] = [Exact(f"{tool.name}>\n")]
            for parameter in _parameter_patterns(tool):
                # Each parameter carries the tool's definitions, so the size is checked as it grows.
                if (room := room - len(msgspec.msgpack.encode(parameter))) < 0:
                    raise refusal("tools", f"they are over the limit of {MAX_GRAMMAR_BYTES} bytes")
                parts.append(parameter)
            functions.append(Concat(tuple(parts)))
        ending = Exact(f"{END_FUNCTION}\n"), Marker(CLOSE)
        return Concat((Exact(f"\n{FUNCTION}"), OneOf(tuple(functions)), *ending))


def _read_tag(reader: Reader, opener: str) -> Reading[str]:
    yield from reader.expect(opener)
    name: list[str] = []
    yield from reader.until((">", "\n"), name.append)
    if not (yield from reader.accept(">")):
        raise MalformedCall
    return "".join(name)


def _read_value(reader: Reader, writer: CallWriter, tool: Tool, key: str) -> Reading[None]:
    """Write one parameter's value as JSON. Only a string can be streamed."""
    properties = tool.parameters.get("properties")
    schema = properties.get(key) if isinstance(properties, dict) else None
    types = _types(schema)
    yield from reader.accept("\n")
    if tool.strict and not _is_raw(schema):
        writer.add((yield from reader.json()))
        yield from reader.expect(END_PARAMETER)
        yield from reader.space()
    elif types == {"string"} or tool.strict:
        writer.add('"')
        yield from _read_raw(reader, lambda text: writer.add(to_json(text)[1:-1]), tool.strict)
        writer.add('"')
    else:
        pieces: list[str] = []
        yield from _read_raw(reader, pieces.append, strict=False)
        writer.add(_typed("".join(pieces), types))


def _read_raw(reader: Reader, emit: Emit, strict: bool) -> Reading[None]:
    """Read up to the next parameter or the function's end. A tag inside a line is only text."""
    ends = [f"\n{END_PARAMETER}"]
    if not strict:  # A free model may leave out the newline, or the whole closing tag.
        ends += END_PARAMETER, f"\n{PARAMETER}", f"\n{END_FUNCTION}"
    while end := (yield from reader.until(ends, emit)):
        if not end.endswith(END_PARAMETER):
            yield from reader.space()
            return
        yield from reader.accept(end)
        space = yield from reader.space()
        if (yield from reader.sees(PARAMETER, END_FUNCTION)):
            return
        emit(end + space)
    raise MalformedCall


def _types(schema: object) -> set[str]:
    """The JSON types that a schema allows. The set is empty if the schema does not say."""
    match schema:
        case {"type": str(name)}:
            return {name}
        case {"type": list(names)}:
            return {name for name in names[:8] if isinstance(name, str)}
        case {"enum": [str(), *_]}:
            return {"string"}
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            # This runs on the leader's loop, so it looks at a bounded part of the schema.
            flat = [_types({"type": o.get("type")}) for o in options[:100] if isinstance(o, dict)]
            return set().union(*flat) if all(flat) else set()
    return set()


def _typed(raw: str, types: set[str]) -> str:
    """A raw value as JSON. It stays a string unless it reads as another type that is allowed."""
    source = _PYTHON_LITERALS.get(raw.strip(), raw.strip())
    try:
        value = msgspec.json.decode(source)
    except (msgspec.DecodeError, RecursionError):
        return to_json(raw)
    fits = "string" not in types or types & _TYPE_NAMES.get(type(value), set())
    return source if fits else to_json(raw)


def _is_raw(schema: Any) -> bool:
    """Whether a grammar can enforce the value as raw text. Other strings are quoted, as JSON."""
    match schema:
        case {"enum": list(values)} if len(values) <= 1000 and all(type(v) is str for v in values):
            return len(schema) < 9 and schema.keys() <= {"enum", *_ANNOTATIONS}
        case {"type": "string" | ["string"]}:
            return len(schema) < 9 and schema.keys() <= _ANNOTATIONS
    return False


def _parameter_patterns(tool: Tool) -> Iterator[Pattern]:
    schema = enforced_schema(tool)
    properties, required = schema.get("properties", {}), schema.get("required", [])
    plain = isinstance(properties, dict) and isinstance(required, list)
    if not (plain and schema.keys() <= _OBJECT_KEYWORDS) or not all(
        isinstance(name, str) and name in properties for name in required
    ):
        problem = f"for this model, the schema of the strict tool {tool.name!r} may only list "
        raise refusal("tools", problem + "its properties and say which of them are required")
    if tool.strict and _OTHER_REFERENCE.search(to_json(schema)):
        # Each parameter is compiled alone, with only the definitions beside it.
        problem = f"for this model, each $ref in the strict tool {tool.name!r} must point "
        raise refusal("tools", problem + "into $defs or definitions")
    if not (properties or tool.strict):
        free = Regex(r"[\w-]+>\n"), Until(f"\n{END_PARAMETER}"), Exact("\n")
        if schema.get("additionalProperties", True):
            yield Repeat(Concat((Exact(PARAMETER), *free)))
    needed = set(required)
    for key, value in properties.items():
        tag = Concat((Exact(f"{PARAMETER}{key}>\n"), _value_pattern(value, tool), Exact("\n")))
        yield tag if key in needed else Repeat(tag, most=1)


def _value_pattern(schema: Any, tool: Tool) -> Pattern:
    """The grammar of a value and its closing tag."""
    end = f"\n{END_PARAMETER}"
    if _is_raw(schema) and "enum" in schema:
        return Concat((OneOf(tuple(map(Exact, schema["enum"]))), Exact(end)))
    may_be_string = "string" in (_types(schema) or {"string"})
    if _is_raw(schema) or (may_be_string and not tool.strict):
        return Until(end)
    if isinstance(schema, dict) and '"$ref"' in to_json(schema):
        schema = {
            key: tool.parameters[key] for key in _DEFINITIONS if key in tool.parameters
        } | schema
    return Concat((Json.of(schema, "tools"), Exact(end)))
