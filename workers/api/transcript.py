"""Turns an answer's tokens into text, holding back partial characters and partial stop strings."""

import codecs
from bisect import bisect_right
from dataclasses import dataclass

from workers.api.vocabulary import Vocabulary
from workers.engine.jobs import FinishReason

Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_HIDDEN = "\ud800"
"""Stands for a character that is matched but not shown. Decoding UTF-8 never produces it."""


@dataclass(frozen=True, slots=True)
class StopRules:
    """When an answer ends, and what of it is shown."""

    max_tokens: int
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    stops: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special: bool = True
    shown_special: frozenset[int] = frozenset()
    """Special tokens that are never skipped, since a parser needs them."""
    stop_special: frozenset[int] = frozenset()
    """Special tokens that occur in a stop string. They are matched even if they are skipped."""


class Transcript:
    """One answer's text. It depends only on the tokens, so a resume can rebuild it from them."""

    def __init__(self, vocabulary: Vocabulary, rules: StopRules) -> None:
        self._vocabulary, self.rules = vocabulary, rules
        self._undecoded = b""
        """The first bytes of a character whose rest is still to come."""
        self._stops = sorted(rules.stops)
        self._held = self._held_shown = ""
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
        hidden = hidden and token not in rules.shown_special
        # A finished grammar makes the engine stop before `min_tokens`.
        if (may_stop or finish == "stop") and token in rules.stop_ids:
            finish, self.matched = "stop", token
            hidden = hidden or not rules.keep_stop
        elif len(self.ids) >= rules.max_tokens:
            finish = "length"
        self.finish = finish
        data = self._undecoded if hidden else self._undecoded + self._vocabulary.piece(token)
        fresh, used = codecs.utf_8_decode(data, "replace", finish is not None)
        self._undecoded = data[used:]
        self._length += len(fresh)
        if not rules.stops:
            return fresh
        unseen = ""
        if hidden and token in rules.stop_special:
            unseen = self._vocabulary.piece(token).decode(errors="replace")
        return self._release(fresh + unseen, fresh + _HIDDEN * len(unseen), may_stop)

    def _release(self, fresh: str, fresh_shown: str, may_stop: bool) -> str:
        text, shown = self._held + fresh, self._held_shown + fresh_shown
        if may_stop and (found := _first_stop(text, len(self._held), self.rules.stops)):
            start, stop = found
            self.finish, self.matched = "stop", stop
            return shown[:start].replace(_HIDDEN, "") + (stop if self.rules.keep_stop else "")
        certain = len(text) if self.finish else _partial_stop_start(text, self._stops)
        self._held, self._held_shown = text[certain:], shown[certain:]
        return shown[:certain].replace(_HIDDEN, "")


def _first_stop(text: str, seen: int, stops: tuple[str, ...]) -> tuple[int, str] | None:
    """The earliest stop string that ends after the first `seen` characters, and its start."""
    starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in stops)
    return min((found for found in starts if found[0] >= 0), default=None)


def _partial_stop_start(text: str, sorted_stops: list[str]) -> int:
    """Where the longest tail starts that could still grow into a stop string.

    The text before it is released, so each character is passed over only once in an answer.
    """
    for start in range(len(text)):
        tail = text[start:]
        at = bisect_right(sorted_stops, tail)
        if at < len(sorted_stops) and sorted_stops[at].startswith(tail):
            return start
    return len(text)
