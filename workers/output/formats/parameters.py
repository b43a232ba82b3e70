"""Shared code for the formats that write each argument separately, with its strings unquoted.

In those formats, only the tool's schema says whether `1` is a number or a string.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from workers.grammar.limits import MAX_GRAMMAR_BYTES
from workers.grammar.spec import Concat, Exact, Json, OneOf, Pattern, Regex, Repeat, refusal
from workers.output.calls import CallWriter, Tool
from workers.output.formats.base import to_json
from workers.output.reader import Emit, MalformedCall, Reader, Reading
from workers.output.schemas import enforced_schema

PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
ANNOTATIONS = {"type", "description", "title", "default", "examples", "$schema"}
_DEFINITIONS = ("$defs", "definitions")
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties", *_DEFINITIONS, *ANNOTATIONS}
_ANY_KEY = Regex(r"[\w-]+")


# Reading


class Arguments:
    """Begins a call, and writes its arguments as a JSON object, one at a time."""

    def __init__(self, writer: CallWriter, name: str) -> None:
        writer.begin(name)
        writer.add("{")
        self._writer, self.tool = writer, writer.tools[name]
        self._keys: set[str] = set()
        self._schema: object = None

    def add_key(self, key: str) -> None:
        """Raises MalformedCall if the call already has it."""
        if key in self._keys:
            raise MalformedCall
        self._writer.add(f"{', ' if self._keys else ''}{to_json(key)}: ")
        self._keys.add(key)
        properties = self.tool.parameters.get("properties")
        self._schema = properties.get(key) if isinstance(properties, dict) else None

    def read_value(
        self, reader: Reader, read_raw: Callable[[Emit], Reading[None]], end: str
    ) -> Reading[None]:
        """Read the last key's value, with its closing tag `end`. Only a string is streamed."""
        types = _types(self._schema)
        if self.tool.strict and not is_raw(self._schema):
            self._writer.add((yield from reader.json()))
            yield from reader.expect(end)
        elif types == {"string"} or self.tool.strict:
            yield from read_string(read_raw, self._writer.add)
        else:
            pieces: list[str] = []
            yield from read_raw(pieces.append)
            self._writer.add(_typed("".join(pieces), types))


def read_string(read_raw: Callable[[Emit], Reading[object]], emit: Emit) -> Reading[None]:
    """Stream raw text as a JSON string."""
    emit('"')
    yield from read_raw(lambda text: emit(to_json(text)[1:-1]))
    emit('"')


def read_name(reader: Reader, end: str) -> Reading[str]:
    """Read a function's name or a key, and then `end`, which must be on the same line."""
    pieces: list[str] = []
    yield from reader.until((end, "\n"), pieces.append)
    if not (yield from reader.accept(end)):
        raise MalformedCall
    return "".join(pieces)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value)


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
    source = PYTHON_LITERALS.get(raw.strip(), raw.strip())
    try:
        value = msgspec.json.decode(source)
    except (msgspec.DecodeError, RecursionError):
        return to_json(raw)
    fits = "string" not in types or types & _TYPE_NAMES.get(type(value), set())
    return source if fits else to_json(raw)


# Grammars


class Parameter(NamedTuple):
    """One argument that a grammar allows, and how many times."""

    key: Pattern
    schema: Any
    least: int
    most: int | None = 1

    def repeated(self, written: Pattern) -> Pattern:
        return written if self.least else Repeat(written, most=self.most)


class GrammarBudget:
    """Each parameter carries its tool's definitions, so a grammar's size is checked as it grows."""

    def __init__(self) -> None:
        self._room = MAX_GRAMMAR_BYTES

    def spend(self, part: Pattern) -> Pattern:
        self._room -= len(msgspec.msgpack.encode(part))
        if self._room < 0:
            raise refusal("tools", f"they are over the limit of {MAX_GRAMMAR_BYTES} bytes")
        return part

    def parameters(self, tool: Tool, write: Callable[[Parameter, Tool], Pattern]) -> list[Pattern]:
        """The grammar of each of a tool's arguments. `write` gives that of a single use."""
        return [self.spend(each.repeated(write(each, tool))) for each in parameters_of(tool)]


def parameters_of(tool: Tool) -> Iterator[Parameter]:
    """Raises ApiError for a strict schema that cannot be enforced one argument at a time."""
    schema = enforced_schema(tool)
    if not lists_properties(schema):
        problem = f"for this model, the schema of the strict tool {tool.name!r} may only list "
        raise refusal("tools", problem + "its properties and say which of them are required")
    if tool.strict and _OTHER_REFERENCE.search(to_json(schema)):
        # Each parameter is compiled alone, with only the definitions beside it.
        problem = f"for this model, each $ref in the strict tool {tool.name!r} must point "
        raise refusal("tools", problem + "into $defs or definitions")
    if not (schema.get("properties") or tool.strict) and schema.get("additionalProperties", True):
        yield Parameter(_ANY_KEY, {}, 0, None)
    yield from listed_parameters(schema)


def lists_properties(schema: dict[str, Any]) -> bool:
    """Whether an object's schema does no more than list its properties and the required ones."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    plain = isinstance(properties, dict) and isinstance(required, list)
    if not (plain and schema.keys() <= _OBJECT_KEYWORDS):
        return False
    return all(isinstance(name, str) and name in properties for name in required)


def listed_parameters(schema: dict[str, Any]) -> list[Parameter]:
    required, properties = set(schema.get("required", [])), schema.get("properties", {})
    return [Parameter(Exact(key), value, int(key in required)) for key, value in properties.items()]


def is_raw(schema: Any) -> bool:
    """Whether a grammar can enforce the value as raw text. Other strings are quoted, as JSON."""
    match schema:
        case {"enum": list(values)} if len(values) <= 1000 and all(type(v) is str for v in values):
            return len(schema) < 9 and schema.keys() <= {"enum", *ANNOTATIONS}
        case {"type": "string" | ["string"]}:
            return len(schema) < 9 and schema.keys() <= ANNOTATIONS
    return False


def raw_pattern(schema: Any, free: Pattern, end: Pattern) -> Pattern:
    """The grammar of a raw string and its closing tag. `free` allows any text before that tag."""
    if "enum" in schema:
        return Concat((OneOf(tuple(map(Exact, schema["enum"]))), end))
    return free


def json_pattern(schema: Any, tool: Tool) -> Pattern:
    if isinstance(schema, dict) and '"$ref"' in to_json(schema):
        given = tool.parameters
        schema = {key: given[key] for key in _DEFINITIONS if key in given} | schema
    return Json.of(schema, "tools")


def untyped_pattern(schema: Any, tool: Tool, free: Pattern, end: Pattern) -> Pattern:
    """The grammar of what `Arguments.read_value` reads."""
    if is_raw(schema):
        return raw_pattern(schema, free, end)
    if not tool.strict and "string" in (_types(schema) or {"string"}):
        return free
    return Concat((json_pattern(schema, tool), end))
