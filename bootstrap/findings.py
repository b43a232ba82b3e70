"""What the table asks of a probe, and what a probe reports."""

from dataclasses import dataclass
from typing import Literal

from bootstrap.records import Heartbeat, Load, Worker
from bootstrap.specs import WorkerSpec

Verdict = Literal[
    "healthy",
    "busy",  # the check was slow, but the engine shows life
    "unready",  # it answers, and says that it wants no work: starting up or shutting down
    "failing",  # it answers with an error
    "silent",  # no answer in time, or no way there
    "refused",  # nothing listens there
    "follower",  # a third-party health stub
    "misconfigured",
    "void",  # the fault was the prober's own, so nothing was learnt
]


@dataclass(frozen=True, slots=True)
class Probe:
    worker_id: str
    spec: WorkerSpec
    started: float
    timeout: float
    native: bool = False
    known: Worker | None = None
    """What a third-party engine said that it is; None to ask it."""
    refresh: bool = False
    """Ask it again if it is healthy, since it may have changed its role or model."""
    troubled: bool = False
    """The last check was slow or failed."""
    work_done: float | None = None
    """The engine's own count of its work at the last slow check."""


@dataclass(frozen=True, slots=True)
class Finding:
    verdict: Verdict
    reason: str = ""
    heartbeat: Heartbeat | None = None
    """From a native node, which needs no other verdict."""
    described: Worker | None = None
    load: Load | None = None
    start_time: str = ""
    """When the engine's process started, if it says."""
    work_done: float | None = None
