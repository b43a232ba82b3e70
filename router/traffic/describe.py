"""Turns a finished request's timeline into its record, and into the fields of its log line."""

from typing import NamedTuple

from router.request.timeline import PHASES, AttemptTimes, ErrorSummary, Timeline
from router.traffic.records import AttemptRecord, Phase, Problem, RequestRecord

MOST_ATTEMPTS = 16
LONGEST_MESSAGE = 400
_DIGITS = 5


class Finished(NamedTuple):
    """All that is kept of a request for up to a second, until it is known to be worth a record."""

    id: str
    trace_id: str
    route: str
    model: str
    tenant: str
    arrived: float
    ended: float
    error: ErrorSummary | None
    timeline: Timeline


def safe_text(value: str, longest: int = LONGEST_MESSAGE) -> str:
    """Cut it, and replace a header's stray bytes, which JSON and protobuf cannot carry."""
    return value[:longest].encode(errors="replace").decode()


def record_of(request: Finished, ended_at: float, slow_s: float) -> RequestRecord:
    """`ended_at` is the request's end by the wall clock."""
    timeline, arrived = request.timeline, request.arrived
    return RequestRecord(
        id=request.id,
        trace_id=request.trace_id,
        ended_at=ended_at,
        route=request.route,
        model=safe_text(request.model),
        tenant=safe_text(request.tenant),
        status=request.error.status if request.error else 200,
        failure=_problem(request.error),
        seconds=round(request.ended - arrived, _DIGITS),
        first_token=round(timeline.first_token - arrived, _DIGITS)
        if timeline.first_token
        else None,
        prompt_tokens=timeline.prompt_tokens,
        cached_tokens=timeline.cached_tokens,
        completion_tokens=timeline.completion_tokens,
        phases=_phases(request),
        attempts=tuple(_attempt(each, arrived) for each in _attempts(timeline)),
        is_slow=(timeline.first_token or request.ended) - arrived > slow_s,
    )


def _attempts(timeline: Timeline) -> list[AttemptTimes]:
    return timeline.critical_path()[-MOST_ATTEMPTS:]


def _phases(request: Finished) -> tuple[Phase, ...]:
    phases, start = [], request.arrived
    for name, end in request.timeline.phase_ends(request.ended):
        if end > start:
            offset, seconds = round(start - request.arrived, _DIGITS), round(end - start, _DIGITS)
            phases.append(Phase(name=name, meaning=PHASES[name], start=offset, seconds=seconds))
            start = end
    return tuple(phases)


def _attempt(attempt: AttemptTimes, arrived: float) -> AttemptRecord:
    return AttemptRecord(
        prefill=attempt.prefill_url,
        decode=attempt.decode_url,
        start=round(attempt.started - arrived, _DIGITS),
        seconds=round(max(0, attempt.ended - attempt.started), _DIGITS),
        resumes=attempt.resumes,
        failure=_problem(attempt.error),
    )


def _problem(error: ErrorSummary | None) -> Problem | None:
    if error is None:
        return None
    status, code, owner, message = error
    return Problem(status=status, code=safe_text(code, 64), owner=owner, message=safe_text(message))


def log_fields(timeline: Timeline, arrived: float, now: float) -> dict[str, object]:
    phases = {name: round(seconds, 4) for name, seconds in timeline.phases(arrived, now).items()}
    attempts = [
        {"prefill": each.prefill_url, "decode": each.decode_url}
        | {"seconds": round(each.ended - each.started, 4)}
        | ({"failure": each.error.code} if each.error else {})
        for each in _attempts(timeline)
    ]
    return {"phases": phases, "attempts": attempts or None}
