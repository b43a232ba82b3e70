"""The latest changes of role, read off workers' records so that every registry has the same."""

from collections import Counter

from bootstrap.records import CHANGING, Role, Worker
from bootstrap.roles.reports import ChangeOutcome, RoleChange

MAX_CHANGES = 20


class History:
    """A bounded list of changes. Call `note` with every new record of a worker."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[Role, ChangeOutcome]] = Counter()
        """By the role that was asked for."""
        self._seen: dict[str, Worker] = {}
        self._open: dict[str, RoleChange] = {}
        self._ended: list[RoleChange] = []

    def newest_first(self) -> tuple[RoleChange, ...]:
        changes = sorted([*self._ended, *self._open.values()], key=lambda change: -change.at)
        return tuple(changes[:MAX_CHANGES])

    def note(self, worker_id: str, worker: Worker | None, wall: float) -> list[RoleChange]:
        """The changes that this record shows to have ended or begun."""
        old, events = self._seen.pop(worker_id, None), []
        if worker and worker.can_change_role:
            self._seen[worker_id] = worker
        if old is None:
            return []
        same = worker if worker and worker.boot_id == old.boot_id else None
        goal = same.next_role if same and same.shown_state == CHANGING else None
        if (change := self._open.get(worker_id)) and change.role != goal:
            has_ended = same is not None and same.role == change.role
            events.append(self._end(self._open.pop(worker_id), "" if has_ended else _fate(same)))
        elif same and same.role != old.role and not change:  # It began and ended between records.
            events.append(self._end(_change(old, same.role, same.role_reason, wall), ""))
        if same and goal and worker_id not in self._open:
            self._open[worker_id] = _change(same, goal, same.role_reason, wall)
            events.append(self._open[worker_id])
        return events

    def fail(self, worker: Worker, role: Role, reason: str, problem: str, at: float) -> RoleChange:
        """Record a failure that no record will explain, such as a refusal."""
        begun = self._open.pop(worker.id, None)
        return self._end(begun or _change(worker, role, reason, at), problem)

    def _end(self, change: RoleChange, problem: str) -> RoleChange:
        outcome: ChangeOutcome = "failed" if problem else "done"
        change = change.model_copy(update={"outcome": outcome, "problem": problem})
        self.counts[change.role, outcome] += 1
        self._ended = [*self._ended[1 - MAX_CHANGES :], change]
        return change


def _change(worker: Worker, role: Role, reason: str, wall: float) -> RoleChange:
    return RoleChange(
        at=wall,
        worker=worker.url,
        model=worker.model,
        old_role=worker.role,
        role=role,
        reason=reason,
    )


def _fate(worker: Worker | None) -> str:
    if worker is None:
        return "it has restarted, or is no longer listed"
    return f"it is {worker.shown_state}" + (worker.reason and f": {worker.reason[:300]}")
