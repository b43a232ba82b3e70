"""The last minutes of the whole router's traffic, made from its processes' summaries."""

import heapq
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from router.traffic.records import Charts, Figures, RequestRecord, trouble_of
from router.traffic.sums import OTHERS, Summary, Sums

STEP_S, POINTS = 5, 120
MINUTE_POINTS = 60 // STEP_S
MOST_POINT_GROUPS = 32
"""A point tells this many pairs of a model and a tenant apart, and joins any further tenants."""
MOST_RECORDS = 250
"""Each kind of request has a list of its own, so that a flood of one kind pushes out no other."""
SLOWEST_LISTED = 5

Filter = tuple[str | None, str | None]
"""A model and a tenant. None stands for all."""


@dataclass(slots=True)
class _Point:
    sums: dict[Filter, Sums] = field(default_factory=dict)
    """Totals by model, by tenant and overall are kept too, so a chart needs only one lookup."""
    groups: set[tuple[str, str]] = field(default_factory=set)
    longest_wait: dict[tuple[str, str], RequestRecord] = field(default_factory=dict)
    longest: dict[tuple[str, str], RequestRecord] = field(default_factory=dict)

    def group(self, model: str, tenant: str) -> tuple[str, str]:
        if (model, tenant) not in self.groups and len(self.groups) >= MOST_POINT_GROUPS:
            tenant = OTHERS
        self.groups.add((model, tenant))
        return model, tenant

    def add(self, model: str, tenant: str, sums: Sums) -> None:
        model, tenant = self.group(model, tenant)
        for key in ((model, tenant), (model, None), (None, tenant), (None, None)):
            self.sums.setdefault(key, Sums()).merge(sums)

    def rank(self, record: RequestRecord) -> None:
        key = self.group(record.model, record.tenant)
        self.longest_wait[key] = max(record, self.longest_wait.get(key, record), key=_first_token)
        self.longest[key] = max(record, self.longest.get(key, record), key=_seconds)


def _first_token(record: RequestRecord) -> float:
    return record.first_token or 0.0


def _seconds(record: RequestRecord) -> float:
    return record.seconds


def _kind(record: RequestRecord) -> str:
    was_retried = len(record.attempts) > 1 and any(attempt.failure for attempt in record.attempts)
    return trouble_of(record.status, was_retried) or "slow"


class Traffic:
    """The charts, and the requests that are worth a look. `clock` is the wall clock."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock, self._started = clock, clock()
        self._points: dict[int, _Point] = {}
        self._kept: dict[str, deque[RequestRecord]] = {}

    def add(self, data: bytes) -> None:
        """Take in one message of a `Recorder`."""
        summary = Summary.model_validate_json(data)
        point = self._points.setdefault(int(summary.at // STEP_S), _Point())
        for model, tenant, sums in summary.sums:
            point.add(model, tenant, sums)
        for record in summary.slowest:
            point.rank(record)
        for record in summary.notable:
            self._kept.setdefault(_kind(record), deque(maxlen=MOST_RECORDS)).append(record)
        self._forget_old_points()

    def _forget_old_points(self) -> None:
        newest = int(self._clock() // STEP_S)  # the clock may also have been set back
        for number in [number for number in self._points if abs(number - newest) > POINTS]:
            del self._points[number]

    def charts(self, model: str | None = None, tenant: str | None = None) -> Charts:
        # The summaries of the second that is under way have yet to come.
        until = math.floor(self._clock())
        numbers = range((until - 1) // STEP_S - POINTS + 1, (until - 1) // STEP_S + 1)
        minute = numbers[-MINUTE_POINTS:]
        keys = {key for n in numbers if n in self._points for key in self._points[n].sums}
        return Charts(
            start=numbers[0] * STEP_S,
            step=STEP_S,
            points=tuple(
                self._figures((model, tenant), range(n, n + 1), until)
                if (n + 1) * STEP_S > self._started
                else None
                for n in numbers
            ),
            last_minute=self._figures((model, tenant), minute, until),
            models={m: self._figures((m, None), minute, until) for m in _names(keys, 0)},
            tenants={t: self._figures((None, t), minute, until) for t in _names(keys, 1)},
        )

    def _figures(self, key: Filter, numbers: range, until: float) -> Figures:
        total = Sums()
        for number in numbers:
            if (point := self._points.get(number)) and key in point.sums:
                total.merge(point.sums[key])
        start, end = max(numbers.start * STEP_S, self._started), min(numbers.stop * STEP_S, until)
        return total.figures(max(end - start, 1))

    def requests(
        self,
        model: str | None = None,
        tenant: str | None = None,
        since: float = 0.0,
        until: float = math.inf,
    ) -> list[RequestRecord]:
        """The kept requests that ended in a span of time, and its slowest. The newest is first.

        Refusals come in floods, so only the latest of each tenant and status is listed.
        """

        def matching(records: Iterable[RequestRecord]) -> list[RequestRecord]:
            return [r for r in records if model in (None, r.model) and tenant in (None, r.tenant)]

        ranked = _distinct(matching(self._slowest(since, until)))
        found = matching(r for r in chain(*self._kept.values()) if since <= r.ended_at < until)
        for key in (_first_token, _seconds):
            found += heapq.nlargest(SLOWEST_LISTED, ranked, key=key)
        found.sort(key=lambda record: record.ended_at)
        refused = {(r.tenant, r.status): r for r in found if _kind(r) == "refused"}
        listed = [*refused.values(), *(r for r in found if _kind(r) != "refused")]
        return sorted(_distinct(listed), key=lambda record: -record.ended_at)

    def find(self, request_id: str) -> RequestRecord | None:
        """The newest request with this request id or trace id."""
        records = chain(*self._kept.values(), self._slowest())
        found = [record for record in records if request_id in (record.id, record.trace_id)]
        return max(found, key=lambda record: record.ended_at, default=None)

    def _slowest(self, since: float = 0.0, until: float = math.inf) -> Iterator[RequestRecord]:
        """The slowest requests of the points that overlap a span of time."""
        self._forget_old_points()
        for number, point in self._points.items():
            if since < (number + 1) * STEP_S and number * STEP_S < until:
                yield from point.longest_wait.values()
                yield from point.longest.values()


def _distinct(records: Iterable[RequestRecord]) -> list[RequestRecord]:
    return list({(record.id, record.ended_at): record for record in records}.values())


def _names(keys: Iterable[Filter], place: int) -> list[str]:
    return sorted({name for key in keys if (name := key[place]) is not None})
