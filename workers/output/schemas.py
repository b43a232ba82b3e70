"""Decides how much of a tool's JSON schema a grammar enforces."""

from typing import Any

from workers.output.calls import Tool

_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_MAX_OPTIONS = 100
_MAX_DEPTH = 8


def enforced_schema(tool: Tool) -> dict[str, Any]:
    """A strict tool's whole schema, or the outline of another tool's."""
    schema = tool.parameters or {"properties": {}, "additionalProperties": False}
    if tool.strict:
        return schema | {"type": "object"}
    return _outline({**schema, "type": "object", "enum": None, "anyOf": None}, _MAX_DEPTH)


def _outline(schema: object, depth: int) -> dict[str, Any]:
    """Keep only names, types and enums. These can always be enforced, so no schema is refused."""
    if not isinstance(schema, dict) or not depth:
        return {}
    if (values := _few(schema.get("enum"))) and all(isinstance(value, str) for value in values):
        return {"enum": values}
    if options := _few(schema.get("anyOf")):
        return {"anyOf": [_outline(option, depth - 1) for option in options]}
    declared = _few(schema.get("type")) or [schema.get("type")]
    outline: dict[str, Any] = {"type": declared} if all(t in _TYPES for t in declared) else {}
    if "items" in schema and "prefixItems" not in schema:
        outline["items"] = _outline(schema["items"], depth - 1)
    properties, required = schema.get("properties"), _few(schema.get("required"))
    if isinstance(properties, dict) and len(properties) <= _MAX_OPTIONS:
        outline["properties"] = {name: _outline(properties[name], depth - 1) for name in properties}
        outline["required"] = [name for name in properties if name in required]
        extra = schema.get("additionalProperties", not properties)
        outline["additionalProperties"] = extra is not False or "patternProperties" in schema
    return outline


def _few(value: object) -> list[Any]:
    return value if isinstance(value, list) and len(value) <= _MAX_OPTIONS else []
