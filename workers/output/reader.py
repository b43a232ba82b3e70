"""Reads text that is still arriving, so that a format can be parsed by straight-line code.

Each reading method is a generator that yields when it needs more text. Call it with `yield from`.
No method decides until it has seen enough, so the result is the same however the text is split.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import msgspec

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

MAX_DEPTH = 128
"""Deeper JSON may exhaust the stack of a parser, ours or the client's."""
_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[^\s<>\[\]{}]*")
_JSON_SCALAR = re.compile(r"[\w.+-]*")
_JSON_BETWEEN_STRINGS = frozenset(' \t\r\n{}[]:,"0123456789.+-Eaeflnrstu')


class MalformedCall(Exception):
    """The text is not the call that it began to be."""


class Reader:
    """The unread part of one output."""

    def __init__(self) -> None:
        self._text = ""
        self._ended = False
        self._recent: list[str] = []

    def add(self, text: str, final: bool) -> None:
        self._text += text
        self._ended = final

    @property
    def exhausted(self) -> bool:
        return self._ended and not self._text

    def take_recent(self) -> str:
        """The text that has been read since this method was last called."""
        recent, self._recent = "".join(self._recent), []
        return recent

    def _read(self, length: int) -> str:
        piece, self._text = self._text[:length], self._text[length:]
        self._recent.append(piece)
        return piece

    def sees(self, *literals: str) -> Reading[bool]:
        """Whether one of the literals comes next. Nothing is read."""
        while not self._text.startswith(literals):
            if self._ended or not any(literal.startswith(self._text) for literal in literals):
                return False
            yield
        return True

    def at_end(self) -> Reading[bool]:
        """Whether the output ends here."""
        while not (self._text or self._ended):
            yield
        return not self._text

    def accept(self, literal: str) -> Reading[bool]:
        """Read the literal if it comes next."""
        if found := (yield from self.sees(literal)):
            self._read(len(literal))
        return found

    def expect(self, literal: str) -> Reading[None]:
        """Read any whitespace and then the literal, or raise MalformedCall."""
        yield from self.space()
        if not (yield from self.accept(literal)):
            raise MalformedCall

    def space(self) -> Reading[str]:
        return self._run(_SPACE)

    def word(self) -> Reading[str]:
        """Read up to the next whitespace or bracket."""
        return self._run(_WORD)

    def _run(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces = []
        while True:
            run = characters.match(self._text)
            pieces.append(self._read(run.end() if run else 0))
            if self._text or self._ended:
                return "".join(pieces)
            yield

    def until(self, markers: Sequence[str], emit: Emit) -> Reading[str | None]:
        """Emit the text before the first marker, which is returned unread. None means the end."""
        initials = {marker[0] for marker in markers}
        while True:
            plain = initials.isdisjoint(self._text)  # This saves the search for most tokens.
            start, marker = (len(self._text), None) if plain else self._find(markers)
            if start:
                emit(self._read(start))
            if marker or self._ended:
                return marker
            yield

    def _find(self, markers: Sequence[str]) -> tuple[int, str | None]:
        """The position of the first marker, or of an unfinished one, or of the text's end."""
        text = self._text
        for start in range(len(text)):
            for marker in markers:
                if text.startswith(marker, start):
                    return start, marker
                if not self._ended and marker.startswith(text[start : start + len(marker)]):
                    return start, None
        return len(text), None

    def json(self, emit: Emit = len) -> Reading[str]:
        """Read one JSON value and return its source, or raise MalformedCall.

        A string, list or object is emitted as it arrives, except for its last character.
        """
        if (yield from self.sees("{", "[", '"')):
            source = yield from self._bracketed(emit)
        else:
            source = yield from self._run(_JSON_SCALAR)
        if not is_json(source):
            raise MalformedCall
        return source

    def _bracketed(self, emit: Emit) -> Reading[str]:
        pieces: list[str] = []
        depth, quoted, escaped = 0, False, False
        while True:
            for at, character in enumerate(self._text):
                # Giving up at once keeps a broken call from swallowing the next one.
                if character < " " if quoted else character not in _JSON_BETWEEN_STRINGS:
                    emit(self._read(at))
                    raise MalformedCall
                if quoted:
                    quoted = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                else:
                    quoted = character == '"'
                    depth += (character in "{[") - (character in "}]")
                if depth > MAX_DEPTH:
                    emit(self._read(at))
                    raise MalformedCall
                if not depth and not quoted:
                    emit(last := self._read(at))
                    return "".join([*pieces, last, self._read(1)])
            pieces.append(self._read(len(self._text)))
            emit(pieces[-1])
            if self._ended:
                raise MalformedCall
            yield


def is_json(source: str) -> bool:
    try:
        msgspec.json.decode(source, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
