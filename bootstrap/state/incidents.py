"""The latest incidents, one for each end of a worker."""

import logging
from collections import Counter

from pdcore.errors import Incident

log = logging.getLogger(__name__)

MAX_INCIDENTS = 200


class Incidents:
    """A bounded history. `version` rises with each change, which tells the feed to send it."""

    def __init__(self) -> None:
        self.version = 0
        self.counts: Counter[str] = Counter()
        """By kind, since the start."""
        self._kept: dict[tuple[str, str, float], Incident] = {}
        self._inferred: set[tuple[str, str, float]] = set()

    def newest_first(self) -> tuple[Incident, ...]:
        return tuple(reversed(self._kept.values()))

    def record(self, incident: Incident, *, native: bool, inferred: bool = False) -> None:
        """A native worker has one incident for each boot id, so a better report replaces it.

        An `inferred` incident is the registry's guess, and never replaces the worker's own.
        """
        key = (incident.worker, incident.boot_id, 0.0 if native else incident.at)
        old = self._kept.get(key)
        if old == incident or (old and inferred and key not in self._inferred):
            return
        if old and old.cause == incident.cause and old.consequences and not incident.consequences:
            return
        if old is None:
            self.counts[incident.cause.kind] += 1
        if old is None or old.cause != incident.cause:
            log.error("incident: %s", incident)
        self._kept[key] = incident
        if inferred:
            self._inferred.add(key)
        else:
            self._inferred.discard(key)
        if len(self._kept) > MAX_INCIDENTS:
            oldest = next(iter(self._kept))
            del self._kept[oldest]
            self._inferred.discard(oldest)
        self.version += 1
