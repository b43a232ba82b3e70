"""The parser that splits one answer into reasoning, text and calls as its tokens arrive.

Its state follows from its options, its seed and the text so far. A resume therefore rebuilds it
exactly, by feeding it the same tokens again.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from workers.grammar.spec import Reasoning
from workers.output.calls import Call, CallDelta, CallWriter, Tool
from workers.output.formats import harmony
from workers.output.formats.base import CallFormat
from workers.output.reader import MalformedCall, Reader, Reading


@dataclass(frozen=True, slots=True)
class ParserOptions:
    """What to look for in the answers to one request."""

    reasoning: Reasoning | None = None
    call_format: CallFormat | None = None
    """None if the request offers no tools."""
    tools: Mapping[str, Tool] = field(default_factory=dict)
    single_call: bool = False
    """The answer ends with its first call."""
    enforced: bool = False
    """Whether a grammar constrains the calls. They are then read only where it applies to them."""
    structured: bool = False
    """Whether text follows a grammar. Calls then count only at the start, as text may hold tags."""
    reasoning_as_text: bool = False
    """Reasoning is still found, since calls follow it, but is returned unchanged as text."""
    harmony: bool = False
    """The answer is a series of Harmony's messages, which hold its reasoning, text and calls."""

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that the parser must see, even where they are special tokens."""
        if self.harmony:
            return harmony.Harmony.markers
        reasoning = (self.reasoning.start, self.reasoning.end) if self.reasoning else ()
        return reasoning + (self.call_format.markers if self.call_format else ())


class _Channel:
    """Text on its way out. Trailing whitespace is held, since a marker after it removes it."""

    def __init__(self) -> None:
        self.started = False
        self._ready: list[str] = []
        self._space = ""

    def add(self, text: str) -> None:
        if body := text.rstrip():
            self._ready += self._space, body
            self.started, self._space = True, ""
        self._space += text[len(body) :]

    def add_now(self, text: str = "") -> None:
        self._ready += self._space, text
        self._space = ""

    def drop_space(self) -> None:
        self._space = ""

    def take(self) -> str:
        ready, self._ready = "".join(self._ready), []
        return ready


class _EnoughCalls(Exception):
    """The answer has made the only call that its request allows."""


class Parser:
    """The parser of one answer. `seed` names the answer, and gives its calls their ids."""

    def __init__(self, options: ParserOptions, seed: str) -> None:
        self._options = options
        self._reader = Reader()
        self._reasoning, self._text = _Channel(), _Channel()
        self._writer = CallWriter(options.tools, seed, self._call_ended)
        self._steps = self._read_messages() if options.harmony else self._read_output()
        self.done = False
        """Whether it wants no more text, as after the only call that the request allows."""

    @property
    def calls(self) -> list[Call]:
        """The finished calls. A malformed one is not among them, and is part of the text."""
        return self._writer.finished

    def feed(self, text: str, final: bool = False) -> str:
        """Add the next piece of output. Returns the answer's text that is now certain."""
        self._reader.add(text, final)
        try:
            next(self._steps)
        except (StopIteration, _EnoughCalls):
            self.done = True
        return self._text.take()

    def take(self) -> tuple[str, list[CallDelta]]:
        """The reasoning and the pieces of calls that have become certain since the last time."""
        return self._reasoning.take(), self._writer.take()

    def _read_output(self) -> Reading[None]:
        if self._options.reasoning:
            yield from self._read_reasoning(self._options.reasoning)
        if self._options.call_format:
            yield from self._read_text_and_calls(self._options.call_format)
        if self.calls:
            self._text.drop_space()
        yield from self._reader.until((), self._text.add_now)
        self._text.add_now()

    def _read_reasoning(self, reasoning: Reasoning) -> Reading[None]:
        reader, options = self._reader, self._options
        space = yield from reader.space()
        if not ((yield from reader.accept(reasoning.start)) or reasoning.opened):
            self._text.add(space)
            return
        if not reasoning.opened:
            yield from reader.accept(reasoning.label)
        yield from reader.space()
        emit = self._copy_as_text if options.reasoning_as_text else self._reasoning.add
        ends = [reasoning.end]
        if options.call_format and not options.enforced:
            ends += options.call_format.ends_reasoning
        yield from reader.until(ends, emit)
        for literal in (reasoning.end, "\n", "\n"):
            yield from reader.accept(literal)
        if options.reasoning_as_text:
            self._copy_as_text()

    def _copy_as_text(self, _: str = "") -> None:
        """Pass on all that has been read, markers included."""
        self._text.add_now(self._reader.take_recent())

    def _read_text_and_calls(self, call_format: CallFormat) -> Reading[None]:
        reader, options = self._reader, self._options
        openers = call_format.openers + (() if options.enforced else call_format.loose_openers)
        at_start_only = options.structured or (options.enforced and not call_format.follows_text)
        while True:
            space = yield from reader.space()
            if self._text.started or not self.calls:
                self._text.add(space)
            first = () if self._text.started or options.structured else call_format.first_openers
            if not (yield from reader.sees(*openers, *first)) and (
                at_start_only or not (yield from reader.until(openers, self._text.add))
            ):
                return
            reader.take_recent()
            try:
                yield from call_format.read(reader, self._writer)
            except MalformedCall:
                text = reader.take_recent()
                if not (reader.exhausted and text.strip() in openers):
                    self._text.add(text)

    def _read_messages(self) -> Reading[None]:
        reader = self._reader
        while True:
            reader.take_recent()
            header = yield from harmony.read_header(reader)
            if (yield from reader.at_end()):
                break
            if not header.recipient:
                yield from self._read_body(header.channel)
                continue
            try:
                yield from harmony.read_call(reader, self._writer, header)
            except MalformedCall:
                yield from self._read_body("", reader.take_recent())
        self._text.add_now()

    def _read_body(self, channel: str, begun: str = "") -> Reading[None]:
        """Read the rest of a message that is not a call. Each such message starts a new line."""
        reader, options, out = self._reader, self._options, self._text
        if channel == "analysis":
            yield from reader.space()
            out = self._text if options.reasoning_as_text else self._reasoning
        elif (space := reader.take_recent()).isspace():  # There was no header at all.
            begun = space
        if out.started:
            out.drop_space()
            out.add("\n")
        out.add(begun)
        ends = [harmony.END, harmony.NEXT_MESSAGE]
        if options.enforced:  # The grammar's final message may spell any marker.
            ends = [] if channel == "final" else [harmony.END]
        yield from reader.until(ends, out.add)
        yield from reader.accept(harmony.END)

    def _call_ended(self) -> None:
        self._text.drop_space()
        self._reader.take_recent()
        if self._options.single_call:
            raise _EnoughCalls
