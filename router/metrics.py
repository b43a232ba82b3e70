"""The router's metrics. They are plain numbers, since the library's take a lock for each update."""

import operator
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, product
from time import monotonic
from typing import Protocol

from msgspec import Struct
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from bootstrap.records import Worker
from bootstrap.state.serving import models_of
from router.failures import Kind
from router.placement.placer import Placer

WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1800)
GAPS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
MOST_MODELS = 1000
_PREFIX = "pdgate_router_"

_HISTOGRAMS = {
    "duration": ("request_duration_seconds", "From a request's arrival to its end."),
    "queue": ("queue_seconds", "Wait for admission."),
    "held": ("held_seconds", "Wait for a prefill to have room, of the requests that had one."),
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


_SERVER_ERRORS = (
    *((status, "router") for status in (429, 500, 503)),
    *product((500, 502, 503, 504), ("prefill", "decode", "link")),
)
_START_AT_ZERO = (
    *[
        ("retries",),
        ("fallbacks",),
        ("handoffs_skipped",),
        ("resumes", "ids"),
        ("resumes", "text"),
        ("resumes", "rethink"),
    ],
    *product(["tokens"], ("prompt", "completion", "cached")),
    *product(
        ["attempt_failures"],
        ("prefill", "decode", "link"),
        [k.value for k in Kind if k != Kind.UNFIT],
    ),
)
"""Prometheus's rate() misses a series' first increase unless it has seen the series at zero."""


class _Queue(Protocol):
    @property
    def running(self) -> int: ...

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


class Counts(Struct, array_like=True):
    """What a tally has counted since it was last emptied, in a form that can be sent."""

    counters: list[tuple[tuple[str | int, ...], int]]
    histograms: dict[str, tuple[list[int], float]]


class Tally:
    """What is counted for one model."""

    def __init__(self, duration_bounds: Sequence[float], routes: Sequence[str] = ()) -> None:
        self.duration, self.between_tokens = Histogram(duration_bounds), Histogram(GAPS)
        self.queue, self.first_token, self.prefill = (Histogram(WAITS) for _ in range(3))
        self.held = Histogram(WAITS)
        self.counts: defaultdict[tuple[str | int, ...], int] = defaultdict(int)
        """By a counter's name and its label values."""
        self.counts.update(dict.fromkeys(_START_AT_ZERO, 0))
        self.counts.update({("requests", r, *error): 0 for r in routes for error in _SERVER_ERRORS})

    def add_usage(self, usage: _Usage, already_counted: int = 0) -> None:
        """`already_counted` is the number of tokens that earlier attempts added as they failed."""
        counts = self.counts
        counts["tokens", "prompt"] += usage.prompt_tokens or 0
        counts["tokens", "completion"] += max(0, (usage.completion_tokens or 0) - already_counted)
        counts["tokens", "cached"] += usage.cached

    def take(self) -> Counts | None:
        """Empty it in place, since open requests refer to its parts. None if it was empty."""
        counters = [(key, count) for key, count in self.counts.items() if count]
        self.counts.clear()
        histograms = {}
        for name in _HISTOGRAMS:
            histogram: Histogram = getattr(self, name)
            if any(histogram.counts):
                histograms[name] = histogram.counts, histogram.total
                histogram.counts, histogram.total = [0] * len(histogram.counts), 0.0
        return Counts(counters, histograms) if counters or histograms else None

    def add(self, more: Counts) -> None:
        for key, count in more.counters:
            self.counts[key] += count
        for name, (counts, total) in more.histograms.items():
            histogram: Histogram = getattr(self, name)
            histogram.counts = list(map(operator.add, histogram.counts, counts))
            histogram.total += total


class Tallies:
    """A tally for each model. An edge process sends its parent what it has counted."""

    def __init__(self, duration_bounds: Sequence[float] = (), routes: Sequence[str] = ()) -> None:
        self._duration_bounds, self._routes = sorted(set(duration_bounds)) or WAITS, routes
        self._tallies: dict[str, Tally] = {}

    def tally(self, model: str) -> Tally:
        """Pass only the name of a served model, or "": never a name that a client made up."""
        if (tally := self._tallies.get(model)) is None:
            if len(self._tallies) >= MOST_MODELS:
                del self._tallies[next(iter(self._tallies))]
            tally = self._tallies[model] = Tally(self._duration_bounds, self._routes)
        return tally

    def take(self) -> dict[str, Counts]:
        """Empty the tallies, and give what they held by model."""
        return {model: counts for model, each in self._tallies.items() if (counts := each.take())}


class Metrics(Tallies, Collector):
    def __init__(
        self,
        placer: Placer,
        admission: _Queue,
        duration_bounds: Sequence[float],
        routes: Sequence[str] = (),
    ):
        super().__init__(duration_bounds, routes)
        self._placer, self._admission = placer, admission
        self.lost_workers: Callable[[], Sequence[Worker]] = tuple
        """Gives crashed workers that are no longer listed, whose models still show as down."""
        self.held_requests: Callable[[], dict[str, int]] = dict

    def collect(self) -> Iterator[Metric]:
        for model in ("", *self._placer.fleet.base_models):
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
        if own := self._placer.own_policies:
            text = "Choices in which a policy of one's own failed, and least_work stood in."
            yield CounterMetricFamily(
                _PREFIX + "policy_failures", text, sum(p.failures for p in own)
            )

    def _placement(self, now: float) -> Iterator[Metric]:
        fleet = self._placer.fleet
        ready = _gauge("model_ready", "1 if a request for this model could be placed.", "model")
        workers = [targets[0].worker for targets in fleet.targets.values()]
        for status in models_of([*workers, *self.lost_workers()], fleet.exclusions()):
            ready.add_metric([status.name], status.serving)
        booked = _gauge("worker_bookings", "Attempts that this router has open.", "worker", "role")
        queued = _gauge("worker_queued_tokens", "Estimated prefill work.", "worker", "role")
        tripped = _gauge("worker_breaker_open", "1 while failures keep it out.", "worker", "role")
        slow = _gauge(
            "worker_slowdown",
            "Its time over its peers' if it is slow, or else 1.",
            "worker",
            "role",
        )
        held = _gauge("requests_held", "Waiting for a prefill.", "model")
        counts = self.held_requests()
        for model in fleet.base_models:
            held.add_metric([model], counts.get(model, 0))
        for targets in fleet.targets.values():
            labels = [targets[0].worker.url, targets[0].worker.role]
            booked.add_metric(labels, sum(len(target.bookings) for target in targets))
            queued.add_metric(labels, sum(target.queued for target in targets))
            slow.add_metric(labels, max(target.lag for target in targets))
            tripped.add_metric(labels, targets[0].breaker.is_open(now))
        links = _gauge("link_breaker_open", "1 while a pair is avoided.", "prefill", "decode")
        for link, breaker in fleet.links.items():
            links.add_metric(
                [fleet.targets[end][0].worker.url for end in link], breaker.is_open(now)
            )
        yield from (ready, booked, queued, tripped, slow, held, links)


def _gauge(name: str, text: str, *labels: str, value: float | None = None) -> GaugeMetricFamily:
    return GaugeMetricFamily(_PREFIX + name, text, value, labels or None)
