"""Takes in each finished request of one process, and publishes a summary of them every second."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from pdcore.errors import ApiError
from pdcore.tasks import Tasks
from pdcore.tracing import Tracer, tracing
from router.request.calls import Call
from router.request.timeline import ErrorSummary
from router.settings import RouterSettings
from router.traffic.describe import Finished, record_of, safe_text
from router.traffic.records import RequestRecord, trouble_of
from router.traffic.spans import RequestSpans
from router.traffic.sums import OTHERS, Summary, Sums

log = logging.getLogger(__name__)

MOST_SUMMARY_GROUPS = 64
"""A summary tells this many pairs of a model and a tenant apart, and joins any further tenants."""
MOST_NOTABLE = 50
"""A summary has records of this many requests of each kind, so a flood of 429s costs little."""


@dataclass(slots=True)
class _Group:
    sums: Sums
    longest_wait: Finished
    longest: Finished
    wait_s: float = 0.0
    total_s: float = 0.0


class Recorder:
    """Use it in `async with`. `publish` gets each summary, which `Traffic.add` reads."""

    def __init__(self, settings: RouterSettings, publish: Callable[[bytes], object]) -> None:
        self._settings, self._publish = settings, publish
        self._slow_s = settings.slow_request_secs
        self._tracer: Tracer | None = None
        self._spans: dict[int, RequestSpans] = {}
        self._groups: dict[tuple[str, str], _Group] = {}
        self._notable: dict[str, list[Finished]] = {}
        self._since = time.time()
        self._stack = contextlib.AsyncExitStack()
        self.traces = False
        """Whether spans are on. Only then is `begin` needed."""

    async def __aenter__(self) -> Self:
        enabled, endpoint = self._settings.enable_trace, self._settings.otlp_traces_endpoint
        enter = self._stack.enter_async_context
        self._tracer = await enter(tracing("pdgate-router", enabled, endpoint))
        self.traces = self._tracer is not None
        (await enter(Tasks())).start(self._publish_forever(), "publish traffic")
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def begin(self, route: str, call: Call, headers: Mapping[str, str]) -> None:
        """Start a request's spans. `finish` must follow."""
        if self._tracer:
            self._spans[id(call)] = RequestSpans(self._tracer, route, call, headers)

    def finish(self, route: str, call: Call, failed: ApiError | None, now: float) -> None:
        """This runs for every request, so it only adds to sums and makes no record."""
        timeline, arrived, model, tenant = call.timeline, call.arrived, call.model, call.share.name
        error = ErrorSummary.of(failed) if failed else None
        request = Finished(
            call.id, call.trace_id, route, model, tenant, arrived, now, error, timeline
        )
        if self._spans and (spans := self._spans.pop(id(call), None)):
            spans.end(request)
        group = self._groups.get((model, tenant)) or self._new_group(request)
        sums, attempts, first_token = group.sums, timeline.attempts, timeline.first_token
        sums.requests += 1
        sums.prompt_tokens += timeline.prompt_tokens
        sums.cached_tokens += timeline.cached_tokens
        sums.completion_tokens += timeline.completion_tokens
        if timeline.read_at:
            sums.queue.add((attempts[0].started if attempts else now) - timeline.read_at)
        if first_token:
            sums.first_token.add(first_token - arrived)
            if first_token - arrived > group.wait_s:
                group.wait_s, group.longest_wait = first_token - arrived, request
        if now - arrived > group.total_s:
            group.total_s, group.longest = now - arrived, request
        was_retried = len(attempts) > 1 and any(attempt.error for attempt in attempts)
        if trouble := trouble_of(error.status if error else 200, was_retried):
            sums.errors += trouble == "failed"
            sums.refusals += trouble == "refused"
            self._keep(trouble, request)
        elif (first_token or now) - arrived > self._slow_s:
            self._keep("slow", request)

    def _new_group(self, request: Finished) -> _Group:
        tenant = request.tenant if len(self._groups) < MOST_SUMMARY_GROUPS else OTHERS
        return self._groups.setdefault((request.model, tenant), _Group(Sums(), request, request))

    def _keep(self, kind: str, request: Finished) -> None:
        if len(kept := self._notable.setdefault(kind, [])) < MOST_NOTABLE:
            kept.append(request)

    async def _publish_forever(self) -> None:
        while True:
            # Summaries end on whole seconds, so that none straddles two of the charts' points.
            await asyncio.sleep(1.001 - time.time() % 1)
            self.flush()

    def flush(self) -> None:
        """Publish now what has ended since the last summary.

        It never raises, since that would stop the charts, or an edge's answer to a ping.
        """
        try:
            self._publish_summary()
        except Exception:
            log.exception("a summary of traffic was lost")

    def _publish_summary(self) -> None:
        groups, notable, since = self._groups, self._notable, self._since
        self._groups, self._notable, self._since = {}, {}, time.time()
        if not groups:
            return
        offset = self._since - time.monotonic()

        def record(request: Finished) -> RequestRecord:
            return record_of(request, request.ended + offset, self._slow_s)

        slowest = {
            id(request): request
            for group in groups.values()
            for request in (group.longest_wait, group.longest)
        }
        summary = Summary(
            at=since,
            sums=[(safe_text(m), safe_text(t), group.sums) for (m, t), group in groups.items()],
            notable=[record(request) for kept in notable.values() for request in kept],
            slowest=[record(request) for request in slowest.values()],
        )
        self._publish(summary.model_dump_json().encode())
