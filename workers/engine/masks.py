"""Keeps each running sequence that has a grammar supplied with the mask for its next token.

A mask depends only on the grammar and the output so far. So a prefill leg, a decode leg, a
preempted sequence and a resumed one all get theirs in the same way, and nothing is handed over.
"""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from pdcore.errors import ApiError
from workers.engine.sequence import Sequence, Stage
from workers.grammar.spec import Grammar

WAIT_SHARE, LEAST_WAIT_S, LONGEST_WAIT_S = 0.25, 0.005, 0.025
"""A batch waits for masks for this share of a step, within these bounds.

Otherwise a sequence would miss the batch after each of its tokens, and run at half speed.
"""
SLOW_S = 0.05
"""No batch waits for a sequence whose last mask took longer than this."""


class MaskSource(Protocol):
    """Computes masks elsewhere. No call blocks, and none calls back into the engine."""

    def advance(self, key: int, grammar: Grammar, tokens: list[int]) -> None:
        """Add tokens to an output, which starts empty, and ask for the mask that follows them."""

    def release(self, key: int) -> None:
        """Forget an output."""

    def flush(self) -> None:
        """Start computing the masks that have been asked for."""


@dataclass(slots=True)
class _Cursor:
    """How far the source has followed one sequence."""

    key: int
    sent: int
    """How many of `Sequence.tokens` need not be sent to the source again."""
    asked_at: float | None = None
    """When the mask that is still to come was asked for."""
    slow: bool = False


class Masks:
    """Asks for masks, and gives them to their sequences."""

    def __init__(self) -> None:
        self.source: MaskSource | None = None
        """This must be set before a job with a grammar is submitted."""
        self._cursors: dict[Sequence, _Cursor] = {}
        self._sequences: dict[int, Sequence] = {}
        self._keys = itertools.count()
        self._wait_began: float | None = None
        """When the first mask was asked for since the last batch ended."""

    def follow(self, sequence: Sequence) -> None:
        """Start supplying masks to a sequence that has just been given pages."""
        if sequence.job.grammar and sequence not in self._cursors:
            cursor = self._cursors[sequence] = _Cursor(next(self._keys), len(sequence.job.prompt))
            self._sequences[cursor.key] = sequence

    def ask(self, holding: Collection[Sequence], now: float) -> None:
        """Ask for every missing mask. Only sequences that hold pages keep a matcher."""
        if not (self._cursors and self.source):
            return
        for sequence, cursor in list(self._cursors.items()):
            if sequence not in holding:
                del self._cursors[sequence], self._sequences[cursor.key]
                self.source.release(cursor.key)
            elif sequence.job.grammar and sequence.mask is None and cursor.asked_at is None:
                tokens = sequence.tokens[cursor.sent :]
                cursor.sent, cursor.asked_at = len(sequence.tokens), now
                if self._wait_began is None and sequence.stage is Stage.COMPUTING:
                    self._wait_began = now
                self.source.advance(cursor.key, sequence.job.grammar, tokens)
        self.source.flush()

    def received(self, key: int, result: bytes | ApiError, now: float) -> Sequence | None:
        """Take a mask, or an error at any time. Returns its sequence, unless that was dropped."""
        if (sequence := self._sequences.get(key)) is None or isinstance(result, ApiError):
            return sequence
        cursor = self._cursors[sequence]
        assert cursor.asked_at is not None
        cursor.slow, cursor.asked_at = now - cursor.asked_at > SLOW_S, None
        # A decode leg's first token can arrive from the prefill before the mask for it does.
        if cursor.sent == len(sequence.tokens):
            sequence.mask = result
        return sequence

    def batch_ended(self) -> None:
        """Allow one more wait. Masks that are asked for during a wait never extend it."""
        self._wait_began = None

    def hold_until(self, step_s: float) -> float:
        """The time before which no batch should be made, given how long the last one took."""
        if self._wait_began is not None:
            for sequence, cursor in self._cursors.items():
                due = cursor.asked_at is not None and cursor.asked_at >= self._wait_began
                if due and not cursor.slow and sequence.stage is Stage.COMPUTING:
                    wait = min(max(WAIT_SHARE * step_s, LEAST_WAIT_S), LONGEST_WAIT_S)
                    return self._wait_began + wait
        return -math.inf
