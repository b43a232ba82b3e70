"""gpt-oss: Harmony, in which an answer is a series of messages, each with a header.

    <|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary to=functions.N <|constrain|>json<|message|>{}<|call|>

A message with a recipient is a call. Otherwise the `analysis` channel is reasoning, and the
`commentary` and `final` channels are text. The prompt has the first `<|start|>assistant`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from workers.grammar.spec import (
    AnyText,
    Concat,
    Exact,
    Marker,
    OneOf,
    Pattern,
    Reasoning,
    Repeat,
    Until,
)
from workers.output.calls import CallWriter, Tool
from workers.output.formats.base import CallFormat, arguments_pattern, read_arguments, to_json
from workers.output.reader import Reader, Reading

Json = dict[str, Any]
START, END, CALL = "<|start|>", "<|end|>", "<|call|>"
CHANNEL, CONSTRAIN, MESSAGE = "<|channel|>", "<|constrain|>", "<|message|>"
NEXT_MESSAGE = f"{START}assistant"
ANALYSIS = Reasoning(f"{CHANNEL}analysis{MESSAGE}", END)
EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
"""The model knows only `low`, `medium` and `high`, and its template takes any word."""
_REFUSED_TAGS = (ANALYSIS.start, f"{CHANNEL}final{MESSAGE}")


class Header(NamedTuple):
    channel: str
    recipient: str


class Harmony(CallFormat):
    """A call ends the model's turn, so a grammar allows only one."""

    markers = (START, END, CHANNEL, CONSTRAIN, MESSAGE)
    openers = (CHANNEL,)
    end_markers = (CALL, "<|return|>")
    separator = CALL + NEXT_MESSAGE

    def read(self, reader: Reader, writer: CallWriter) -> Reading[None]:
        yield from read_call(reader, writer, (yield from read_header(reader)))

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        header = f"{CHANNEL}commentary to=functions.{name} {CONSTRAIN}json"
        return f"{header}{MESSAGE}{to_json(arguments)}"

    def after_opener(self, tools: Sequence[Tool], single: bool) -> Pattern:
        """Allow a header's parts only in the model's own order, which is not its template's."""
        rest = Marker(CONSTRAIN), Exact("json"), Marker(MESSAGE)
        calls = (
            Concat((Exact(f"commentary to=functions.{t.name} "), *rest, arguments_pattern(t)))
            for t in tools
        )
        return OneOf(tuple(calls))

    def only_calls(self, tools: Sequence[Tool], single: bool) -> Pattern:
        return Concat((Marker(CHANNEL), self.after_opener(tools, single)))

    def text_and_calls(self, tools: Sequence[Tool], single: bool) -> Pattern:
        ending = OneOf((self.only_calls(tools, single), self.as_answer(AnyText())))
        return Concat((_optional_message("commentary"), ending))

    def as_answer(self, answer: Pattern) -> Pattern:
        json_type = Repeat(Concat((Exact(" "), Marker(CONSTRAIN), Exact("json"))), most=1)
        return Concat((Marker(CHANNEL), Exact("final"), json_type, Marker(MESSAGE), answer))

    def adapt_tools(self, tools: list[Json]) -> list[Json]:
        """The template fails on a function that has no description."""
        return [
            tool | {"function": function | {"description": function.get("description") or ""}}
            for tool in tools
            for function in [tool["function"]]
        ]

    def adapt_history(self, messages: list[Json]) -> list[Json]:
        """The template shows only a leading system message, and one call of each message.

        It names a result after the call just before it, so calls and results must alternate.
        """
        system = "\n\n".join(m["content"] for m in messages if m["role"] == "system")
        adapted = [{"role": "system", "content": system}] if system else []
        unanswered: list[Json] = []
        for message in messages:
            if message["role"] == "tool" and unanswered:
                ids = [call["tool_calls"][0]["id"] for call in unanswered]
                answered = message.get("tool_call_id")
                adapted += unanswered.pop(ids.index(answered) if answered in ids else 0), message
            elif message["role"] != "system":
                adapted += unanswered
                unanswered = _one_for_each_call(message)
                adapted += [] if unanswered else [_without_tags(message)]
        return adapted + unanswered or messages


def after_reasoning(answer: Pattern) -> Pattern:
    """The grammar of a whole output."""
    return Concat((_optional_message("analysis"), answer))


def _optional_message(channel: str) -> Pattern:
    parts = Marker(CHANNEL), Exact(channel), Marker(MESSAGE), Until(END)
    return Repeat(Concat((*parts, Marker(START), Exact("assistant"))), most=1)


def read_header(reader: Reader) -> Reading[Header]:
    """Read a header's parts, which come in any order. If one is broken, the body starts there."""
    channel = recipient = ""
    while True:
        yield from reader.space()
        if (yield from reader.accept(CHANNEL)):
            channel = yield from reader.word()
        elif (yield from reader.accept("to=")):
            recipient = yield from reader.word()
        elif (yield from reader.accept(START)) or (yield from reader.accept(CONSTRAIN)):
            yield from reader.word()
        elif not (recipient and (yield from reader.accept("json"))):
            yield from reader.accept(MESSAGE)
            return Header(channel, "" if recipient == "assistant" else recipient)


def read_call(reader: Reader, writer: CallWriter, header: Header) -> Reading[None]:
    """Read the body of a message that has a recipient, or raise MalformedCall."""
    yield from read_arguments(reader, writer, header.recipient.removeprefix("functions."))
    writer.end()
    yield from reader.space()
    for closer in (CALL, END):
        yield from reader.accept(closer)


def _one_for_each_call(message: Json) -> list[Json]:
    calls = [
        {"role": "assistant", "content": "", "tool_calls": [call]}
        for call in message.get("tool_calls", ())
    ]
    if calls:  # The template takes either text or reasoning here, and shows both alike.
        said = filter(None, (message.get("reasoning_content"), message["content"]))
        calls[0] = _without_tags(calls[0] | {"content": "\n\n".join(said)})
    return calls


def _without_tags(message: Json) -> Json:
    """A malformed call comes back as text, and the template would refuse it on every later turn."""
    content = message["content"]
    for tag in _REFUSED_TAGS if message["role"] == "assistant" else ():
        content = content.replace(tag, " ")
    return message | {"content": content}
