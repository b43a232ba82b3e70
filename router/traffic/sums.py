"""Sums of finished requests, which are cheap to add to and can be merged across processes."""

import math
from dataclasses import dataclass, field

from pydantic import BaseModel

from router.traffic.records import Figures, RequestRecord, Spread

OTHERS = "(others)"
"""The tenant under which requests are counted when a table has no room for their own."""
_STEPS = 10
"""A histogram's bounds rise by a factor of e in this many buckets."""
_LEAST_S = 1e-4


@dataclass(slots=True)
class Durations:
    """A histogram with logarithmic buckets, of which only the used ones are stored."""

    counts: dict[int, int] = field(default_factory=dict)
    slowest: float = 0.0

    def add(self, seconds: float) -> None:
        bucket = int(math.log(seconds / _LEAST_S) * _STEPS) if seconds > _LEAST_S else 0
        self.counts[bucket] = self.counts.get(bucket, 0) + 1
        if seconds > self.slowest:
            self.slowest = seconds

    def merge(self, other: "Durations") -> None:
        for bucket, count in other.counts.items():
            self.counts[bucket] = self.counts.get(bucket, 0) + count
        self.slowest = max(self.slowest, other.slowest)

    def spread(self) -> Spread | None:
        if not self.counts:
            return None
        median, p95 = self._quantile(0.5), self._quantile(0.95)
        return Spread(median=median, p95=p95, slowest=round(self.slowest, 4))

    def _quantile(self, share: float) -> float:
        left = share * sum(self.counts.values())
        for bucket in sorted(self.counts):
            if (left := left - self.counts[bucket]) <= 0:
                break
        return round(min(_LEAST_S * math.exp((bucket + 0.5) / _STEPS), self.slowest), 4)


@dataclass(slots=True)
class Sums:
    """Some requests, added up."""

    requests: int = 0
    errors: int = 0
    refusals: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    first_token: Durations = field(default_factory=Durations)
    queue: Durations = field(default_factory=Durations)

    def merge(self, other: "Sums") -> None:
        self.requests += other.requests
        self.errors += other.errors
        self.refusals += other.refusals
        self.prompt_tokens += other.prompt_tokens
        self.cached_tokens += other.cached_tokens
        self.completion_tokens += other.completion_tokens
        self.first_token.merge(other.first_token)
        self.queue.merge(other.queue)

    def figures(self, seconds: float) -> Figures:
        prompt = self.prompt_tokens
        return Figures(
            requests=round(self.requests / seconds, 3),
            errors=round(self.errors / seconds, 3),
            refusals=round(self.refusals / seconds, 3),
            prompt_tokens=round(prompt / seconds, 2),
            completion_tokens=round(self.completion_tokens / seconds, 2),
            cache_hits=round(min(self.cached_tokens / prompt, 1), 4) if prompt else None,
            first_token=self.first_token.spread(),
            queue=self.queue.spread(),
        )


class Summary(BaseModel):
    """The message from a process that serves clients: the requests that ended in about a second."""

    at: float
    """The start of that second, since the Unix epoch."""
    sums: list[tuple[str, str, Sums]]
    """For each model and tenant."""
    notable: list[RequestRecord]
    """Those that failed, were retried or were slow."""
    slowest: list[RequestRecord]
    """For each model and tenant, the longest wait for a first token and the longest request."""
