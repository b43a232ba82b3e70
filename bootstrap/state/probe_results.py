"""What the table asks of a probe, and what a probe reports."""

from dataclasses import dataclass
from typing import Literal

from bootstrap.records import Heartbeat, Load, Worker
from bootstrap.specs import WorkerSpec

Verdict = Literal[
    "healthy",
    "busy",  # it holds work and shows life, but has not proved that it can finish any
    "unready",  # it answers, and says that it wants no work: starting up or shutting down
    "failing",  # it answers, but its check fails
    "silent",  # no answer in time, or no way there
    "refused",  # nothing listens there
    "follower",  # a third-party health stub
    "misconfigured",
    "void",  # the fault was the prober's own, so nothing was learnt
]


@dataclass(frozen=True, slots=True)
class Probe:
    """Every probe that `Table.tick` returns must be answered by `Table.report`."""

    worker_id: str
    spec: WorkerSpec
    started: float
    timeout: float
    native: bool = False
    """A live native worker is there, so it may be shown the cluster token unasked."""
    drain: bool = False
    """Tell the native worker to drain first."""
    known: Worker | None = None
    """What a third-party engine said that it is; None to ask it."""
    refresh: bool = False
    """Ask it again if it is healthy, since it may have changed its role or model."""


@dataclass(frozen=True, slots=True)
class ProbeResult:
    verdict: Verdict
    reason: str = ""
    heartbeat: Heartbeat | None = None
    """From a native node, which needs no other verdict."""
    described: Worker | None = None
    load: Load | None = None
    work_done: float | None = None
    """Some figure of the engine's that changes whenever it computes."""
