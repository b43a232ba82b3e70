"""The replies of `GET /traffic` and `GET /requests`. They hold no prompt and no answer."""

from typing import Literal

from bootstrap.records import Record
from router.request.calls import CLIENT_LEFT

Trouble = Literal["failed", "refused", "retried"]


def trouble_of(status: int, was_retried: bool) -> Trouble | None:
    """What makes a request worth keeping, apart from being slow."""
    if status >= 500:
        return "failed"
    if status >= 400 and status != CLIENT_LEFT:
        return "refused"
    return "retried" if was_retried else None


class Phase(Record):
    """One bar of a waterfall. Times are in seconds, and starts count from the request's arrival."""

    name: str
    meaning: str
    start: float
    seconds: float


class Problem(Record):
    """Why an attempt or a request failed."""

    status: int
    code: str
    owner: str
    message: str
    """Empty unless the words are the router's own, since a worker's may quote the prompt."""


class AttemptRecord(Record):
    prefill: str
    decode: str
    start: float
    seconds: float
    resumes: bool
    """It continued a stream that an earlier attempt had begun."""
    failure: Problem | None


class RequestRecord(Record):
    """One finished request."""

    id: str
    trace_id: str
    ended_at: float
    """Seconds since the Unix epoch."""
    route: str
    model: str
    tenant: str
    status: int
    """A stream that ended with an error event has that error's status."""
    failure: Problem | None
    seconds: float
    first_token: float | None
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    phases: tuple[Phase, ...]
    """In order, from the arrival to the end. Of several samples, those of the last to end."""
    attempts: tuple[AttemptRecord, ...]
    is_slow: bool
    """Its first token, or its end if none was seen, took over `--slow-request-secs`."""


class Requests(Record):
    """The reply of `GET /requests`, with the newest first."""

    requests: tuple[RequestRecord, ...]


class Spread(Record):
    """Seconds. The percentiles are within 5%, and the slowest is exact."""

    median: float
    p95: float
    slowest: float


class Figures(Record):
    """The requests that ended in one span of time. Rates are for each second."""

    requests: float
    errors: float
    """Those that ended with a 5xx."""
    refusals: float
    """Those that ended with a 4xx, other than clients that left."""
    prompt_tokens: float
    completion_tokens: float
    cache_hits: float | None
    """The share of the prompt tokens that were cached."""
    first_token: Spread | None
    queue: Spread | None
    """The wait at the router."""


class Charts(Record):
    """The reply of `GET /traffic`."""

    start: float
    """When the first point begins, in seconds since the Unix epoch."""
    step: float
    points: tuple[Figures | None, ...]
    """None for a time before the router started. The last point is still growing."""
    last_minute: Figures
    models: dict[str, Figures]
    """The last minute of each model that is in the charts' span, whatever the filter."""
    tenants: dict[str, Figures]
