"""What the table asks of a probe, and what a probe reports."""

from dataclasses import dataclass
from typing import Literal

from bootstrap.records import Heartbeat, Load, Worker
from bootstrap.specs import WorkerSpec

Verdict = Literal[
    "healthy",
    "busy",  # It holds work and answers, but its health check has not finished.
    "unready",  # It refuses work, because it is starting up or shutting down.
    "failing",  # It answers, but its health check fails.
    "silent",  # It did not answer in time, or there is no route to it.
    "refused",  # Nothing listens at the address.
    "follower",  # It is the health stub of a third-party follower.
    "misconfigured",
    "void",  # The fault was the registry's own, so the probe shows nothing.
]


@dataclass(frozen=True, slots=True)
class Probe:
    """Every probe that `Table.tick` returns must be answered by `Table.report`."""

    worker_id: str
    spec: WorkerSpec
    started: float
    timeout: float
    native: bool = False
    """A live native worker is there, so the probe sends the cluster token from the start."""
    drain: bool = False
    """Tell the native worker to drain first."""
    known: Worker | None = None
    """A third-party engine's last description. If this is None, the probe identifies it."""
    refresh: bool = False
    """Identify it again if it is healthy, since it may have changed its role or model."""
    last_answer: float = 0.0
    """When the engine last reported its start time, by its own clock. 0 if that is unknown."""


@dataclass(frozen=True, slots=True)
class ProbeResult:
    """What one probe found."""

    verdict: Verdict
    reason: str = ""
    heartbeat: Heartbeat | None = None
    """A native node's own report, which the table uses in place of the verdict."""
    described: Worker | None = None
    load: Load | None = None
    work_done: float | None = None
    """A figure that changes whenever the engine computes. Only its changes have a meaning."""
    served_names: tuple[str, ...] | None = None
    """The names that the engine lists now, from a probe that did not identify it again."""
    engine_time: float | None = None
    """When the engine reported its start time, by its own clock."""
