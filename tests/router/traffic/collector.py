"""An OTLP collector, over HTTP or gRPC, which decodes and keeps the spans that it gets."""

import contextlib
from dataclasses import dataclass

from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp

from pdcore.serving import listen, serving
from testing.waiting import free_port

QUICK = {"OTEL_BSP_SCHEDULE_DELAY": "50"}
TRACE, CLIENTS_SPAN = "ab" * 16, "cd" * 8
TRACEPARENT = {"traceparent": f"00-{TRACE}-{CLIENTS_SPAN}-01"}


@dataclass
class Span:
    service: str
    name: str
    trace: str
    id: str
    parent: str
    start: float
    end: float
    failed: bool
    attributes: dict


def _values(pairs):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in pairs}


class Collector:
    def __init__(self):
        self.port, self.spans, self.raw = free_port(), [], b""

    def take(self, request):
        self.raw += request.SerializeToString()
        for group in request.resource_spans:
            service = _values(group.resource.attributes)["service.name"]
            for span in (span for scope in group.scope_spans for span in scope.spans):
                ids = (each.hex() for each in (span.trace_id, span.span_id, span.parent_span_id))
                times = span.start_time_unix_nano / 1e9, span.end_time_unix_nano / 1e9
                failed = span.status.code == span.status.STATUS_CODE_ERROR
                self.spans.append(
                    Span(service, span.name, *ids, *times, failed, _values(span.attributes))
                )
        return otlp.ExportTraceServiceResponse()

    def under(self, parent_id):
        return sorted((s for s in self.spans if s.parent == parent_id), key=lambda s: s.start)

    @contextlib.asynccontextmanager
    async def over_http(self):
        """Gives the flags that name it."""

        async def export(request):
            reply = self.take(otlp.ExportTraceServiceRequest.FromString(await request.read()))
            return web.Response(body=reply.SerializeToString())

        app = web.Application()
        app.router.add_post("/v1/traces", export)
        async with serving(app, listen("127.0.0.1", self.port)):
            yield "--otlp-traces-endpoint", f"http://127.0.0.1:{self.port}/v1/traces"

    @contextlib.asynccontextmanager
    async def over_grpc(self):
        import grpc
        from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

        collector = self

        class Servicer(service.TraceServiceServicer):
            async def Export(self, request, context):
                return collector.take(request)

        server = grpc.aio.server()
        service.add_TraceServiceServicer_to_server(Servicer(), server)
        server.add_insecure_port(f"127.0.0.1:{self.port}")
        await server.start()
        try:
            yield "--enable-trace", "--otlp-traces-endpoint", f"127.0.0.1:{self.port}"
        finally:
            await server.stop(None)
