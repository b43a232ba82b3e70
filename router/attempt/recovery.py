"""Whether, when and where to try again. Nothing here does I/O or reads a clock."""

from dataclasses import dataclass, replace

from bootstrap.records import Worker
from pdcore.errors import ApiError, Incident
from router.failures import Failure, Kind, LegRole, death
from router.placement.fit import bound_to_refuse, stand_ins
from router.placement.fleet import Fleet
from router.placement.placer import Placer
from router.placement.requests import Link, Placement, PlacementRequest

MOST_CRASHES = 2
"""A request in flight during this many crashes is not retried, since it may be causing them."""
MOST_LOSSES = 5
"""The same limit for native workers that vanish. It is higher, because a worker that reports no
cause was probably killed from outside, and its neighbours are often killed with it."""
MOST_FREE_MOVES = 32
"""Moving off a dead worker is free, which means that it does not count as an attempt."""
PRESUMED_S = 5.0
"""A broken connection counts as a crash for this long. By then a probe would have found one."""
_ALWAYS_FREE = (Kind.CRASHED, Kind.UNREACHABLE, Kind.STALE, Kind.UNFIT)


@dataclass(frozen=True, slots=True)
class RetryRules:
    attempts: int = 5
    """The number of attempts in all, not counting free moves."""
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
        """Call this once for each request."""
        self._balance += self._share

    def spend(self, now: float) -> bool:
        self._balance = min(self._most, self._balance + (now - self._at) * self._per_second)
        self._at = now
        if self._balance < 1:
            return False
        self._balance -= 1
        return True


def workers_to_probe(
    booking: Placement, failure: Failure, placer: Placer
) -> list[tuple[str, Incident | None]]:
    """The workers that the registry should look at after a failure, each with its incident."""
    if failure.kind in (Kind.FINAL, Kind.BUSY, Kind.UNFIT):
        return []
    blamed = booking.worker_of(failure.owner)
    ids = [blamed] if blamed else [booking.prefill_id, booking.decode_id]
    workers = [placer.fleet.worker(each) for each in ids if each]
    # For a worker that is already dead, the incident may only be the registry's own guess.
    alive = [worker for worker in workers if worker and worker.state != "dead"]
    return [(worker.id, failure.error.incident if blamed else None) for worker in alive]


def reconsider(
    failure: Failure, booking: Placement, model: str, fleet: Fleet, now: float
) -> Failure:
    """A refusal for a worker's own limits is not final if another worker may lack that limit."""
    if failure.lack is None or (pool := fleet.pools.get(model)) is None:
        return failure
    role, lack = failure.lack
    if not (targets := fleet.targets.get(booking.worker_of(role) or "")):
        return failure
    unfit = bound_to_refuse(pool, targets[0], lack, now)
    if all(target.worker.id in unfit for target in stand_ins(pool, targets[0])):
        return failure
    return Failure(Kind.UNFIT, failure.owner, failure.error, failure.lack, frozenset(unfit))


@dataclass(frozen=True, slots=True)
class _PossibleCrash:
    """A failure that may turn out to have been a crash while the request was in flight."""

    failure: Failure
    worker: Worker
    restarts: int
    presumed_until: float


def _request_may_cause(worker: Worker | None, incident: Incident | None) -> bool:
    """A request cannot freeze a native worker's process, cut it off or kill it silently."""
    if worker is None or not worker.capabilities.sends_heartbeats:
        return True
    if incident is None:
        return False
    cause = incident.cause
    return cause.kind == "exception" or (cause.kind in ("exit", "stuck") and cause.rank is not None)


class Recovery:
    """One request's failures, and what follows from them.

    After a failed attempt, call `failed`, which raises if the request must end. Then call `place`
    for workers that have not been tried. If there are none, call it again after `backoff`.
    When the request succeeds or ends, call `settle`.
    """

    def __init__(
        self, rules: RetryRules, budget: RetryBudget, placer: Placer, is_heavy: bool = False
    ) -> None:
        """A heavy request is large enough to freeze a worker, so every crash counts against it."""
        self._most_losses = MOST_CRASHES if is_heavy else MOST_LOSSES
        self._unconfirmed: list[tuple[Placement, Failure]] = []
        self._rules, self._budget, self._placer, self._fleet = rules, budget, placer, placer.fleet
        self._failures: list[Failure] = []
        self._attempts_counted = 0
        self._crashed: dict[str, bool] = {}  # by worker id: whether a request could be the cause
        self._possible_crashes: list[_PossibleCrash] = []
        self._gone: set[str] = set()
        self._tried: set[str | Link] = set()

    @property
    def cause(self) -> ApiError:
        """The first cause: a worker's own account of its crash, or else the first real failure."""
        first = min(
            self._failures,
            key=lambda f: (
                not f.error.incident,
                f.error.code == "peer_left",
                f.kind == Kind.STALE,
                bool(f.unfit),
            ),
        )
        # The registry may since have learnt why a connection broke.
        for each in self._possible_crashes if first.kind != Kind.FAILED else ():
            worker = self._latest(each)
            if each.failure is first and worker.state == "dead" and worker.incident:
                role: LegRole = "prefill" if first.owner == "prefill" else "decode"
                return death(role, worker, aboard=True).error
        return first.error

    @property
    def distrusts_idle(self) -> bool:
        """Whether the next attempt must use new connections, since idle ones may be broken too."""
        return bool(self._possible_crashes)

    def failed(self, booking: Placement, failure: Failure, now: float, can_repeat: bool) -> None:
        """Record a failure. Raises the client's error unless there is to be another attempt.

        `can_repeat` is false once tokens have been sent from which no worker can resume.
        """
        if failure.kind == Kind.FINAL:
            raise failure.error
        self._failures.append(failure)
        tried = len(self._tried)
        self._record(booking, failure, now)
        # A breaker moves once for each request, so that one bad request cannot open it.
        is_first_there = len(self._tried) > tried
        if is_first_there and failure.kind in (Kind.UNREACHABLE, Kind.SILENT):
            self._placer.judge(booking, failure, now)
        elif is_first_there and failure.blames:
            self._unconfirmed.append((booking, failure))
        crashes = self._crashes(now)
        if sum(crashes.values()) >= MOST_CRASHES or len(crashes) >= self._most_losses:
            raise self._suspected_of(len(crashes))
        if not can_repeat or (
            self._rules.attempts <= 1 and failure.kind not in (Kind.STALE, Kind.UNFIT)
        ):
            raise self.cause
        # A worker that is leaving its role did no work, and the router is about to hear of it.
        is_free = failure.kind in _ALWAYS_FREE or failure.error.code == "draining"
        is_free = is_free or (is_first_there and self._is_free(booking, failure, now))
        if is_free and len(self._failures) - self._attempts_counted <= MOST_FREE_MOVES:
            return
        self._attempts_counted += 1
        if self._attempts_counted >= self._rules.attempts:
            raise self.cause
        if not self._budget.spend(now):
            self._unconfirmed = []  # with no second opinion, the request may well be at fault
            raise self.cause

    def settle(self, succeeded: bool, now: float) -> None:
        """Count the failures against their workers, unless the request itself may be the cause.

        A success elsewhere shows that the workers were at fault. A request that failed on several
        workers is probably at fault itself. If it could try only one, that worker is blamed when
        a peer has succeeded since the worker's previous failure.
        """
        unconfirmed, self._unconfirmed = self._unconfirmed, []
        for booking, failure in unconfirmed:
            if succeeded or (len(unconfirmed) == 1 and self._peers_do_better(booking, failure)):
                self._placer.judge(booking, failure, now)
            if not succeeded and (blamed := booking.worker_of(failure.owner)):
                for target in self._fleet.targets.get(blamed, ()):
                    target.breaker.suspected_at = now

    def _peers_do_better(self, booking: Placement, failure: Failure) -> bool:
        blamed = booking.worker_of(failure.owner)
        return blamed is None or self._fleet.has_better_peer(blamed)

    def place(self, request: PlacementRequest, now: float, again: bool = False) -> Placement | None:
        """Book the next attempt. With `again`, live workers that have failed it are candidates."""
        crashed = {each.worker.id for each in self._possible_crashes if self._was_crash(each)}
        gone = self._gone | crashed
        avoid = gone if again else gone | self._tried
        return self._placer.place(replace(request, avoid=frozenset(avoid)), now)

    def backoff(self, dice: float) -> float:
        """How long to wait before trying the same workers again. `dice` is from 0 to 1."""
        rules = self._rules
        wait = rules.first_backoff_s * rules.multiplier ** min(len(self._failures) - 1, 64)
        return min(wait, rules.longest_backoff_s) * (1 + rules.jitter * (2 * dice - 1))

    def _is_free(self, booking: Placement, failure: Failure, now: float) -> bool:
        """Moving off a worker or link that is known to be out adds no load to the others."""
        if failure.kind in (Kind.LOST, Kind.SILENT):
            return True
        blamed = booking.worker_of(failure.owner) or booking.link
        return blamed is not None and self._fleet.is_avoided(blamed, now)

    def _record(self, booking: Placement, failure: Failure, now: float) -> None:
        blamed, link = booking.worker_of(failure.owner), booking.link
        if blamed and (worker := self._fleet.worker(blamed)) and _may_be_crash(failure, worker):
            until = now + (PRESUMED_S if failure.kind == Kind.LOST else 0)
            restarts = self._fleet.restarts(blamed)
            self._possible_crashes.append(_PossibleCrash(failure, worker, restarts, until))
        self._gone |= failure.unfit
        if failure.kind == Kind.STALE or failure.owner == "router" or failure.unfit:
            return
        if (
            link
            and failure.kind != Kind.UNFIT
            and (blamed is None or failure.error.code == "peer_left")
        ):
            # When both legs are silent, either worker may be stuck, and not only the link.
            self._tried.update(link if failure.kind == Kind.STALLED else [link])
            return
        blamed = blamed or booking.decode_id
        self._tried.add(blamed)
        if failure.kind in (Kind.CRASHED, Kind.UNREACHABLE, Kind.UNFIT):
            self._gone.add(blamed)
        if failure.kind == Kind.CRASHED:
            incident = failure.error.incident
            self._crashed[blamed] = _request_may_cause(self._fleet.worker(blamed), incident)

    def _latest(self, each: _PossibleCrash) -> Worker:
        return self._fleet.worker(each.worker.id) or each.worker

    def _was_crash(self, each: _PossibleCrash) -> bool:
        restarted = self._fleet.restarts(each.worker.id) > each.restarts
        return restarted or self._latest(each).state == "dead"

    def _crashes(self, now: float) -> dict[str, bool]:
        """`_crashed`, with the possible crashes that are proved or still presumed."""
        workers = [
            self._latest(each)
            for each in self._possible_crashes
            if self._was_crash(each) or now < each.presumed_until
        ]
        return {w.id: _request_may_cause(w, w.incident) for w in workers} | self._crashed

    def _suspected_of(self, crashes: int) -> ApiError:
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


def _may_be_crash(failure: Failure, worker: Worker) -> bool:
    if failure.kind == Kind.FAILED:
        # An engine whose core has crashed can still answer 500, before its server exits too.
        return not worker.capabilities.sends_heartbeats
    return failure.kind in (Kind.STALE, Kind.LOST)
