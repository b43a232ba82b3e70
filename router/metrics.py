"""The router's metrics. They are plain numbers, since the library's take a lock for each update."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from time import monotonic
from typing import Protocol

from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from router.placement.placer import Placer

WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1800)
GAPS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
MOST_MODELS = 1000
_PREFIX = "pdgate_router_"

_HISTOGRAMS = {
    "duration": ("request_duration_seconds", "From a request's arrival to its end."),
    "queue": ("queue_seconds", "Wait for admission."),
    "first_token": ("time_to_first_token_seconds", "From a stream's arrival to its first token."),
    "between_tokens": ("inter_token_seconds", "Time between the events of a stream."),
    "prefill": ("prefill_seconds", "A prefill leg: its queue, its compute and the hand-off."),
}
_COUNTERS = {
    "requests": ("Ended requests. 499 is a client that left.", ("route", "status", "owner")),
    "tokens": ("Tokens by usage; a stream without usage counts its events.", ("kind",)),
    "attempt_failures": ("Failed attempts, whether or not the client noticed.", ("owner", "kind")),
    "retries": ("Attempts after the first.", ()),
    "resumes": ("Streams continued on another worker, from token ids or from text.", ("mode",)),
    "fallbacks": ("Attempts in which a decode prefilled because no prefill could.", ()),
    "handoffs_skipped": ("Attempts sent straight to a decode because the prompt was short.", ()),
}


class _Queue(Protocol):
    running: int

    @property
    def waiting(self) -> int: ...


class _Usage(Protocol):
    prompt_tokens: int | None
    completion_tokens: int | None

    @property
    def cached(self) -> int: ...


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = tuple(map(float, bounds))
        self.counts, self.total = [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(str, self.bounds), "+Inf"], accumulate(self.counts), strict=True))


class Tally:
    """What is counted for one model."""

    def __init__(self, duration_bounds: Sequence[float]) -> None:
        self.duration, self.between_tokens = Histogram(duration_bounds), Histogram(GAPS)
        self.queue, self.first_token, self.prefill = (Histogram(WAITS) for _ in range(3))
        self.counts: defaultdict[tuple[object, ...], int] = defaultdict(int)
        """By a counter's name and its label values."""
        zeros = [("retries",), ("fallbacks",), ("handoffs_skipped",)]  # so that rate() sees a first
        self.counts.update(dict.fromkeys([*zeros, ("resumes", "ids"), ("resumes", "text")], 0))

    def add_usage(self, usage: _Usage) -> None:
        counts = self.counts
        counts["tokens", "prompt"] += usage.prompt_tokens or 0
        counts["tokens", "completion"] += usage.completion_tokens or 0
        counts["tokens", "cached"] += usage.cached


class Metrics(Collector):
    def __init__(self, placer: Placer, admission: _Queue, duration_bounds: Sequence[float]):
        self._placer, self._admission = placer, admission
        self._duration_bounds = sorted(set(duration_bounds)) or WAITS
        self._tallies: dict[str, Tally] = {}

    def tally(self, model: str) -> Tally:
        """Pass only the name of a served model, or "": never a name that a client made up."""
        if (tally := self._tallies.get(model)) is None:
            if len(self._tallies) >= MOST_MODELS:
                del self._tallies[next(iter(self._tallies))]
            tally = self._tallies[model] = Tally(self._duration_bounds)
        return tally

    def collect(self) -> Iterator[Metric]:
        for model in self._placer.fleet.pools:
            self.tally(model)
        for attribute, (name, text) in _HISTOGRAMS.items():
            histograms = HistogramMetricFamily(_PREFIX + name, text, labels=["model"])
            for model, tally in self._tallies.items():
                histogram = getattr(tally, attribute)
                histograms.add_metric([model], histogram.buckets(), histogram.total)
            yield histograms
        counters = {
            name: CounterMetricFamily(_PREFIX + name, text, labels=["model", *labels])
            for name, (text, labels) in _COUNTERS.items()
        }
        for model, tally in self._tallies.items():
            for (counter, *values), count in tally.counts.items():
                counters[str(counter)].add_metric([model, *map(str, values)], count)
        yield from counters.values()
        yield _gauge("requests_in_flight", "Admitted samples.", value=self._admission.running)
        yield _gauge("requests_queued", "Requests that wait.", value=self._admission.waiting)
        yield from self._placement(monotonic())

    def _placement(self, now: float) -> Iterator[Metric]:
        fleet = self._placer.fleet
        ready = _gauge("model_ready", "1 if a request for this model could be placed.", "model")
        for model in fleet.pools:
            ready.add_metric([model], self._placer.can_serve(model, now))
        booked = _gauge("worker_bookings", "Attempts that this router has open.", "worker", "role")
        queued = _gauge("worker_queued_tokens", "Estimated prefill work.", "worker", "role")
        tripped = _gauge("worker_breaker_open", "1 while failures keep it out.", "worker", "role")
        for targets in fleet.targets.values():
            labels = [targets[0].worker.url, targets[0].worker.role]
            booked.add_metric(labels, sum(len(target.bookings) for target in targets))
            queued.add_metric(labels, sum(target.queued for target in targets))
            tripped.add_metric(labels, targets[0].breaker.is_open(now))
        links = _gauge("link_breaker_open", "1 while a pair is avoided.", "prefill", "decode")
        for link, breaker in fleet.links.items():
            links.add_metric(
                [fleet.targets[end][0].worker.url for end in link], breaker.is_open(now)
            )
        yield from (ready, booked, queued, tripped, links)


def _gauge(name: str, text: str, *labels: str, value: float | None = None) -> GaugeMetricFamily:
    return GaugeMetricFamily(_PREFIX + name, text, value, labels or None)
