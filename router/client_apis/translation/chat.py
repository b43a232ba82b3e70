"""The chat request that a translation builds."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

from router.client_apis.translation.conversation import Conversation
from router.client_apis.translation.reading import NULL, Name, Reader, invalid, json_object
from router.request.bodies import Body, Route

TokenLimit = Annotated[int, Meta(ge=1, le=2**31 - 1)]

_Whole = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
_SHARED_OPTIONS: dict[str, Any] = {
    "model": Name,
    "temperature": Annotated[float, Meta(ge=0)],
    "top_p": Annotated[float, Meta(ge=0, le=1)],
    # Engines add the rest to chat. Clients send them as an SDK's `extra_body`.
    "top_k": _Whole,
    "min_p": float,
    "seed": _Whole,
    "presence_penalty": float,
    "frequency_penalty": float,
    "repetition_penalty": float,
    "ignore_eos": bool,
    "priority": _Whole,
    "cache_salt": Name,
    "chat_template_kwargs": dict[str, Raw],
}
_NO_PARAMETERS = Raw(b'{"type":"object","properties":{}}')
_PROMPT_OPTIONS = (
    *("model", "reasoning_effort", "chat_template_kwargs"),
    *("continue_final_message", "add_generation_prompt"),
)
_is_object = msgspec.json.Decoder(msgspec.defstruct("AnyObject", [])).decode


def is_json_object(text: str) -> bool:
    try:
        _is_object(text)
    except (ValueError, RecursionError):
        return False
    return True


def as_json_object(arguments: str) -> str:
    """A call's arguments as a JSON object, even if the model wrote something else.

    Engines refuse a conversation that holds any other arguments, and Messages cannot carry them.
    Wrapped, they fail the tool's own check, and the model gets to try again.
    """
    if is_json_object(arguments):
        return arguments
    if not arguments.strip():
        return "{}"
    return msgspec.json.encode({"invalid_json": arguments}).decode()


class ChatRequest:
    """Collects a conversation, tools and options. It starts with those that need no renaming."""

    def __init__(self, reader: Reader) -> None:
        self.conversation = Conversation()
        self.tools: dict[str, dict[str, Any]] = {}
        self.options: dict[str, Any] = {}
        for name, kind in _SHARED_OPTIONS.items():
            if (value := reader.option(name, kind, None)) is not None:
                self.options[name] = value

    def add_tool(
        self, name: str, description: Raw, parameters: Raw, strict: bool | None, where: str
    ) -> None:
        """`where` is the path of the parameters. A tool that is defined again keeps its place."""
        function: dict[str, Any] = {"name": name}
        if description != NULL:
            function["description"] = description
        is_given = parameters != NULL
        function["parameters"] = json_object(parameters, where) if is_given else _NO_PARAMETERS
        if strict:
            function["strict"] = True
        self.tools[name] = {"type": "function", "function": function}

    def choose_tools(self, mode: str, parallel: bool) -> None:
        """`mode` is auto, none or required. Engines refuse these options if there is no tool."""
        if not self.tools and mode == "required":
            raise invalid("tool_choice", "a call is required, but no tool can be offered")
        if self.tools and mode != "auto":
            self.options["tool_choice"] = mode
        if self.tools and not parallel:
            self.options["parallel_tool_calls"] = False

    def force_tool(self, name: str) -> None:
        if name not in self.tools:
            raise invalid("tool_choice", f"{name!r} is not among the tools that can be offered")
        self.options["tool_choice"] = {"type": "function", "function": {"name": name}}

    def require_schema(self, name: str, schema: Raw, **more: object) -> None:
        described = {"name": name, "schema": schema, **more}
        self.options["response_format"] = {"type": "json_schema", "json_schema": described}

    def body(self, stream: bool, messages_field: str) -> Body:
        fields = self._prompt(messages_field) | self.options
        if stream:
            fields |= {"stream": True, "stream_options": {"include_usage": True}}
        return _as_body(Route.CHAT, fields)

    def body_to_count(self, messages_field: str) -> Body:
        """Only what shapes the prompt, for a worker's /tokenize."""
        options = {name: self.options[name] for name in _PROMPT_OPTIONS if name in self.options}
        return _as_body(Route.TOKENIZE, self._prompt(messages_field) | options)

    def _prompt(self, messages_field: str) -> dict[str, Any]:
        if not (messages := self.conversation.messages()):
            raise invalid(messages_field, "must hold at least one message")
        tools = {"tools": list(self.tools.values())} if self.tools else {}
        return {"messages": messages, **tools}


def _as_body(route: Route, fields: dict[str, Any]) -> Body:
    encoded = {name: Raw(msgspec.json.encode(value)) for name, value in fields.items()}
    return Body(route, encoded)
