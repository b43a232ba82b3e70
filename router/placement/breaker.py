"""A circuit breaker for one worker or link."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class BreakerRules:
    failures: float = 10
    """This many failures in a row open it. It is infinite when breakers are off."""
    successes: int = 3
    """This many successes in a row close it again."""
    open_s: float = 5.0
    window_s: float = 120.0
    """A failure older than this is forgotten."""


class Breaker:
    """Failures open it for a while. It is then on trial, and one more failure reopens it."""

    __slots__ = (
        *("_failures", "_first_failure", "_owed", "_rules"),
        *("open_until", "succeeded_at", "suspected_at"),
    )

    def __init__(self, rules: BreakerRules) -> None:
        self._rules = rules
        self.reset()

    def reset(self) -> None:
        self.open_until = self.succeeded_at = float("-inf")
        self.suspected_at = float("-inf")
        """When a request last failed here and succeeded nowhere."""
        self._failures, self._first_failure = 0, 0.0
        self._owed = 0  # successes still needed to end the trial

    def is_open(self, now: float) -> bool:
        return now < self.open_until

    def hold_open(self) -> None:
        """It stays open until it is reset."""
        self.open_until = float("inf")

    def trip(self, now: float) -> None:
        self.open_until = now + self._rules.open_s
        self._failures, self._owed = 0, self._rules.successes

    def succeeded(self, now: float) -> None:
        self._failures, self.succeeded_at = 0, now
        if self._owed and not self.is_open(now):
            self._owed -= 1

    def failed(self, now: float) -> None:
        if self.is_open(now):  # this request was sent before it opened
            return
        if not self._failures or now - self._first_failure > self._rules.window_s:
            self._failures, self._first_failure = 0, now
        self._failures += 1
        if self._owed or self._failures >= self._rules.failures:
            self.trip(now)
