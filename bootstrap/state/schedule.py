"""When each address is next probed."""

import heapq
import math

from bootstrap.state.probe_results import Probe

MIN_GAP_S = 0.1
"""The least time between two probes of one address, however often it is suspected."""
MAX_STARTS = 100
"""The most probes that one tick starts, so that a long list cannot stall the loop."""


class Schedule:
    """At most one probe of an address is under way."""

    def __init__(self) -> None:
        self._due: dict[str, float] = {}
        self._started: dict[str, float] = {}
        self._urgent: set[str] = set()
        self._running: dict[str, Probe] = {}

    def plan(self, worker_id: str, at: float) -> None:
        """Set the next routine probe. This does not delay one that `hurry` asked for."""
        if worker_id not in self._urgent:
            self._due[worker_id] = at

    def hurry(self, worker_id: str, now: float) -> None:
        self._urgent.add(worker_id)
        self._due[worker_id] = max(now, self._started.get(worker_id, -math.inf) + MIN_GAP_S)

    def due(self, now: float) -> list[str]:
        due = [key for key, at in self._due.items() if at <= now and key not in self._running]
        return heapq.nsmallest(MAX_STARTS, due, key=self._due.__getitem__)

    def start(self, probe: Probe) -> None:
        self._running[probe.worker_id], self._started[probe.worker_id] = probe, probe.started
        self._urgent.discard(probe.worker_id)

    def finish(self, probe: Probe) -> bool:
        """False if the address has been forgotten or listed anew since the probe began."""
        if self._running.get(probe.worker_id) is not probe:
            return False
        del self._running[probe.worker_id]
        return True

    def forget(self, worker_id: str) -> None:
        self._due.pop(worker_id, None)
        self._started.pop(worker_id, None)
        self._running.pop(worker_id, None)
        self._urgent.discard(worker_id)
