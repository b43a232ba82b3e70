"""The tools of a Responses request, all of which the model is offered as plain functions."""

from typing import Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct

from router.client_apis.translation.chat import ChatRequest
from router.client_apis.translation.reading import (
    NULL,
    Name,
    Reader,
    Text,
    as_string,
    decode,
    invalid,
    is_string,
    optional_text,
    paragraphs,
    required,
    unsupported,
)

_ONE_STRING = Raw(
    b'{"type":"object","properties":{"input":{"type":"string",'
    b'"description":"The whole input of the tool, as plain text."}},"required":["input"]}'
)
_read_strings = msgspec.json.Decoder(dict[str, str]).decode


class _Tool(Struct, gc=False):
    type: Name
    name: Name | None = None
    namespace: Name | None = None
    description: Raw = NULL
    parameters: Raw = NULL
    strict: bool | None = None
    format: Raw = NULL
    tools: Raw = NULL
    mode: Literal["auto", "required"] = "auto"
    """Only in a `tool_choice`, which otherwise has the shape of a tool."""


class _Format(Struct, gc=False):
    syntax: Raw = NULL
    definition: Raw = NULL


class ToolName(NamedTuple):
    """How the client knows a tool."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    """The name that the model sees."""
    return f"{namespace}__{name}" if namespace else name


def custom_arguments(text: Text) -> str:
    """A custom tool's input, as the arguments of the function that stands for the tool."""
    return b"".join([b'{"input": "', text, b'"}']).decode()


def custom_input(arguments: str) -> str:
    """The reverse of `custom_arguments`. A lone argument is the input, whatever its name."""
    try:
        strings = _read_strings(arguments)
    except ValueError:
        return arguments
    if len(strings) == 1:
        return strings.popitem()[1]
    return strings.get("input", arguments)


class Tools:
    """Hosted tools are left out, not refused: Codex always offers one, and stops at a 400."""

    def __init__(self, reader: Reader, chat: ChatRequest) -> None:
        self._reader, self._chat = reader, chat
        self.names: dict[str, ToolName] = {}

    def add(self, raw: Raw, where: str, namespace: str | None = None) -> list[dict[str, object]]:
        """Returns the tools that were taken, in the form in which a response lists them."""
        taken = []
        for tool, path in self._reader.entries(raw, _Tool, where):
            if tool.type in ("function", "custom"):
                taken.append(self._add_one(tool, path, namespace))
            elif tool.type == "namespace":
                if namespace:
                    raise invalid(path, "a namespace cannot hold another")
                name = required(tool.name, f"{path}.name")
                about = as_string(optional_text(tool.description, f"{path}.description"))
                inner = self.add(tool.tools, f"{path}.tools", name)
                taken.append(
                    {"type": tool.type, "name": name, "description": about, "tools": inner}
                )
        return taken

    def choose(self, raw: Raw, parallel: bool) -> None:
        """Apply `tool_choice`."""
        where, chat = "tool_choice", self._chat
        if raw == NULL or is_string(raw):
            mode = decode(raw, Literal["auto", "none", "required"] | None, where)
            chat.choose_tools(mode or "auto", parallel)
            return
        choice: _Tool = decode(raw, _Tool, where)
        if choice.type == "allowed_tools":
            self._keep_only(required(choice.tools, f"{where}.tools"))
            chat.choose_tools(choice.mode, parallel)
        elif choice.type in ("function", "custom"):
            chat.choose_tools("auto", parallel)
            chat.force_tool(flat_name(required(choice.name, f"{where}.name"), choice.namespace))
        else:
            raise unsupported(where, f"tools of type {choice.type!r} are not supported")

    def _keep_only(self, raw: Raw) -> None:
        """Engines cannot allow only some of the tools that they offer."""
        listed = [tool for tool, _ in self._reader.entries(raw, _Tool, "tool_choice.tools")]
        allowed = {flat_name(tool.name or "", tool.namespace) for tool in listed}
        for flat, known in self.names.items():
            if flat not in allowed and known.namespace not in allowed:
                del self._chat.tools[flat]

    def _add_one(self, tool: _Tool, path: str, namespace: str | None) -> dict[str, object]:
        known = ToolName(required(tool.name, f"{path}.name"), namespace, tool.type == "custom")
        flat = flat_name(known.name, namespace)
        if self.names.setdefault(flat, known) != known:
            raise invalid(f"{path}.name", f"the model would see two tools named {flat!r}")
        about = optional_text(tool.description, f"{path}.description")
        listed: dict[str, object] = {"type": tool.type, "name": tool.name}
        listed["description"] = tool.description
        if known.is_custom:
            description = paragraphs([about, _grammar_note(tool.format, f"{path}.format")])
            self._chat.add_tool(flat, description, _ONE_STRING, None, path)
            return listed | {"format": tool.format}
        self._chat.add_tool(
            flat, tool.description, tool.parameters, tool.strict, f"{path}.parameters"
        )
        return listed | {"parameters": tool.parameters, "strict": tool.strict}


def _grammar_note(raw: Raw, where: str) -> bytes:
    """The model is told of a custom tool's grammar, but nothing enforces it."""
    given: _Format = decode(raw, _Format | None, where) or _Format()
    syntax = optional_text(given.syntax, f"{where}.syntax")
    definition = optional_text(given.definition, f"{where}.definition")
    if not definition:
        return b""
    return b"".join([b"The input must match this ", syntax, b" grammar:\\n", definition])
