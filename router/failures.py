"""The ways in which an attempt can fail, and who owns each failure."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from bootstrap.records import Worker
from pdcore.errors import ApiError, Owner

LegRole = Literal["prefill", "decode"]
Lack = Literal["room", "tools"]
"""What a worker may be short of while its peers are not: context or KV, or a tool parser."""


class Kind(StrEnum):
    FINAL = "final"
    """Another attempt would not help: a bad request, a slow reader, the last deadline."""
    STALE = "stale"
    """An idle connection was closed just as it was reused."""
    BUSY = "busy"
    """The worker is healthy, but accepts no more requests for now."""
    UNREACHABLE = "unreachable"
    """The request never reached the worker."""
    UNFIT = "unfit"
    """This worker cannot serve such a request, but another may."""
    SILENT = "silent"
    """The path from the router to the worker lost every packet."""
    LOST = "lost"
    """The connection broke while the request was in flight. The worker may have died."""
    CRASHED = "crashed"
    """The worker died while the request was in flight."""
    STALLED = "stalled"
    """No token came in time."""
    FAILED = "failed"
    """The worker answered with an error."""


@dataclass(slots=True, eq=False)
class Failure(Exception):
    kind: Kind
    owner: Owner
    error: ApiError
    """What the client is told if no later attempt succeeds."""
    lack: tuple[LegRole, Lack] | None = None
    """For a refusal that may be due to the worker's own limits, who refused and why."""
    unfit: frozenset[str] = frozenset()
    """The ids of all the workers that would refuse for the same reason."""

    def __post_init__(self) -> None:
        self.error.owner = self.owner

    def __str__(self) -> str:
        return self.error.message

    @property
    def blames(self) -> bool:
        """Whether this counts against its owner's breaker."""
        return self.kind not in (Kind.FINAL, Kind.STALE, Kind.BUSY, Kind.UNFIT)

    @property
    def secondhand(self) -> bool:
        """Whether it may only be a consequence, whose cause the other leg will report."""
        return self.owner == "link" or self.error.code == "peer_left"


def failure(kind: Kind, owner: Owner, status: int, code: str, message: str) -> Failure:
    return Failure(kind, owner, ApiError(status, code, message))


def internal_error() -> ApiError:
    """What a client is told of an exception that the router has logged."""
    return ApiError(500, "internal_error", "internal error; see the log", owner="router")


_BREAKS = {
    "unreachable": (Kind.UNREACHABLE, "unreachable"),
    "stale": (Kind.STALE, "connection_lost"),
    "lost": (Kind.LOST, "connection_lost"),
    "silent": (Kind.SILENT, "unreachable"),
    "garbled": (Kind.FAILED, "bad_reply"),
}


def broken_leg(role: LegRole, url: str, broke: str, why: str) -> Failure:
    """The failure of a leg that got no whole reply."""
    if broke not in _BREAKS:
        return failure(Kind.BUSY, "router", 503, "router_failed", f"calling {role} {url}: {why}")
    kind, code = _BREAKS[broke]
    return failure(kind, role, 502, f"{role}_{code}", f"{role} {url}: {why}")


def death(role: LegRole, worker: Worker, aboard: bool) -> Failure:
    """The failure of an attempt whose worker the registry found dead or restarted."""
    why = str(worker.incident.cause) if worker.incident else worker.reason
    news = f"is dead: {why}" if worker.state == "dead" else "was restarted"
    error = ApiError(503, "worker_crashed", f"{role} {worker.url} {news}", incident=worker.incident)
    return Failure(Kind.CRASHED if aboard else Kind.UNREACHABLE, role, error)
