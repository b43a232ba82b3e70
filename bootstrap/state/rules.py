"""The registry's timings and thresholds that an operator may set."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ProbeRules:
    """Times are in seconds. `TableSettings` describes the flag behind each."""

    check_interval: float = 5.0
    """Between probes of a ready third-party worker; infinite to probe only on suspicion."""
    check_timeout: float = 5.0
    failure_threshold: int = 3
    success_threshold: int = 2
    busy_timeout: float = 120.0
    startup_timeout: float = 1800.0
    retry_interval: float = 1.0
    """Between probes of a worker that is not ready."""
    forget_dead: float = 300.0
    max_workers: int = 10_000
