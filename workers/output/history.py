"""Puts tools, earlier calls and their results into a prompt, even if the template knows none."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from pdcore.errors import ApiError
from workers.output.formats.base import CallFormat, to_json
from workers.output.formats.hermes import Hermes

Json = dict[str, Any]
Render = Callable[[list[Json], list[Json] | None], str]
"""Renders messages and tools with a chat template, or raises ApiError."""

_INSTRUCTIONS = """\
You can call these functions, each given with the JSON schema of its arguments:
{tools}

To call one, write exactly this, with the function's name and your arguments:
{example}
You will then be given its result. If you need no function, answer as usual."""


@dataclass(frozen=True, slots=True)
class ToolSupport:
    """A model's call format, and which parts of a tool conversation its template can render."""

    call_format: CallFormat = field(default_factory=Hermes)
    renders_tools: bool = False
    renders_calls: bool = False
    renders_system: bool = True
    takes_objects: bool = True
    """Whether the template takes a call's arguments as an object, and not as JSON text."""

    @classmethod
    def probe(cls, render: Render, call_format: CallFormat | None) -> "ToolSupport":
        """Render samples to find out. With no known format, tools and calls are written as text."""

        def shows(messages: list[Json], tools: list[Json] | None, *words: str) -> bool:
            try:
                prompt = render(messages, tools)
            except ApiError:
                return False
            return all(word in prompt for word in words)

        user = {"role": "user", "content": "Hello"}
        system = shows([{"role": "system", "content": "PROBE"}, user], None, "PROBE")
        if call_format is None:
            return cls(renders_system=system)
        schema = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
        function = {"name": "probe_tool", "description": "A tool", "parameters": schema}
        tools = [{"type": "function", "function": function}]
        called = {"name": "probe_tool", "arguments": {"a": "PROBE_ARGUMENT"}}
        call = {"id": "123456789", "type": "function", "function": called}
        history: list[Json] = [
            user,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "PROBE_RESULT", "tool_call_id": call["id"]},
        ]
        support = cls(call_format, shows([user], tools, "probe_tool"), False, system)
        for objects in (True, False):
            trial = replace(support, renders_calls=True, takes_objects=objects)
            if shows(trial._history(history), tools, "PROBE_ARGUMENT", "PROBE_RESULT"):
                return trial
        return support

    def prepare(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """The messages and tools for the template. What it cannot render is written as text."""
        messages = self._history(messages)
        if self.renders_tools or not tools:
            return messages, self.call_format.adapt_tools(tools)
        return self._with_instructions(messages, tools), []

    def _history(self, messages: list[Json]) -> list[Json]:
        if not self.renders_calls:
            return self._calls_as_text(messages)
        messages = self.call_format.adapt_history(messages)
        return messages if self.takes_objects else [*map(_with_arguments_as_text, messages)]

    def _calls_as_text(self, messages: list[Json]) -> list[Json]:
        """Results become one user message, since many templates want the roles to alternate."""
        turns: list[tuple[Json, list[str]]] = []
        after_result = False
        for given in messages:
            message, parts = dict(given), [given["content"]]
            if calls := message.pop("tool_calls", None):
                parts = [*filter(None, parts), self.call_format.write_history(calls)]
            if is_result := message["role"] == "tool":
                message, parts = {"role": "user"}, ["<tool_response>", *parts, "</tool_response>"]
            if after_result and message["role"] == "user":
                turns[-1][1].extend(parts)
            else:
                turns.append((message, parts))
            after_result = is_result
        return [message | {"content": "\n".join(parts)} for message, parts in turns]

    def _with_instructions(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        instructions = _INSTRUCTIONS.format(
            tools="\n".join(to_json(tool["function"]) for tool in tools),
            example=self.call_format.write("function_name", {"argument_name": "value"}),
        )
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
        if self.renders_system:
            return [{"role": "system", "content": instructions}, *messages]
        return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]


def _with_arguments_as_text(message: Json) -> Json:
    calls = [
        call | {"function": function | {"arguments": to_json(function["arguments"])}}
        for call in message.get("tool_calls", ())
        for function in [call["function"]]
    ]
    return message | {"tool_calls": calls} if calls else message
