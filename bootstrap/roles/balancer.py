"""Decides the next change of role. It does no I/O, and takes the time as an argument.

Registries do not talk to each other, so three rules keep them from making two changes for one need:

- Each native worker names one registry in its heartbeats, and only one that most name may act.
- A registry that sees a change, whoever made it, waits for its end and gathers evidence afresh.
- The worker to move is chosen by id and never by load, so two registries choose the same one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from bootstrap.records import Demand, RoleRequest, Worker
from bootstrap.roles.advice import Move, advise, reason_for
from bootstrap.roles.cohorts import Cohort, Side, cohorts_of, other
from bootstrap.roles.reports import Advice
from bootstrap.roles.shortage import Shortage
from bootstrap.roles.usage import CohortUsage

Mode = Literal["off", "advise", "on"]

STEPS_PER_WINDOW = 30
REFUSAL_WINDOWS = 10
"""A worker whose change has failed is left alone for this long."""
UNSEEN_S = 10.0
"""How long a change that was asked for may take to show in its worker's record."""


@dataclass(frozen=True, slots=True)
class BalanceRules:
    """`TableSettings` describes the flag behind each."""

    mode: Mode | None = None
    window: float = 30.0

    @property
    def step(self) -> float:
        """The seconds between calls of `Balancer.step`."""
        return self.window / STEPS_PER_WINDOW

    @property
    def acts(self) -> bool:
        return self.mode in (None, "on")

    def may_move(self, worker: Worker) -> bool:
        """A native worker must be `auto`. An SGLang worker is moved only in the mode `on`."""
        is_allowed = worker.auto_role if worker.capabilities.sends_heartbeats else self.mode == "on"
        return self.acts and worker.can_change_role and is_allowed


class Change(NamedTuple):
    """A request that the caller is to deliver. If that fails, it calls `Balancer.refused`."""

    worker: Worker
    request: RoleRequest


class Balancer:
    """Call `step` every `rules.step` seconds. `own_id` is the id that heartbeats may name."""

    def __init__(self, rules: BalanceRules, own_id: str = "") -> None:
        self.rules, self.own_id = rules, own_id
        self.advice: tuple[Advice, ...] = ()
        self._watched: dict[object, tuple[CohortUsage, Shortage]] = {}
        self._refused_until: dict[str, float] = {}
        self._unseen: dict[str, tuple[Worker, float]] = {}
        """By model: a worker as it was when it was asked to change, and when that was."""
        self._stepped_at: float | None = None

    def step(
        self, workers: Mapping[str, Worker], demands: Sequence[Demand], now: float
    ) -> list[Change]:
        """The changes to begin now, at most one for each model. Each router gives a demand."""
        if self.rules.mode == "off":
            return []
        self._forget(workers, now)
        models = list(cohorts_of(workers.values()))
        self._measure(models, demands, now)
        starting = [w for w in workers.values() if w.state == "starting" and not w.next_role]
        changes, advice = [], []
        for cohorts in models:
            model, serving = cohorts[0].model, [each for each in cohorts if each.active]
            is_changing = any(cohort.changing() for cohort in cohorts)
            for cohort in serving or cohorts[:1]:  # An old rollout's dead workers need no advice.
                usage, shortage = self._watched[cohort.key]
                worker, move = self._plan(cohort, shortage, starting, now)
                advice.append(advise(cohort, usage, move))
                is_free = not is_changing and model not in self._unseen
                if is_free and worker and move and move.is_due:
                    role, reason = move.role, reason_for(cohort, usage, move.role)
                    request = RoleRequest(role=role, if_changes=worker.role_changes, reason=reason)
                    changes.append(Change(worker, request))
                    self._unseen[model] = worker, now
        self.advice = tuple(advice)
        return changes

    def refused(self, change: Change, now: float) -> None:
        self._refused_until[change.worker.id] = now + REFUSAL_WINDOWS * self.rules.window

    def _forget(self, workers: Mapping[str, Worker], now: float) -> None:
        self._refused_until = {key: at for key, at in self._refused_until.items() if at > now}
        for model, (before, asked_at) in list(self._unseen.items()):
            worker = workers.get(before.id)
            shows = worker is None or not worker.routable or worker.role != before.role
            if shows or now - asked_at > UNSEEN_S:
                del self._unseen[model]

    def _measure(self, models: list[list[Cohort]], demands: Sequence[Demand], now: float) -> None:
        last, self._stepped_at = self._stepped_at, now
        window, step = self.rules.window, self.rules.step
        # After a stall, one sample must not count for all the time that has passed.
        seconds = min(now - last, 3 * step) if last is not None and now > last else step
        old, self._watched = self._watched, {}
        for cohorts in models:
            own = [demand[cohorts[0].model] for demand in demands if cohorts[0].model in demand]
            size = max(1, sum(len(cohort.active) for cohort in cohorts))
            for cohort in cohorts:
                usage, shortage = old.get(cohort.key) or (CohortUsage(window), Shortage(window))
                self._watched[cohort.key] = usage, shortage
                usage.add(cohort, own, len(cohort.active) / size, seconds)
                shortage.weigh(cohort, usage, seconds, now)

    def _plan(
        self, cohort: Cohort, shortage: Shortage, starting: Sequence[Worker], now: float
    ) -> tuple[Worker | None, Move | None]:
        """The move that would help, with the worker for it unless something stands in the way."""
        if (role := shortage.role) is None or cohort.changing():
            return None, None
        is_due, donors = shortage.is_due(cohort, now), cohort.ready(other(role))
        allowed = [worker for worker in donors if self.rules.may_move(worker)]
        willing = [worker for worker in allowed if worker.id not in self._refused_until]
        is_awaited = any(w.role == role and w.model in ("", cohort.model) for w in starting)
        votes = [worker.balancer for worker in cohort.active if worker.balancer]
        if is_awaited and role not in shortage.has_had:
            return None, Move(role, is_due, f"A {role} is starting, so none is moved.")
        if not allowed:
            return None, Move(role, is_due, _by_hand(donors, role), is_manual=True)
        if votes and 2 * votes.count(self.own_id) <= len(votes):
            return None, Move(role, is_due, "Another registry makes the changes.")
        if any(worker.state == "suspect" for worker in cohort.workers):
            return None, Move(role, is_due, "None is moved while a worker's heartbeat is late.")
        if not willing:
            failed = "Those that may be moved have lately failed to change."
            return None, Move(role, is_due, failed, is_manual=True)
        return willing[0], Move(role, is_due)


def _by_hand(donors: Sequence[Worker], role: Side) -> str:
    if able := next((worker for worker in donors if worker.can_change_role), None):
        return f"To do that, run: pdgate role {able.id} {role}"
    return "None of them can change while it runs, so restart one in that role."
