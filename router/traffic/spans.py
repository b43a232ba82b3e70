"""A request's OpenTelemetry spans at the router: its own, its wait, and one for each attempt."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from pdcore.tracing import Attributes, Tracer
from router.request.calls import Call
from router.request.headers import header_lines
from router.request.timeline import AttemptTimes
from router.traffic.describe import Finished, safe_text

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_CLIENTS_CONTEXT = re.compile(rb"^trace(?:parent|state): .*\n", re.IGNORECASE | re.MULTILINE)
_OPERATIONS = {
    "/v1/completions": "text_completion",
    "/generate": "text_completion",
    "/v1/embeddings": "embeddings",
    "/v1/rerank": "rerank",
    "/tokenize": "tokenize",
    "/v1/tokenize": "tokenize",
    "/v1/messages/count_tokens": "tokenize",
}
"""Every other route is a chat."""


class RequestSpans:
    """Starts the request's span, and sends workers their attempt's context, not the client's."""

    def __init__(self, tracer: Tracer, route: str, call: Call, headers: Mapping[str, str]) -> None:
        self._tracer, self._call, self._operation = tracer, call, _OPERATIONS.get(route, "chat")
        self._span = tracer.serve(f"POST {route}", headers, call.arrived)
        self._attempts: list[tuple[Span, AttemptTimes, str]] = []
        call.trace_id = f"{self._span.get_span_context().trace_id:032x}"
        call.headers = _CLIENTS_CONTEXT.sub(b"", call.headers)
        call.timeline.trace_attempt = self._start_attempt

    def _start_attempt(self, attempt: AttemptTimes) -> bytes:
        model = self._call.model
        span = self._tracer.child(
            self._span, f"{self._operation} {model}", attempt.started, "CLIENT"
        )
        self._attempts.append((span, attempt, model))
        return header_lines(self._tracer.headers(span))

    def end(self, request: Finished) -> None:
        tracer, timeline, error = self._tracer, request.timeline, request.error
        timeline.trace_attempt = None  # it refers to the call, which refers to the timeline
        if not self._span.is_recording():
            return
        if timeline.read_at:
            sent = timeline.attempts[0].started if timeline.attempts else request.ended
            tracer.phase(self._span, "queue", timeline.read_at, sent)
        for span, attempt, model in self._attempts:
            code = safe_text(attempt.error.code, 64) if attempt.error else ""
            tracer.end(span, attempt.ended or request.ended, self._of_attempt(attempt, model), code)
        code = safe_text(error.code, 64) if error and error.status >= 500 else ""
        tracer.end(self._span, request.ended, _of_request(request), code)

    def _of_attempt(self, attempt: AttemptTimes, model: str) -> Attributes:
        return {
            "gen_ai.operation.name": self._operation,
            "gen_ai.provider.name": "pdgate",
            "gen_ai.request.model": model,
            "pdgate.prefill": attempt.prefill_url,
            "pdgate.decode": attempt.decode_url,
            "pdgate.resumes": attempt.resumes,
            "pdgate.failure.owner": attempt.error.owner if attempt.error else "",
        }


def _of_request(request: Finished) -> Attributes:
    timeline = request.timeline
    phases = timeline.phases(request.arrived, request.ended)
    attributes: dict[str, str | int | float] = {
        "http.request.method": "POST",
        "http.route": request.route,
        "http.response.status_code": request.error.status if request.error else 200,
        "gen_ai.request.model": request.model,
        "gen_ai.usage.input_tokens": timeline.prompt_tokens or "",
        "gen_ai.usage.cache_read.input_tokens": timeline.cached_tokens or "",
        "gen_ai.usage.output_tokens": timeline.completion_tokens or "",
        "pdgate.request_id": request.id,
        "pdgate.tenant": safe_text(request.tenant),
    }
    return attributes | {f"pdgate.phase.{name}": seconds for name, seconds in phases.items()}
