"""Chat templates, rendered in a sandbox with the helpers that models' authors expect."""

import json
import threading
from datetime import UTC, datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pdcore.errors import bad_request, describe

MAX_LOOKUPS = 2**21
"""Some templates do work that grows with the square of the number of messages."""
_NO_LIMIT = 2**63
_END_MARK = "PDGATE_END_OF_FINAL_MESSAGE"


class PromptTooLong(Exception):
    """Rendering was stopped at the limit on characters."""


class _Lookups(threading.local):
    left = 0


class _Sandbox(ImmutableSandboxedEnvironment):
    """Counts a template's lookups of keys and attributes, as a measure of its work."""

    lookups = _Lookups()

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._count()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._count()
        return super().getitem(obj, argument)

    def _count(self) -> None:
        self.lookups.left -= 1
        if self.lookups.left < 0:
            _refuse(f"it would take more than {MAX_LOOKUPS} lookups; send fewer messages")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    """A model's Jinja template, which turns a conversation into a prompt."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        # The time is in UTC, since both legs of a hand-off must render the same prompt.
        environment.globals["strftime_now"] = lambda pattern: datetime.now(UTC).strftime(pattern)
        _Sandbox.lookups.left = MAX_LOOKUPS  # Compiling evaluates constant expressions.
        self._template = environment.from_string(source)
        self.source = source
        self._variables = {**special_tokens, "tools": None, "documents": None}

    def render(
        self,
        messages: list[dict[str, Any]],
        variables: dict[str, Any],
        open_reply: bool,
        max_chars: int = _NO_LIMIT,
    ) -> str:
        """The conversation as a prompt. `open_reply` adds the start of the assistant's turn."""
        given = {"messages": messages, "add_generation_prompt": open_reply}
        _Sandbox.lookups.left = MAX_LOOKUPS
        pieces, length = [], 0
        try:
            for piece in self._template.generate(self._variables | variables | given):
                pieces.append(piece)
                if (length := length + len(piece)) > max_chars:
                    break
        except Exception as error:  # A template is a program, and can raise anything.
            reason = str(error)[:1000] if type(error) is jinja2.TemplateError else describe(error)
            message = f"messages: the model's chat template refused them: {reason}"
            raise bad_request(message, "messages") from None
        if length > max_chars:
            raise PromptTooLong
        return "".join(pieces)

    def render_unfinished(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], max_chars: int = _NO_LIMIT
    ) -> str:
        """The conversation up to the last character of its final message."""
        *earlier, final = messages
        marked = final | {"content": f"{final['content']}{_END_MARK} "}
        whole = self.render([*earlier, marked], variables, False, max_chars)
        prompt, mark, rest = whole.rpartition(_END_MARK)
        if not mark:
            message = "continue_final_message: the model's chat template drops the final message"
            raise bad_request(message, "continue_final_message")
        # A template that trimmed the space after the mark would have trimmed the message's too.
        return prompt if rest.startswith(" ") else prompt.rstrip()
