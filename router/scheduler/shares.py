"""What the scheduler knows about a tenant, and what it owes to low priorities."""

from collections.abc import Collection
from dataclasses import dataclass

PASSED_OVER = 19
"""The highest level gets this many times as much as all the lower levels that wait."""


@dataclass(frozen=True, slots=True)
class Share:
    """A tenant's claim on the workers while requests wait."""

    name: str = ""
    weight: float = 1.0
    """Tenants of one priority get uncached prompt tokens in proportion to this. It is positive."""
    priority: int = 0
    """A higher priority is served first. A request may ask for less than its tenant's."""
    tenant_priority: int | None = None
    """The tenant's configured priority, if the request's may differ from it."""

    @property
    def level(self) -> int:
        """Its priority against other tenants. `priority` orders only one tenant's requests."""
        return self.priority if self.tenant_priority is None else self.tenant_priority


ANYONE = Share()
"""The share of every request that names no tenant."""


class Arrears:
    """What each lower level has earned by being passed over, so that none starves."""

    def __init__(self) -> None:
        self._owed: dict[int, float] = {}

    def covers(self, level: int, amount: int) -> bool:
        return self._owed.get(level, 0.0) >= amount * PASSED_OVER

    def served(self, level: int, amount: int, waiting: Collection[int]) -> None:
        """Record what a level was given. `waiting` are all the levels that have waiters."""
        if len(waiting) < 2:
            return
        if level != max(waiting):
            self._owed[level] = max(0.0, self._owed.get(level, 0.0) - amount * PASSED_OVER)
            return
        for lower in waiting:
            if lower != level:
                self._owed[lower] = self._owed.get(lower, 0.0) + amount / (len(waiting) - 1)

    def forget(self, level: int) -> None:
        """Call this when a level has no waiter left."""
        self._owed.pop(level, None)
