"""Turns an answer's tokens into text, holding back partial characters and partial stop strings."""

import codecs
from dataclasses import dataclass

from workers.api.vocabulary import Vocabulary
from workers.engine.jobs import FinishReason

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(frozen=True, slots=True)
class StopRules:
    """When an answer ends, and what of it is shown."""

    max_tokens: int
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    stops: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special: bool = True


class Transcript:
    """One answer's text. It depends only on the tokens, so a resume can rebuild it from them."""

    def __init__(self, vocabulary: Vocabulary, rules: StopRules) -> None:
        self._vocabulary, self.rules = vocabulary, rules
        self._decoder = Utf8Decoder("replace")
        self._held = ""
        self._length = 0
        self.ids: list[int] = []
        self.offsets: list[int] = []
        """How many characters came before each token."""
        self.finish: FinishReason | None = None if rules.max_tokens else "length"
        self.matched: str | int | None = None
        """The stop string or stop token that ended it."""

    def add(self, token: int, finish: FinishReason | None = None) -> str:
        """Add a token, with the engine's finish reason if any. Returns the text to send."""
        rules = self.rules
        self.ids.append(token)
        self.offsets.append(self._length)
        may_stop = len(self.ids) > rules.min_tokens
        hidden = rules.skip_special and token in self._vocabulary.special
        if may_stop and token in rules.stop_ids:
            finish, self.matched = "stop", token
            hidden = hidden or not rules.keep_stop
        elif len(self.ids) >= rules.max_tokens:
            finish = "length"
        self.finish = finish
        piece = b"" if hidden else self._vocabulary.piece(token)
        fresh = self._decoder.decode(piece, final=finish is not None)
        self._length += len(fresh)
        return self._release(fresh, may_stop) if rules.stops else fresh

    def _release(self, fresh: str, may_stop: bool) -> str:
        text, stops = self._held + fresh, self.rules.stops
        if may_stop and (found := _first_stop(text, len(self._held), stops)):
            start, stop = found
            self.finish, self.matched = "stop", stop
            return text[: start + len(stop) if self.rules.keep_stop else start]
        certain = len(text) if self.finish else _partial_stop_start(text, stops)
        self._held = text[certain:]
        return text[:certain]


def _first_stop(text: str, seen: int, stops: tuple[str, ...]) -> tuple[int, str] | None:
    """The earliest stop string that ends after the first `seen` characters, and its start."""
    starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in stops)
    return min((found for found in starts if found[0] >= 0), default=None)


def _partial_stop_start(text: str, stops: tuple[str, ...]) -> int:
    """Where the longest tail starts that could still grow into a stop string."""
    earliest = len(text)
    for stop in stops:
        start = text.find(stop[0], max(0, len(text) - len(stop) + 1), earliest)
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1, earliest)
        earliest = earliest if start < 0 else start
    return earliest
