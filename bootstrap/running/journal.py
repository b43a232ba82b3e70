"""One log line for each change of a worker's state."""

import logging

from bootstrap.records import Worker

log = logging.getLogger(__name__)


class Journal:
    """Remembers what it last logged for each worker, so that only changes are logged."""

    def __init__(self) -> None:
        self._logged: dict[str, tuple[str, tuple[object, ...]]] = {}

    def note(self, worker_id: str, worker: Worker | None) -> None:
        url, before = self._logged.pop(worker_id, ("", ()))
        if worker is None:
            log.info("worker %s is no longer listed", url)
            return
        # A native worker logs why it is not up. For any other, each new reason gets a line here.
        waiting = worker.state in ("starting", "misconfigured")
        explains = waiting and not worker.capabilities.sends_heartbeats
        self._logged[worker_id] = worker.url, (now := (worker.state, explains and worker.reason))
        if now != before:
            troubled = worker.state in ("suspect", "misconfigured") or worker.incident
            level = logging.WARNING if troubled else logging.INFO
            role = "" if worker.role == "both" else f"{worker.role} "
            why = "" if worker.reason in ("", worker.shown_state) else f": {worker.reason}"
            log.log(level, "%sworker %s is %s%s", role, worker.url, worker.shown_state, why)
