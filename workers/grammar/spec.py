"""The form that an answer must take, as plain values that name no library and no token id.

A tool-call format builds a `Pattern` from these parts. For example, one or more Hermes calls are:

    call = Concat((Marker("<tool_call>"), Exact("\\n"), Json.of(schema, "tools"), Exact("\\n"),
                   Marker("</tool_call>")))
    Grammar(Concat((call, Repeat(Concat((Exact("\\n"), call))))), "tools")
"""

import json
from typing import Self, Union

import msgspec

from pdcore.errors import ApiError, bad_request
from workers.grammar.limits import MAX_GRAMMAR_BYTES


def refusal(param: str, problem: str) -> ApiError:
    """The 400 for a grammar that cannot be enforced."""
    return bad_request(f"{param}: {problem}", param, "invalid_grammar")


class _Part(msgspec.Struct, frozen=True, tag=True):
    pass


class Exact(_Part, frozen=True):
    """This text."""

    text: str


class Marker(_Part, frozen=True):
    """The tokenizer's added token with this text, or the text itself if it has no such token."""

    text: str


class Until(_Part, frozen=True):
    """Any text, up to and including the first `marker`, as an added token or spelled out."""

    marker: str


class AnyText(_Part, frozen=True):
    """Any text, perhaps empty. Only a `Marker` that is a token, or the end, can follow it."""


class Regex(_Part, frozen=True):
    """Text that matches the whole pattern, in the syntax of Rust's `regex` crate."""

    pattern: str


class Ebnf(_Part, frozen=True):
    """Text that follows a grammar in GBNF or Lark."""

    source: str


class Json(_Part, frozen=True):
    """A JSON value that is valid under a schema, with no whitespace before or after it."""

    schema: str

    @classmethod
    def of(cls, schema: object, param: str) -> Self:
        """Take a schema, parsed or as JSON text. Raises ApiError, which names `param`."""
        try:
            return cls(schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False))
        except (ValueError, RecursionError):
            raise refusal(param, "the schema is nested too deeply, or is not JSON") from None


class Concat(_Part, frozen=True):
    """Each part in turn."""

    parts: tuple["Pattern", ...]


class OneOf(_Part, frozen=True):
    """Any one of the options."""

    options: tuple["Pattern", ...]


class Repeat(_Part, frozen=True):
    """A part, from `least` to `most` times. With `most=1` the part is optional."""

    part: "Pattern"
    least: int = 0
    most: int | None = None


Pattern = Union[Exact, Marker, Until, AnyText, Regex, Ebnf, Json, Concat, OneOf, Repeat]  # noqa: UP007


class Reasoning(msgspec.Struct, frozen=True):
    """The markers around a model's reasoning, which is free text that comes before the answer."""

    start: str
    end: str
    opened: bool = False
    """The prompt has already opened the reasoning. Otherwise the model may open it, or not."""
    label: str = ""
    """A word that follows `start`, and is not part of the reasoning."""


class Grammar(msgspec.Struct, frozen=True):
    """The form of one whole output. Making one raises ApiError if it is too large."""

    answer: Pattern
    param: str
    """The request's field, which errors name."""
    reasoning: Reasoning | None = None

    def __post_init__(self) -> None:
        try:
            size = len(msgspec.msgpack.encode(self.answer))
        except UnicodeEncodeError:
            raise refusal(self.param, "it holds text that is not valid Unicode") from None
        if size > MAX_GRAMMAR_BYTES:
            raise refusal(self.param, f"its {size} bytes are over the limit of {MAX_GRAMMAR_BYTES}")
