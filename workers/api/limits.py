"""Bounds on what one request can cost, each checked before the work that it bounds.

Requests are prepared on threads, but a call into C holds the interpreter's lock until it returns,
and the leader's loop needs that lock for every token and heartbeat. These bounds keep each such
call short, and the memory that it takes in proportion to the body.
"""

from collections.abc import Mapping
from typing import Any

from pdcore.bodies import as_utf8, parse_object
from pdcore.errors import ApiError, bad_request
from workers.grammar.fields import FIELDS, read_grammar
from workers.grammar.limits import MAX_GRAMMAR_BYTES
from workers.grammar.spec import Grammar, refusal

MAX_JSON_VALUES = 2**21
MAX_JSON_PARTS = 2**19
"""Lists, objects and keys, which cost far more than other values."""
MAX_JSON_STRINGS = 2**19
MAX_SLOW_NUMBERS = 2**14
"""Numbers with a point, an exponent or 19 digits, which can be very slow to convert."""
MAX_DIGITS = 100
MAX_DEPTH = 64
"""The nesting of what a chat template is given, which may indent every value by its depth."""
MAX_PROMPT_TOKENS = 2**22
"""The sum over a request's choices, since the engine copies and hashes each choice's prompt."""
MAX_BATCH_CHARS = 2**24
"""The sum over a list of prompts, since text with few tokens takes as long to tokenize."""
MAX_PROMPT_SCORES = 2**21
CHARS_PER_TOKEN = 32
"""Real text has about four, so text with more than this for each token of context cannot fit."""
MIN_TEXT_LIMIT = 2**20

_SLICE_BYTES = 2**18
_SMALL_BYTES = 2**14
_NUMERALS = bytes.maketrans(b"123456789eE", b"000000000..")


def parse_json_object(raw: bytes) -> dict[str, Any]:
    """Parse a JSON object that is within the limits above, or raise ApiError."""
    raw = as_utf8(raw)
    if len(raw) > _SMALL_BYTES:
        _check_counts(raw)
    return parse_object(raw)


def _check_counts(raw: bytes) -> None:
    """Count the punctuation outside strings, one slice at a time."""
    values = parts = slow_numbers = quotes = 0
    escape = b""
    for start in range(0, len(raw), _SLICE_BYTES):
        piece = (escape + raw[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.replace(b'\\"', b"").split(b'"')
        outside = b" ".join(runs[quotes % 2 :: 2]).translate(_NUMERALS)
        quotes += len(runs) - 1
        values += outside.count(b",")
        parts += sum(map(outside.count, (b"[", b"{", b":")))
        slow_numbers += outside.count(b"0.") + outside.count(b"0" * 19)
        for count, limit, what in (
            (values, MAX_JSON_VALUES, "values"),
            (parts, MAX_JSON_PARTS, "lists, objects and keys"),
            (quotes // 2, MAX_JSON_STRINGS, "strings"),
            (slow_numbers, MAX_SLOW_NUMBERS, "numbers with a point, an exponent or 19 digits"),
        ):
            if count > limit:
                raise _too_complex(f"more than {limit} {what}")
        if b"0" * (MAX_DIGITS + 1) in outside:
            raise _too_complex(f"a number of more than {MAX_DIGITS} digits")


def _too_complex(what: str) -> ApiError:
    return bad_request(f"the body's JSON has {what}", code="body_too_complex")


def read_bounded_grammar(fields: Mapping[str, object]) -> Grammar | None:
    """Read a body's structured output. A huge schema is refused before it is written as text."""
    for name in sorted(FIELDS & fields.keys()):
        size, pending = 0, [fields[name]]
        while pending:
            value = pending.pop()
            size += len(value) if isinstance(value, str | list | dict) else 0
            if size > MAX_GRAMMAR_BYTES:
                raise refusal(name, f"it is over the limit of {MAX_GRAMMAR_BYTES} bytes")
            if isinstance(value, list | dict):
                pending += [*value, *value.values()] if isinstance(value, dict) else value
    return read_grammar(fields)


def overflow(param: str, problem: str, limit: int) -> ApiError:
    """The error for a request that does not fit. Clients recognise it by both of its sentences."""
    message = f"{param}: {problem}. This model's maximum context length is {limit} tokens."
    return bad_request(message, param, "context_length_exceeded")


def prompt_overflow(param: str, tokens: int | None, limit: int) -> ApiError:
    """`tokens` is None if the prompt was too long to be worth counting."""
    count = f"more than {limit}" if tokens is None else tokens
    problem = f"{count} tokens leave no room in the maximum context length of {limit} tokens"
    return overflow(param, problem, limit)


def text_limit(context_length: int) -> int:
    """The most characters that one prompt may have."""
    return max(MIN_TEXT_LIMIT, CHARS_PER_TOKEN * context_length)


class TextBudget:
    """Adds up what a chat template is about to be given, so that too much is never rendered."""

    def __init__(self, context_length: int) -> None:
        self._context_length = context_length
        self._left = text_limit(context_length)

    def spend(self, value: object, param: str, depth: int = 0) -> None:
        """Count a JSON value as the characters that it would take with indentation."""
        if depth > MAX_DEPTH:
            raise bad_request(f"{param}: is nested more than {MAX_DEPTH} levels deep", param)
        self._left -= 2 * depth + (len(value) if isinstance(value, str) else 1)
        if self._left < 0:
            raise prompt_overflow(param, None, self._context_length)
        if isinstance(value, dict):
            value = [part for item in value.items() for part in item]
        if isinstance(value, list):
            for part in value:
                self.spend(part, param, depth + 1)
