"""What the scheduler knows about a tenant."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Share:
    """A tenant's claim on the workers while requests wait."""

    name: str = ""
    weight: float = 1.0
    """Tenants of one priority get uncached prompt tokens in proportion to this. It is positive."""
    priority: int = 0
    """A higher priority is served first."""


ANYONE = Share()
"""The share of every request that names no tenant."""
