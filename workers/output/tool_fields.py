"""Checks the shapes of a chat request's `tools` and `tool_choice`. A bad one is a ValueError."""

from typing import Any

from pdcore.errors import bad_request

_EXAMPLE = '{"type": "function", "function": {"name": "..."}}'


def check_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool stays as the client wrote it, since the template shows the model all of its keys."""
    if (kind := tool.get("type", "function")) != "function":
        named = repr(kind[:40]) if isinstance(kind, str) else "other than function"
        message = f"tools: a tool of type {named} is not supported"
        raise bad_request(message, "tools", "unsupported_parameter")
    name = _function_name(tool, f"must be like {_EXAMPLE}")
    if not 0 < len(name) <= 256 or not name.isprintable() or set(name) & set(" <>[]{}"):
        raise ValueError("a function's name has 1 to 256 characters, and no spaces or brackets")
    if not isinstance(tool["function"].get("parameters") or {}, dict):
        raise ValueError("a function's parameters must be a JSON schema, as an object")
    return tool


def read_tool_choice(choice: object) -> tuple[str, list[str] | None]:
    """The mode, which is none, auto or required, and the allowed tools' names or None for all."""
    problem = f"must be none, auto, required, or like {_EXAMPLE}"
    match choice:
        case "none" | "auto" | "required":
            return str(choice), None
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return mode, [_function_name(tool, problem) for tool in tools]
    return "required", [_function_name(choice, problem)]


def _function_name(tool: object, problem: str) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise ValueError(problem)
