"""Where one request's time went. Only clock readings are kept, and phases are worked out later."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from pdcore.errors import ApiError
from pdcore.timing import WorkerTimes, read_times
from router.request.meter import Reported

PHASES = {
    "read": "Reading the client's body",
    "queue": "Waiting at the router",
    "dispatch": "Reaching the workers, and tokenizing",
    "link": "Joining the two workers",
    "decode_queue": "Waiting for the decode's pages",
    "prefill_queue": "Waiting for a turn to prefill",
    "prefill": "Computing the prompt",
    "handoff": "Moving the last of the KV",
    "unknown": "At workers that do not tell their phases",
    "decode": "Making the answer",
    "write": "Waiting for the client to read",
    "failed": "Lost to failed attempts",
}
Mark = tuple[str, float]
"""A phase, and the time at which it ended. It began when the one before it ended."""


class Setback(NamedTuple):
    """Why an attempt or a request failed. The exception itself would keep the body in memory."""

    status: int
    code: str
    owner: str
    message: str
    """Empty unless the words are the router's own, since a worker's may quote the prompt."""

    @classmethod
    def of(cls, error: ApiError) -> "Setback":
        owner = error.owner or "router"
        is_own = error.status >= 500 and owner == "router" and error.incident is None
        return cls(error.status, error.code, owner, error.message if is_own else "")


@dataclass(slots=True)
class AttemptTimes:
    """One attempt's readings of the clock. Each is 0 until its moment has come."""

    sample: int
    """The attempts at one sample share this number."""
    prefill_url: str
    decode_url: str
    started: float
    prefilled: float = 0.0
    """When the prefill's leg ended."""
    is_in_turn: bool = False
    """The decode's leg was sent only after that, so the prefill's leg held no hand-off."""
    first_token: float = 0.0
    last_token: float = 0.0
    ended: float = 0.0
    paused_at: float = 0.0
    paused_s: float = 0.0
    """For how long the decode was not read, because the client was behind."""
    resumes: bool = False
    told: WorkerTimes | None = None
    setback: Setback | None = None

    def unpause(self, now: float) -> None:
        if self.paused_at:
            self.paused_s, self.paused_at = self.paused_s + now - self.paused_at, 0.0

    def end(self, now: float, last_token: float, resumes: bool) -> None:
        self.ended, self.resumes = now, resumes
        self.last_token = now if self.paused_at else last_token
        self.unpause(now)

    def marks(self, now: float) -> list[Mark]:
        end, first = self.ended or now, self.first_token
        if not first and self.setback:
            return [("failed", end)]
        marks: list[Mark] = []
        if first and self.told:
            marks = _told_marks(self.told, self.started, first)
        elif self.is_in_turn:
            marks = [("prefill", self.prefilled), ("handoff" if first else "unknown", first or end)]
        else:  # with a whole reply, only the end of the prefill's leg shows when decoding began
            first = first or self.prefilled
            marks = [("unknown", first or end)]
        if first:
            last = max(self.last_token, first) if self.setback else end
            marks += [("decode", max(last - self.paused_s, first)), ("write", last)]
        if self.setback:
            marks.append(("failed", end))
        return marks


def _told_marks(told: WorkerTimes, started: float, first_token: float) -> list[Mark]:
    """The worker's phases end at the first token, and what they leave over was spent before."""
    marks, at = [], first_token
    for name, seconds in (
        ("unknown", told.unknown),
        ("handoff", told.handoff),
        ("prefill", told.prefill),
        ("prefill_queue", told.prefill_queue),
        ("decode_queue", told.decode_queue),
        ("link", told.link),
    ):
        if seconds:
            marks.append((name, at))
            at = at - seconds if at - seconds > started else started
    marks.append(("dispatch", at))
    marks.reverse()
    return marks


@dataclass(slots=True)
class Timeline:
    """A request's attempts and tokens."""

    read_at: float = 0.0
    first_token: float = 0.0
    attempts: list[AttemptTimes] = field(default_factory=list)
    """In the order of their starts."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    trace_attempt: Callable[[AttemptTimes], bytes] | None = None
    """With spans on, this starts an attempt's span and gives the header lines for its legs."""

    def first_token_came(self, attempt: AttemptTimes, now: float) -> None:
        attempt.first_token = now
        self.first_token = self.first_token or now

    def hear(self, attempt: AttemptTimes, header: bytes, answered_at: float = 0.0) -> None:
        """Take in a native worker's own times. For a whole reply, they place its first token."""
        told = attempt.told = read_times(header)
        if told and answered_at:
            self.first_token_came(attempt, max(answered_at - told.decode, attempt.started))

    def count(self, attempt: AttemptTimes, usage: Reported | None, sent: int, events: int) -> None:
        """Add an attempt's tokens. It sent `events`, after `sent` from the attempts before it."""
        if usage:
            events = max(0, (usage.completion_tokens or 0) - sent)
        self.completion_tokens += events
        if usage and not attempt.setback:
            self.prompt_tokens += max(0, usage.prompt_tokens or 0)
            self.cached_tokens += max(0, usage.cached)
        elif attempt.told and not attempt.setback:
            self.prompt_tokens += attempt.told.prompt_tokens
            self.cached_tokens += attempt.told.cached_tokens

    def critical_path(self) -> list[AttemptTimes]:
        """Samples run side by side, so these are the attempts of the one that ended last.

        One that failed goes before that. While some are open, it is the one with the first token.
        """
        attempts = self.attempts
        if len(attempts) < 2:
            return attempts
        latest = {each.sample: each for each in attempts}.values()
        last = max(latest, key=lambda each: (each.setback is not None, each.ended))
        if not all(each.ended for each in attempts):
            last = next((each for each in attempts if each.first_token == self.first_token), last)
        return [each for each in attempts if each.sample == last.sample]

    def marks(self, now: float) -> list[Mark]:
        """The request's phases from its arrival until `now`, with no gap and no overlap."""
        path = self.critical_path()
        if not path:
            return [("read", self.read_at), ("queue", now)] if self.read_at else [("read", now)]
        marks, between = [("read", self.read_at)], "queue"
        for attempt in path:
            marks.append((between, attempt.started))
            marks += attempt.marks(now)
            between = "failed"
        marks.append(("failed" if path[-1].setback else "write", now))
        return marks

    def phases(self, arrived: float, now: float) -> dict[str, float]:
        """The seconds in each phase, which add up to the request's own."""
        spent: dict[str, float] = {}
        for name, end in self.marks(now):
            if end > arrived:
                spent[name] = spent.get(name, 0.0) + end - arrived
                arrived = end
        return spent

    def server_timing(self, arrived: float, now: float) -> bytes:
        """The `Server-Timing` header's line, with the phases so far.

        It is in whole milliseconds, since formatting floats would double its cost.
        """
        spent: dict[str, int] = {}
        total = 0
        for name, end in self.marks(now):
            if (at := int((end - arrived) * 1000)) > total:
                spent[name], total = spent.get(name, 0) + at - total, at
        line = "server-timing: "
        for name, milliseconds in spent.items():
            line += f"{name};dur={milliseconds}, "
        return f"{line}total;dur={total}\r\n".encode()
