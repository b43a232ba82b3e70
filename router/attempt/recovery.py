"""Whether, when and where to try again. Nothing here does I/O or reads a clock."""

from dataclasses import dataclass, replace

from bootstrap.records import Worker
from pdcore.errors import ApiError, Incident
from router.attempt.failures import Failure, Kind, death
from router.placement.placer import Placer
from router.placement.targets import Booking, Link, PlacementRequest, Target

MOST_CRASHES = 2
"""A request that was aboard this many is ended, lest it be their cause."""
MOST_LOSSES = 5
"""The same for native workers that vanish. Their leader reports a rank's crash, so one that says
nothing was most likely killed from outside, and its neighbours often go with it."""
MOST_FREE_MOVES = 32
PRESUMED_S = 5.0
"""A broken connection counts as a crash for this long, by when a probe would have found one."""


@dataclass(frozen=True, slots=True)
class RetryRules:
    attempts: int = 5
    """In all, not counting free moves."""
    first_backoff_s: float = 0.05
    longest_backoff_s: float = 30.0
    multiplier: float = 1.5
    jitter: float = 0.2


class RetryBudget:
    """Keeps retries a fraction of the traffic, so that they cannot swamp a failing cluster."""

    def __init__(self, share: float = 0.2, per_second: float = 10.0, most: float = 200.0) -> None:
        self._share, self._per_second, self._most = share, per_second, most
        self._balance, self._at = most, 0.0

    def earn(self) -> None:
        """Call once for each request."""
        self._balance += self._share

    def spend(self, now: float) -> bool:
        self._balance = min(self._most, self._balance + (now - self._at) * self._per_second)
        self._at = now
        if self._balance < 1:
            return False
        self._balance -= 1
        return True


@dataclass(frozen=True, slots=True)
class _Break:
    """A failure that may turn out to have been a crash with the request aboard."""

    failure: Failure
    seat: Target
    restarts: int
    presumed_until: float

    @property
    def was_crash(self) -> bool:
        return self.seat.worker.state == "dead" or self.seat.restarts != self.restarts


def _request_may_cause(worker: Worker, incident: Incident | None) -> bool:
    """Not where a native worker's process was frozen, cut off, or gone without a word."""
    if worker.dialect != "native":
        return True
    if incident is None:
        return False
    cause = incident.cause
    return cause.kind == "exception" or (cause.kind in ("exit", "stuck") and cause.rank is not None)


class Recovery:
    """One request's failures, and what follows from them.

    After a failed attempt: `failed`, which raises if the request must end; then `place`, at once
    for workers not yet tried, and again after `backoff` for those that were.
    """

    def __init__(self, rules: RetryRules, budget: RetryBudget, placer: Placer) -> None:
        self._rules, self._budget, self._placer = rules, budget, placer
        self._failures: list[Failure] = []
        self._charged = 0
        self._crashed: dict[str, bool] = {}  # by worker: whether a request could be the cause
        self._breaks: list[_Break] = []
        self._gone: set[str] = set()
        self._tried: set[str | Link] = set()

    @property
    def cause(self) -> ApiError:
        """The first cause: a worker's own account of its crash, else the first real failure."""
        first = min(
            self._failures,
            key=lambda f: (not f.error.incident, f.error.code == "peer_left", f.kind == Kind.STALE),
        )
        # The registry may since have learnt why a connection broke.
        for each in self._breaks if first.kind != Kind.FAILED else ():
            worker = each.seat.worker
            if each.failure is first and worker.state == "dead" and worker.incident:
                return death(
                    "prefill" if first.owner == "prefill" else "decode", worker, True
                ).error
        return first.error

    @property
    def distrusts_idle(self) -> bool:
        """Whether the next attempt must use new connections, so that it cannot be stale too."""
        return bool(self._breaks)

    def failed(self, booking: Booking, failure: Failure, now: float, can_repeat: bool) -> None:
        """Raises the client's error, unless there is to be another attempt.

        It moves the owner's breaker, once for each request: one request that fails everywhere
        must not open them. `can_repeat` is false once tokens were sent that nobody can resume from.
        """
        if failure.kind == Kind.FINAL:
            raise failure.error
        self._failures.append(failure)
        tried = len(self._tried)
        self._note(booking, failure, now)
        if is_news := len(self._tried) > tried:
            self._placer.judge(booking, failure, now)
        crashes = self._crashes(now)
        if sum(crashes.values()) >= MOST_CRASHES or len(crashes) >= MOST_LOSSES:
            raise self._suspected(len(crashes))
        if not can_repeat or (self._rules.attempts <= 1 and failure.kind != Kind.STALE):
            raise self.cause
        is_free = (is_news and failure.kind == Kind.LOST) or self._is_free(booking, failure, now)
        if is_free and len(self._failures) - self._charged <= MOST_FREE_MOVES:
            return
        self._charged += 1
        if self._charged >= self._rules.attempts or not self._budget.spend(now):
            raise self.cause

    def place(self, facts: PlacementRequest, now: float, again: bool = False) -> Booking | None:
        """Book the next attempt; with `again`, also on live workers that have failed it."""
        gone = self._gone | {each.seat.worker.id for each in self._breaks if each.was_crash}
        avoid = gone if again else gone | self._tried
        return self._placer.place(replace(facts, avoid=frozenset(avoid)), now)

    def backoff(self, dice: float) -> float:
        """How long to wait before trying the same workers again. `dice` is from 0 to 1."""
        rules = self._rules
        wait = rules.first_backoff_s * rules.multiplier ** min(len(self._failures) - 1, 64)
        return min(wait, rules.longest_backoff_s) * (1 + rules.jitter * (2 * dice - 1))

    def _is_free(self, booking: Booking, failure: Failure, now: float) -> bool:
        """Moving off a worker or link known to be dead or leaving adds no load to the living."""
        if failure.kind in (Kind.CRASHED, Kind.UNREACHABLE, Kind.STALE):
            return True
        if seat := booking.seat_of(failure.owner):
            return not seat.worker.routable or seat.breaker.is_open(now)
        breaker = self._placer.fleet.links.get(link) if (link := booking.link) else None
        return breaker is not None and breaker.is_open(now)

    def _note(self, booking: Booking, failure: Failure, now: float) -> None:
        seat, link = booking.seat_of(failure.owner), booking.link
        # An engine whose core has crashed can still answer 500, before its server exits too.
        may_hide_crash = failure.kind == Kind.FAILED and seat and seat.worker.dialect != "native"
        if seat and (may_hide_crash or failure.kind in (Kind.STALE, Kind.LOST)):
            presumed_s = PRESUMED_S if failure.kind == Kind.LOST else 0
            self._breaks.append(_Break(failure, seat, seat.restarts, now + presumed_s))
        if failure.kind == Kind.STALE or failure.owner == "router":
            return
        if link and (seat is None or failure.error.code == "peer_left"):
            # When both legs are silent either worker may be stuck, not only the link.
            self._tried.update(link if failure.kind == Kind.STALLED else [link])
            return
        worker = (seat or booking.decode).worker
        self._tried.add(worker.id)
        if failure.kind in (Kind.CRASHED, Kind.UNREACHABLE):
            self._gone.add(worker.id)
        if failure.kind == Kind.CRASHED:
            self._crashed[worker.id] = _request_may_cause(worker, failure.error.incident)

    def _crashes(self, now: float) -> dict[str, bool]:
        """As `_crashed`, with the breaks that have proved to be crashes or yet may."""
        broken = [b.seat.worker for b in self._breaks if b.was_crash or now < b.presumed_until]
        return {w.id: _request_may_cause(w, w.incident) for w in broken} | self._crashed

    def _suspected(self, crashes: int) -> ApiError:
        cause = self.cause
        return ApiError(
            500,
            "request_aboard_crashes",
            f"this request was aboard {crashes} workers when they crashed, and was not "
            f"sent to another in case it is the reason. The first crash: {cause.message}",
            owner=cause.owner,
            incident=cause.incident,
            headers={"x-should-retry": "false"},  # OpenAI's clients obey this
        )
