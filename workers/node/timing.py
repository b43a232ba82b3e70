"""Tells where a request's time went at this worker: in a header for the router, and as spans."""

import time
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from dataclasses import dataclass

import msgspec
from aiohttp import web

from pdcore.errors import ApiError
from pdcore.serving import Handler
from pdcore.timing import TIMING_HEADER, WorkerTimes
from pdcore.tracing import Tracer, tracing
from workers.engine.jobs import StepOutput
from workers.engine.sequence import Leg, Sequence

_TIMED = ("/generate", "/v1/completions", "/v1/chat/completions")


@dataclass(slots=True)
class _Watched:
    """One sample's sequence, with what the engine does not keep."""

    sequence: Sequence
    leg: Leg | None
    first_token_at: float | None = None


@dataclass(slots=True)
class _TimedRequest:
    clock: Callable[[], float]
    sample: _Watched | None = None
    """The sample whose times are reported: of several, the last to get its first token."""


_request: ContextVar[_TimedRequest | None] = ContextVar("timed request", default=None)


def watch(sequence: Sequence) -> None:
    """Time a sequence as part of the request that is being handled."""
    if (request := _request.get()) is None:
        return
    watched, sink = _Watched(sequence, sequence.leg), sequence.sink
    request.sample = request.sample or watched

    def first_result(result: StepOutput | ApiError) -> None:
        sequence.sink = sink  # Later tokens skip this function.
        if isinstance(result, StepOutput):
            watched.first_token_at, request.sample = request.clock(), watched
        sink(result)

    sequence.sink = first_result


def _times(watched: _Watched, first_token_at: float, ended_at: float) -> WorkerTimes:
    sequence = watched.sequence
    arrived, admitted = sequence.arrived_at, sequence.admitted_at or sequence.arrived_at
    spent = {"decode": ended_at - first_token_at}
    if watched.leg is None:
        spent |= {"prefill_queue": admitted - arrived, "prefill": first_token_at - admitted}
    else:
        met, claimed_s = sequence.queued_at or arrived, first_token_at - admitted
        spent |= {"link": met - arrived, "decode_queue": admitted - met}
        if sequence.prefill_times is None:
            spent["unknown"] = claimed_s
        else:
            until_claim, queue, compute = sequence.prefill_times
            # Time spent waiting for a prefill leg that arrived late is not counted as the link's.
            spent["link"] -= max(0.0, admitted - arrived - until_claim)
            spent |= {"prefill_queue": queue, "prefill": compute}
            spent["handoff"] = claimed_s - queue - compute
    return WorkerTimes(
        **{name: round(max(0.0, seconds), 5) for name, seconds in spent.items()},
        prompt_tokens=len(sequence.job.prompt),
        cached_tokens=sequence.cached_tokens,
    )


def _phases(watched: _Watched) -> list[tuple[str, float | None]]:
    """This leg's own phases, each with its end if it got that far."""
    sequence, first_token_at = watched.sequence, watched.first_token_at
    start = [("tokenize", sequence.arrived_at), ("link", sequence.queued_at)]
    if watched.leg == "prefill":
        computed = [("prefill_queue", sequence.admitted_at), ("prefill", sequence.sampled_at)]
        return [*start, *computed, ("handoff", None)]
    if watched.leg == "decode":
        received = [("decode_queue", sequence.admitted_at), ("await_kv", first_token_at)]
        return [*start, *received, ("decode", None)]
    computed = [("prefill_queue", sequence.admitted_at), ("prefill", first_token_at)]
    return [start[0], *computed, ("decode", None)]


class _Timing:
    def __init__(self, clock: Callable[[], float], enabled: bool, endpoint: str | None) -> None:
        self._clock, self._enabled, self._endpoint = clock, enabled, endpoint
        self._tracer: Tracer | None = None

    async def export_spans(self, app: web.Application) -> AsyncIterator[None]:
        async with tracing("pdgate-worker", self._enabled, self._endpoint) as self._tracer:
            yield

    @web.middleware
    async def time_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in _TIMED:
            return await handler(request)
        _request.set(timed := _TimedRequest(self._clock))
        if self._tracer is None:
            return await handler(request)
        return await self._traced(self._tracer, timed, request, handler)

    async def add_header(self, request: web.Request, response: web.StreamResponse) -> None:
        timed = _request.get()
        watched = timed.sample if timed else None
        if watched and watched.leg != "prefill" and (first := watched.first_token_at):
            is_whole = isinstance(response, web.Response)
            times = _times(watched, first, self._clock() if is_whole else first)
            response.headers[TIMING_HEADER] = msgspec.json.encode(times).decode()

    async def _traced(
        self, tracer: Tracer, timed: _TimedRequest, request: web.Request, handler: Handler
    ) -> web.StreamResponse:
        start, status = time.monotonic(), 499
        offset = start - self._clock()  # The engine's clock starts from another zero.
        span = tracer.serve(f"POST {request.path}", request.headers, start)
        try:
            response = await handler(request)
            status = response.status
            return response
        except Exception:
            status = 500
            raise
        finally:
            end = time.monotonic()
            attributes: dict[str, str | int] = {"http.response.status_code": status}
            attributes |= {"http.request.method": request.method, "http.route": request.path}
            if (watched := timed.sample) and span.is_recording():
                attributes |= _attributes(watched)
                for name, until in _phases(watched):
                    stop = end if until is None else min(max(until + offset, start), end)
                    tracer.phase(span, name, start, start := stop)
                    if until is None:
                        break
            tracer.end(span, end, attributes, str(status) if status >= 500 else "")


def _attributes(watched: _Watched) -> dict[str, str | int]:
    sequence = watched.sequence
    return {
        "pdgate.request_id": sequence.job.request_id,
        "pdgate.leg": watched.leg or "both",
        "pdgate.prompt_tokens": len(sequence.job.prompt),
        "pdgate.cached_tokens": sequence.cached_tokens,
        "pdgate.generated_tokens": sequence.generated - len(sequence.job.output),
    }


def add_to(
    app: web.Application, clock: Callable[[], float], enable_trace: bool, endpoint: str | None
) -> None:
    """Time the app's generation routes. `clock` is the engine's."""
    timing = _Timing(clock, enable_trace, endpoint)
    app.middlewares.append(timing.time_request)
    app.on_response_prepare.append(timing.add_header)
    app.cleanup_ctx.append(timing.export_spans)
