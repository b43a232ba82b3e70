"""Which of a cohort's roles is short of workers, and whether that has lasted long enough."""

import math

from bootstrap.records import Role
from bootstrap.roles.cohorts import SIDES, Cohort, Side, other
from bootstrap.roles.usage import CohortUsage

TOLERANCE = 1.1
"""A role is short of workers once it needs this multiple of those that it has."""
LEAST_GAIN = 0.1
"""No move is made for a smaller gain. The gain is how full the short role is now, less how full
the other would be after the move."""

# These times are in windows.
PATIENCE = 1 / 30
"""How long a gain of 1 must last before it is acted on. Half the gain must last 8 times as long,
since chance often gives a small one."""
USUAL_QUEUE = 1 / 10
"""A queue that is some times longer than this shortens the patience as many times, since each
second's delay then makes more requests late."""
LOSS = 1 / 6
"""A role must have had no worker for this long before it is given one."""
NO_RETURN = 2
"""A change is not undone sooner than this, unless a role has lost all its workers."""
QUICK_RETURN = 4
"""If a change is undone within this long after `NO_RETURN` has passed, `NO_RETURN` and `PATIENCE`
double. If it is undone later, they are halved again."""
CALM = 40
"""They are also halved after this long with no change."""
MOST_DOUBLINGS = 4
MOST_HASTE = 10.0


class Shortage:
    """Follows one cohort. It learns of changes from workers' records, whoever made them."""

    def __init__(self, window: float) -> None:
        self.role: Side | None = None
        """The role that should take a worker from the other."""
        self.has_had: set[Side] = set()
        """The roles in which the cohort has had a ready worker."""
        self._window = window
        self._evidence = 0.0
        """A move is due once this reaches 1."""
        self._roles: dict[str, tuple[str, Role]] = {}
        """By worker id: its boot id, and the role that it has or is taking."""
        self._gained: str | None = None
        self._no_return_until = self._calm_since = -math.inf
        self._doublings = 0

    def weigh(self, cohort: Cohort, usage: CohortUsage, seconds: float, now: float) -> None:
        """Take in the last `seconds`. A worker that is changing counts for its next role."""
        self._watch(cohort, now)
        role, gain = _short_role(cohort, usage)
        if role != self.role:
            self.role, self._evidence = role, 0.0
        if role and not cohort.count(role):
            self._evidence += seconds / (LOSS * self._window)
        elif role:
            haste = min(max(1.0, usage.queue_s / (USUAL_QUEUE * self._window)), MOST_HASTE)
            patience = PATIENCE * self._window * 2**self._doublings / haste
            self._evidence += seconds * gain**3 / patience

    def is_due(self, cohort: Cohort, now: float) -> bool:
        if self.role is None or self._evidence < 1:
            return False
        undoes = self._gained == other(self.role) and cohort.count(self.role)
        return not undoes or now >= self._no_return_until

    def _watch(self, cohort: Cohort, now: float) -> None:
        roles = {w.id: (w.boot_id, w.next_role or w.role) for w in cohort.workers}
        for worker_id, (boot_id, role) in roles.items():
            old_boot_id, old_role = self._roles.get(worker_id, (boot_id, role))
            if old_boot_id == boot_id and old_role != role:
                self._note_change(role, now)
        self._roles = roles
        self.has_had.update(side for side in SIDES if cohort.ready(side))
        if self._doublings and now - self._calm_since > CALM * self._window:
            self._doublings, self._calm_since = self._doublings - 1, now

    def _note_change(self, role: str, now: float) -> None:
        if self._gained not in (None, role):
            is_quick = now < self._no_return_until + QUICK_RETURN * self._window
            self._doublings = max(0, min(self._doublings + (1 if is_quick else -1), MOST_DOUBLINGS))
        self._gained, self._evidence, self._calm_since = role, 0.0, now
        self._no_return_until = now + NO_RETURN * self._window * 2**self._doublings


def _short_role(cohort: Cohort, usage: CohortUsage) -> tuple[Side | None, float]:
    """The role, and the gain of a move. The other role never gives up its last worker."""
    for side in SIDES:
        has, kept = cohort.count(side), cohort.count(other(side)) - 1
        if kept < 1:
            continue
        if not has:
            return side, 1.0
        if usage.is_known and usage.needed_soon(side) > TOLERANCE * has:
            gain = usage.fullness(side, has) - usage.must_keep(other(side)) / kept
            if gain >= LEAST_GAIN:
                return side, gain
    return None, 0.0
