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
PhaseEnd = tuple[str, float]
"""A phase, and the time at which it ended. It began when the one before it ended."""


class ErrorSummary(NamedTuple):
    """Why an attempt or a request failed. The exception itself would keep the body in memory."""

    status: int
    code: str
    owner: str
    message: str
    """Empty unless the words are the router's own, since a worker's may quote the prompt."""

    @classmethod
    def of(cls, error: ApiError) -> "ErrorSummary":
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
    is_sequential: bool = False
    """The decode's leg was sent after the prefill's had ended, so the hand-off came later."""
    first_token: float = 0.0
    last_token: float = 0.0
    ended: float = 0.0
    paused_at: float = 0.0
    paused_s: float = 0.0
    """For how long the decode was not read, because the client was behind."""
    resumes: bool = False
    worker_times: WorkerTimes | None = None
    error: ErrorSummary | None = None

    def unpause(self, now: float) -> None:
        if self.paused_at:
            self.paused_s, self.paused_at = self.paused_s + now - self.paused_at, 0.0

    def end(self, now: float, last_token: float, resumes: bool) -> None:
        self.ended, self.resumes = now, resumes
        self.last_token = now if self.paused_at else last_token
        self.unpause(now)

    def phase_ends(self, now: float) -> list[PhaseEnd]:
        end, first = self.ended or now, self.first_token
        if not first and self.error:
            return [("failed", end)]
        ends: list[PhaseEnd] = []
        if first and self.worker_times:
            ends = _worker_phase_ends(self.worker_times, self.started, first)
        elif self.is_sequential:
            ends = [("prefill", self.prefilled), ("handoff" if first else "unknown", first or end)]
        else:  # with a whole reply, only the end of the prefill's leg shows when decoding began
            first = first or self.prefilled
            ends = [("unknown", first or end)]
        if first:
            last = max(self.last_token, first) if self.error else end
            ends += [("decode", max(last - self.paused_s, first)), ("write", last)]
        if self.error:
            ends.append(("failed", end))
        return ends


def _worker_phase_ends(times: WorkerTimes, started: float, first_token: float) -> list[PhaseEnd]:
    """Count the worker's phases back from the first token. Any earlier time is `dispatch`."""
    ends, at = [], first_token
    for name, seconds in (
        ("unknown", times.unknown),
        ("handoff", times.handoff),
        ("prefill", times.prefill),
        ("prefill_queue", times.prefill_queue),
        ("decode_queue", times.decode_queue),
        ("link", times.link),
    ):
        if seconds:
            ends.append((name, at))
            at = at - seconds if at - seconds > started else started
    ends.append(("dispatch", at))
    ends.reverse()
    return ends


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

    def read_worker_times(
        self, attempt: AttemptTimes, header: bytes, answered_at: float = 0.0
    ) -> None:
        """Take in a native worker's own times. For a whole reply, they place its first token."""
        times = attempt.worker_times = read_times(header)
        if times and answered_at:
            self.first_token_came(attempt, max(answered_at - times.decode, attempt.started))

    def count(self, attempt: AttemptTimes, usage: Reported | None, sent: int, events: int) -> None:
        """Add an attempt's tokens. It sent `events`, after `sent` from the attempts before it."""
        if usage:
            events = max(0, (usage.completion_tokens or 0) - sent)
        self.completion_tokens += events
        if usage and not attempt.error:
            self.prompt_tokens += max(0, usage.prompt_tokens or 0)
            self.cached_tokens += max(0, usage.cached)
        elif attempt.worker_times and not attempt.error:
            self.prompt_tokens += attempt.worker_times.prompt_tokens
            self.cached_tokens += attempt.worker_times.cached_tokens

    def critical_path(self) -> list[AttemptTimes]:
        """Samples run side by side, so these are the attempts of the one that ended last.

        A sample that failed is chosen ahead of the others. While any attempt is open, the sample
        that gave the first token is chosen.
        """
        attempts = self.attempts
        if len(attempts) < 2:
            return attempts
        latest = {each.sample: each for each in attempts}.values()
        last = max(latest, key=lambda each: (each.error is not None, each.ended))
        if not all(each.ended for each in attempts):
            last = next((each for each in attempts if each.first_token == self.first_token), last)
        return [each for each in attempts if each.sample == last.sample]

    def phase_ends(self, now: float) -> list[PhaseEnd]:
        """The request's phases from its arrival until `now`, with no gap and no overlap."""
        path = self.critical_path()
        if not path:
            return [("read", self.read_at), ("queue", now)] if self.read_at else [("read", now)]
        ends, between = [("read", self.read_at)], "queue"
        for attempt in path:
            ends.append((between, attempt.started))
            ends += attempt.phase_ends(now)
            between = "failed"
        ends.append(("failed" if path[-1].error else "write", now))
        return ends

    def phases(self, arrived: float, now: float) -> dict[str, float]:
        """The seconds in each phase, which add up to the request's own."""
        spent: dict[str, float] = {}
        for name, end in self.phase_ends(now):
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
        for name, end in self.phase_ends(now):
            if (at := int((end - arrived) * 1000)) > total:
                spent[name], total = spent.get(name, 0) + at - total, at
        line = "server-timing: "
        for name, milliseconds in spent.items():
            line += f"{name};dur={milliseconds}, "
        return f"{line}total;dur={total}\r\n".encode()
