"""Reads a request's structured-output fields, under OpenAI's, vLLM's and SGLang's names."""

from collections.abc import Callable, Mapping

from workers.grammar.limits import MAX_CHOICES
from workers.grammar.spec import (
    Ebnf,
    Exact,
    Grammar,
    Json,
    OneOf,
    Pattern,
    Reasoning,
    Regex,
    refusal,
)

ANY_OBJECT = Json('{"type": "object"}')

FieldReader = Callable[[object, str], Pattern | None]
"""Takes a field's value and its name. Gives None if the value asks for nothing."""


def read_grammar(
    fields: Mapping[str, object], reasoning: Reasoning | None = None
) -> Grammar | None:
    """The grammar that a body, or its `sampling_params`, asks for. Raises ApiError.

    This checks only shapes and sizes. The grammar is compiled when its job runs.
    """
    # Clients send an empty object for a field that they do not use.
    given = {name: fields[name] for name in _READERS if fields.get(name, {}) != {}}
    found = _read_one(given, _READERS, "")
    return Grammar(*found, reasoning) if found else None


def _read_one(
    fields: Mapping[str, object], readers: Mapping[str, FieldReader], prefix: str
) -> tuple[Pattern, str] | None:
    found = [
        (pattern, prefix + name)
        for name, read in readers.items()
        if not _is_unset(value := fields.get(name)) and (pattern := read(value, prefix + name))
    ]
    if len({pattern for pattern, _ in found}) > 1:
        raise refusal(found[-1][1], f"cannot be combined with {found[0][1]}")
    return found[0] if found else None


def _is_unset(value: object) -> bool:
    return value is None or value is False or value in ("", [])


def _schema(value: object, param: str) -> Pattern:
    if not isinstance(value, dict | str):
        raise refusal(param, "must be a JSON schema, as an object or as a string")
    return Json.of(value, param)


def _text(value: object, param: str) -> str:
    if not isinstance(value, str):
        raise refusal(param, "must be a string")
    return value


def _regex(value: object, param: str) -> Pattern:
    return Regex(_text(value, param))


def _ebnf(value: object, param: str) -> Pattern:
    return Ebnf(_text(value, param))


def _choice(value: object, param: str) -> Pattern:
    if not (isinstance(value, list) and len(value) <= MAX_CHOICES):
        raise refusal(param, f"must be a list of at most {MAX_CHOICES} strings")
    return OneOf(tuple(Exact(_text(option, f"{param}.{at}")) for at, option in enumerate(value)))


def _any_object(value: object, param: str) -> Pattern:
    if value is not True:
        raise refusal(param, "must be true or false")
    return ANY_OBJECT


def _response_format(value: object, param: str) -> Pattern | None:
    match value:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return ANY_OBJECT
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return _schema(schema, f"{param}.json_schema.schema")
        case {"type": "json_schema", "schema": schema}:  # SGLang also takes it here
            return _schema(schema, f"{param}.schema")
        case {"type": "json_schema"}:
            raise refusal(param, "the type json_schema needs a schema in json_schema.schema")
    raise refusal(param, "must be an object whose type is text, json_object or json_schema")


def _structured_outputs(value: object, param: str) -> Pattern | None:
    if not isinstance(value, dict):
        raise refusal(param, "must be an object")
    for name in _UNSUPPORTED_OPTIONS:
        if not _is_unset(value.get(name)):
            raise refusal(f"{param}.{name}", "this parameter is not supported")
    found = _read_one(value, _STRUCTURED_OUTPUTS, f"{param}.")
    if found is None and (unknown := value.keys() - {*_STRUCTURED_OUTPUTS, *_UNSUPPORTED_OPTIONS}):
        names = ", ".join(_STRUCTURED_OUTPUTS)
        raise refusal(param, f"needs one of {names}, and has {next(iter(unknown))[:40]!r}")
    return found[0] if found else None


_UNSUPPORTED_OPTIONS = (
    "structural_tag",
    "whitespace_pattern",
    "disable_any_whitespace",
    "disable_additional_properties",
)
_STRUCTURED_OUTPUTS: dict[str, FieldReader] = {
    "json": _schema,
    "json_object": _any_object,
    "regex": _regex,
    "choice": _choice,
    "grammar": _ebnf,
}
_READERS: dict[str, FieldReader] = {
    # OpenAI
    "response_format": _response_format,
    # vLLM, and its earlier names
    "structured_outputs": _structured_outputs,
    "guided_json": _schema,
    "guided_regex": _regex,
    "guided_choice": _choice,
    "guided_grammar": _ebnf,
    # SGLang
    "json_schema": _schema,
    "regex": _regex,
    "ebnf": _ebnf,
}
FIELDS = frozenset(_READERS)
"""The keys that `read_grammar` reads."""
