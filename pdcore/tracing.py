"""Exports OpenTelemetry spans. The SDK is an extra, and is imported only if spans are asked for."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, Literal

from pdcore import VERSION
from pdcore.errors import FatalError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import Span

log = logging.getLogger(__name__)

FLUSH_S = 2.0
"""How long a service that stops waits for its last spans to be sent."""
COMPLAIN_EVERY_S = 60.0
_HTTP_PATH = "/v1/traces"

Attributes = Mapping[str, str | int | float | bool]


class Tracer:
    """The few things that services do with spans. Every time is a reading of `time.monotonic`."""

    def __init__(self, provider: TracerProvider) -> None:
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        self._api, self._w3c = trace, TraceContextTextMapPropagator()
        self._tracer = provider.get_tracer("pdgate", VERSION)

    def serve(self, name: str, headers: Mapping[str, str], start: float) -> Span:
        """Start the span of a request that came in, under its caller's if the headers name one."""
        named = {key: headers[key] for key in ("traceparent", "tracestate") if key in headers}
        caller, kind = self._w3c.extract(named), self._api.SpanKind.SERVER
        return self._tracer.start_span(name, caller, kind, start_time=_nanoseconds(start))

    def child(
        self, parent: Span, name: str, start: float, kind: Literal["INTERNAL", "CLIENT"]
    ) -> Span:
        context, span_kind = self._api.set_span_in_context(parent), self._api.SpanKind[kind]
        return self._tracer.start_span(name, context, span_kind, start_time=_nanoseconds(start))

    def phase(self, parent: Span, name: str, start: float, end: float) -> None:
        self.child(parent, name, start, "INTERNAL").end(_nanoseconds(end))

    def end(self, span: Span, end: float, attributes: Attributes, error: str = "") -> None:
        """`error` is a code and never a message, since an engine's message can quote a prompt."""
        span.set_attributes({key: value for key, value in attributes.items() if value != ""})
        if error:
            span.set_attribute("error.type", error)
            span.set_status(self._api.StatusCode.ERROR)
        span.end(_nanoseconds(end))

    def headers(self, span: Span) -> dict[str, str]:
        """The headers that put another service's spans under this one."""
        headers: dict[str, str] = {}
        self._w3c.inject(headers, self._api.set_span_in_context(span))
        return headers


def _nanoseconds(monotonic: float) -> int:
    return time.time_ns() - time.monotonic_ns() + int(monotonic * 1e9)


@contextlib.asynccontextmanager
async def tracing(
    service: str, enabled: bool, endpoint: str | None
) -> AsyncIterator[Tracer | None]:
    """Export spans from a thread until the block ends. This gives None if spans are off."""
    provider = _provider(service, endpoint) if enabled or endpoint else None
    if provider is None:
        yield None
        return
    try:
        yield Tracer(provider)
    finally:
        # The SDK would wait 30 s for a dead collector, so it waits on a thread that we abandon.
        flush = threading.Thread(target=provider.shutdown, name="flush spans", daemon=True)
        flush.start()
        await asyncio.to_thread(flush.join, FLUSH_S)


def _provider(service: str, endpoint: str | None) -> TracerProvider | None:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    try:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        exporter = _exporter(endpoint)
    except ImportError:  # Release 0.1.0 ran with these flags and without the extra.
        log.warning("no spans are exported, since the SDK is missing: pip install 'pdgate[otel]'")
        return None
    except ValueError as error:
        raise FatalError(
            f"--otlp-traces-endpoint, or an OTEL_* variable, is wrong: {error}"
        ) from None
    _limit_complaints()
    resource = Resource.create({"service.name": service, "service.version": VERSION})
    resource = resource.merge(OTELResourceDetector().detect())  # The operator's names win.
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _exporter(endpoint: str | None) -> SpanExporter:
    """The default is gRPC, without TLS for a bare `host:port`, as in SGLang and vLLM."""
    protocol = (
        os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        or ("http/protobuf" if endpoint and endpoint.rstrip("/").endswith(_HTTP_PATH) else "grpc")
    )
    if endpoint and "://" not in endpoint:
        endpoint = f"http://{endpoint}"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(
            endpoint and endpoint.rstrip("/").removesuffix(_HTTP_PATH) + _HTTP_PATH
        )
    raise FatalError(f"the OTLP protocol must be grpc or http/protobuf, and not {protocol!r}")


class _Complaints(logging.Handler):
    """Passes on one of the SDK's log lines a minute. It writes one for each retry or lost span."""

    _last = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() - self._last >= COMPLAIN_EVERY_S:
            self._last = time.monotonic()
            log.warning("from OpenTelemetry: %.300s", record.getMessage())


def _limit_complaints() -> None:
    logger = logging.getLogger("opentelemetry")
    if not logger.handlers:
        logger.addHandler(_Complaints(logging.WARNING))
        logger.propagate = False
