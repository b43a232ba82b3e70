"""Turns a `Grammar` into llguidance's matchers, and steps them.

A hostile grammar can crash or stall this code, so a leader runs it only in child processes.
"""

import json
from typing import Any, assert_never

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from workers.grammar import spec
from workers.grammar.messages import Tokens

_JSON_OPTIONS = {"whitespace_pattern": r"[ \n\t]{1,32}"}
"""With no bound on whitespace, a model that wants to stop early writes it until `max_tokens`."""
_LIMITS = LLParserLimits(verbose_errors=False)
_MAX_PROBLEM_CHARS = 500
_PLAINER = {
    "NoExtensionBias": "no token can continue the answer",
    ". Enable 'coerce_one_of' option to approximate oneOf with anyOf": (
        " unless a type or a constant string tells the options apart; use anyOf"
    ),
    "<non-verbose/>": "",
}
"""The library's words that would mean nothing to a client, and what is said in their place."""


class GrammarError(Exception):
    """The grammar cannot be enforced. The message is for the client."""

    def __init__(self, problem: str) -> None:
        for words, plainer in _PLAINER.items():
            problem = problem.replace(words, plainer)
        super().__init__(" ".join(problem[:_MAX_PROBLEM_CHARS].split()))


class Compiler:
    """Compiles grammars for one model. Making one takes up to a second."""

    def __init__(self, tokens: Tokens) -> None:
        if not tokens.end_ids:
            raise ValueError("the model has no end token")
        self._tokenizer = LLTokenizer(tokens.tokenizer, tokens.size, tokens.end_ids)
        added = json.loads(tokens.tokenizer).get("added_tokens", [])
        self._added = {token["content"]: token["id"] for token in added}

    def compile(self, grammar: spec.Grammar) -> LLMatcher:
        """A matcher at the start of the output. Raises GrammarError."""
        try:
            source = _Lark(self._added).write(_whole_output(grammar))
        except RecursionError:
            raise GrammarError("it is nested too deeply") from None
        except ValueError as error:
            raise GrammarError(str(error)) from None
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        return matcher


def next_mask(matcher: LLMatcher, tokens: list[int]) -> bytes:
    """Feed `tokens` to a matcher, and return the mask of what may follow. Raises GrammarError."""
    matcher.consume_tokens(tokens)
    mask = matcher.compute_bitmask()
    if matcher.is_error():  # The library reports errors as a state, and raises nothing.
        raise GrammarError(matcher.get_error())
    return mask


def _whole_output(grammar: spec.Grammar) -> spec.Pattern:
    if (reasoning := grammar.reasoning) is None:
        return grammar.answer
    # The output parser drops up to two newlines here. If the answer may have its own, both must be
    # written first. Otherwise the model writes as many as it was trained to.
    least = 2 if _may_start_with_newline(grammar.answer) else 0
    separator = spec.Repeat(spec.Exact("\n"), least, 2)
    thoughts: spec.Pattern = spec.Concat((spec.Until(reasoning.end), separator))
    if not reasoning.opened:
        thoughts = spec.Repeat(spec.Concat((spec.Marker(reasoning.start), thoughts)), most=1)
    return spec.Concat((thoughts, grammar.answer))


def _may_start_with_newline(answer: spec.Pattern) -> bool:
    """For the forms that a client can give. JSON and tool calls never start with one."""
    match answer:
        case spec.Exact(text):
            return text.startswith("\n")
        case spec.OneOf(options):
            return any(map(_may_start_with_newline, options))
    return isinstance(answer, spec.Regex | spec.Ebnf)


class _Lark:
    """Writes a pattern in llguidance's Lark.

    A client's schema, regex or grammar becomes a separate named grammar, so that its text and its
    `$ref`s cannot reach the rules around it.
    """

    def __init__(self, added_tokens: dict[str, int]) -> None:
        self._added = added_tokens
        self._rules = ["TEXT: /(?s:.*)/"]
        self._grammars: list[dict[str, Any]] = []
        self._written: dict[spec.Pattern, str] = {}

    def write(self, pattern: spec.Pattern) -> str:
        start = f"start: {self._expression(pattern)}"
        main = {"lark_grammar": "\n".join([start, *self._rules])}
        return json.dumps({"grammars": [main, *self._grammars]}, allow_nan=False)

    def _expression(self, pattern: spec.Pattern) -> str:
        if pattern not in self._written:
            self._written[pattern] = self._translate(pattern)
        return self._written[pattern]

    def _translate(self, pattern: spec.Pattern) -> str:
        match pattern:
            case spec.Exact(text):
                return _quoted(text)
            case spec.Marker(text):
                return f"<[{self._added[text]}]>" if text in self._added else _quoted(text)
            case spec.Until(marker):
                spelled = self._rule("until", f"TEXT {_quoted(marker)}", "[lazy]")
                if marker not in self._added:
                    return spelled
                return self._rule("until", f"TEXT <[{self._added[marker]}]> | {spelled}")
            case spec.AnyText():
                return "TEXT"
            case spec.Regex(regex):
                return self._grammar(json.loads(grammar_from("regex", regex))["grammars"][0])
            case spec.Ebnf(source):
                return self._grammar({"lark_grammar": grammar_from("ebnf", source)})
            case spec.Json(schema):
                return self._grammar({"json_schema": _with_our_options(schema)})
            case spec.Concat(parts):
                return self._rule("concat", " ".join(map(self._expression, parts)))
            case spec.OneOf(options):
                # An upper-case rule is one lexeme, which can have many more options than a rule.
                exact = all(isinstance(option, spec.Exact) for option in options)
                body = " | ".join(map(self._expression, options))
                return self._rule("CHOICE" if exact else "choice", body)
            case spec.Repeat(part, least, most):
                times = f"{{{least},{'' if most is None else most}}}"
                return self._rule("repeat", self._expression(part) + times)
        assert_never(pattern)

    def _rule(self, kind: str, body: str, options: str = "") -> str:
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _grammar(self, definition: dict[str, Any]) -> str:
        name = f"grammar_{len(self._grammars)}"
        self._grammars.append(definition | {"name": name})
        return f"@{name}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _with_our_options(text: str) -> object:
    """The schema, with our options in place of any `x-guidance`, which could loosen the checks."""
    try:
        schema = json.loads(text)
    except ValueError as error:
        raise ValueError(f"the schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError("the schema must be a JSON object")
    return schema | {"x-guidance": _JSON_OPTIONS}
