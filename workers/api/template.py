"""Chat templates, rendered in a sandbox with the helpers that models' authors expect."""

import json
from datetime import UTC, datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pdcore.errors import bad_request, describe

_END_MARK = "PDGATE_END_OF_FINAL_MESSAGE"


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
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        # The time is in UTC, since both legs of a hand-off must render the same prompt.
        environment.globals["strftime_now"] = lambda pattern: datetime.now(UTC).strftime(pattern)
        self._template = environment.from_string(source)
        self._variables = {**special_tokens, "tools": None, "documents": None}

    def render(
        self, messages: list[dict[str, str]], variables: dict[str, Any], open_reply: bool
    ) -> str:
        """The conversation as a prompt. `open_reply` adds the start of the assistant's turn."""
        given = {"messages": messages, "add_generation_prompt": open_reply}
        try:
            return self._template.render(self._variables | variables | given)
        except Exception as error:  # a template is a program, and can raise anything
            reason = str(error)[:1000] if type(error) is jinja2.TemplateError else describe(error)
            message = f"messages: the model's chat template refused them: {reason}"
            raise bad_request(message, "messages") from None

    def render_unfinished(self, messages: list[dict[str, str]], variables: dict[str, Any]) -> str:
        """The conversation up to the last character of its final message."""
        *earlier, final = messages
        marked = final | {"content": f"{final['content']}{_END_MARK} "}
        prompt, mark, rest = self.render([*earlier, marked], variables, False).rpartition(_END_MARK)
        if not mark:
            message = "continue_final_message: the model's chat template drops the final message"
            raise bad_request(message, "continue_final_message")
        # A template that trimmed the space after the mark would have trimmed the message's too.
        return prompt if rest.startswith(" ") else prompt.rstrip()
