"""Turns a running prefill into a decode, or a decode into a prefill.

Only the hand-off depends on the role. So the worker finishes its open hand-offs, closes its links
and takes up the other end, while the sequences that need no peer keep running. It is never both
ends at once, since on NCCL two workers that send to each other can deadlock.

Like the engine, this does no I/O and takes the time as an argument.
"""

import logging
import math
from typing import Any

from bootstrap.records import Heartbeat, RoleRequest
from pdcore.addresses import Endpoint
from pdcore.errors import ApiError
from workers.engine.jobs import Job, RoomAddress
from workers.engine.sequence import Leg
from workers.handoff import protocol
from workers.planner import Engine

log = logging.getLogger(__name__)

NOTICE_S = 0.5
"""How long the old role's legs are still taken, while routers learn of the change."""
STALE_S = 10.0
"""How long after a change each leg is checked, in case its router has not heard of the change."""


class Roles:
    """A worker's role. Call `check` before each `Engine.submit`, and `tick` after `Engine.tick`."""

    def __init__(self, engine: Engine, url: str) -> None:
        self._engine, self._url = engine, url
        self.next: Leg | None = None
        """The role that a change under way leads to."""
        self.changes = 0
        """How many changes have begun."""
        self.reason = ""
        self._begun_at = self._changed_at = -math.inf

    @property
    def current(self) -> str:
        return self._engine.end.side if self._engine.end else "both"

    def request(self, asked: RoleRequest, now: float) -> None:
        """Begin a change, unless the worker has that role or is taking it. Raises ApiError."""
        if self._engine.draining or self._engine.stopped:
            raise ApiError(503, "draining", f"worker {self._url} is shutting down")
        if asked.role == (self.next or self.current):
            return
        if self._engine.settings.link_port is None:
            why = "a plain worker" if self.current == "both" else "a decode that serves TLS"
            advice = "start it with --disaggregation-mode auto"
            raise ApiError(409, "role_fixed", f"{self._url} is {why}, and keeps its role: {advice}")
        if asked.if_changes not in (None, self.changes):
            count = f"{self.changes} changes of role, not {asked.if_changes}"
            raise ApiError(409, "role_changed", f"{self._url} has begun {count}")
        if self.next:
            raise ApiError(409, "role_changing", f"{self._url} is still {self._progress()}")
        self.next, self.reason, self._begun_at = asked.role, asked.reason, now
        self.changes += 1
        log.info("%s%s", self._progress(), asked.reason and f": {asked.reason}")

    def check(self, job: Job, now: float) -> None:
        """Raises ApiError for a leg of a role that the worker is leaving or has left."""
        if job.room is None:
            return
        if self.next and now >= self._begun_at + NOTICE_S:
            raise self._refusal(f"is {self._progress()}")
        has_just_changed = now < self._changed_at + STALE_S
        is_stale = has_just_changed and self._leg_of(job.room, job.dialled_host) != self.current
        if is_stale or job.role not in ("", self.current):
            raise self._refusal(f"has become a {self.current}")

    def tick(self, now: float) -> bool:
        """Finish a change once the hand-offs have ended or run out of time. True if it did."""
        engine, waited = self._engine, now - self._begun_at
        if not (self.next and engine.end) or engine.draining or engine.stopped or waited < NOTICE_S:
            return False
        if not engine.end.idle and waited < engine.settings.drain_timeout:
            return False
        engine.swap_end(self._refusal(f"has become a {self.next}", engine.end.side), now)
        self.next, self._changed_at = None, now
        log.info("worker %s is now a %s, after %.1f s", self._url, self.current, waited)
        return True

    def farewell(self) -> bytes:
        """The answer to a decode that dials a former prefill. It makes the decode stop dialling."""
        error = self._refusal("has become a decode", "prefill")
        return protocol.encode(0, protocol.Bye(protocol.Fault.of(error)))

    def shown_in(self, beat: Heartbeat) -> Heartbeat:
        """The heartbeat, with the role and any change that is under way.

        A change shows as `starting`, which keeps traffic away in every release. It is not shown as
        `draining`, because a router that takes over from its registry would then stop the worker.
        """
        if not self.changes:
            return beat
        port = self._engine.settings.link_port if self.current == "prefill" else None
        worker = beat.worker.model_copy(update={"role": self.current, "bootstrap_port": port})
        fields: dict[str, Any] = {"role_changes": self.changes, "role_reason": self.reason}
        if self.next and beat.state == "ready":
            fields |= {"state": "starting", "reason": self._progress(), "next_role": self.next}
        return beat.model_copy(update=fields | {"worker": worker})

    def _leg_of(self, room: RoomAddress, dialled_host: str) -> Leg:
        """Both legs have the same body, so the prefill's is the one whose room is at this worker.

        A router names the room's host as it dials the prefill, which may not be as advertised.
        """
        is_own_host = room.host in (Endpoint.parse(self._url).host, dialled_host)
        is_own_port = room.port == self._engine.settings.link_port
        return "prefill" if is_own_host and is_own_port else "decode"

    def _progress(self) -> str:
        return f"changing its role from {self.current} to {self.next}"

    def _refusal(self, state: str, owner: Leg | None = None) -> ApiError:
        """Routers of every release retry a `draining` error elsewhere, and blame no worker."""
        return ApiError(503, "draining", f"worker {self._url} {state}", owner=owner)
