"""The generation routes: read, admit, serve, and end the reply exactly once."""

import asyncio
import logging
from collections.abc import Awaitable, Mapping
from time import monotonic

from aiohttp import web

from bootstrap.directory import Directory
from pdcore.auth import key_refusal, presents
from pdcore.bodies import read_body
from pdcore.errors import ApiError, bad_request
from pdcore.serving import request_id, trace_id
from pdcore.tasks import Tasks
from router.attempt.dispatch import Dispatcher
from router.client_apis import CLIENT_APIS
from router.metrics import Metrics
from router.placement.fleet import Fleet
from router.request.bodies import Body
from router.request.calls import Call
from router.request.headers import forwarded, header_lines, without_site
from router.server.admission import Admission
from router.server.batches import Batch, Joiner, SampleSink
from router.server.prompts import prompt_of
from router.server.replies import Reply
from router.settings import RouterSettings
from router.stream.events import MalformedReply

log = logging.getLogger(__name__)

CLIENT_LEFT = 499
_NO_MODEL = ("", "default", "unknown")
"""What SGLang's clients and routers send when no model was named."""
_MOST_LISTED = 8


def require_key(request: web.BaseRequest, settings: RouterSettings) -> None:
    if settings.api_key and not presents(request, settings.api_key):
        raise key_refusal()


def cors_headers(request: web.BaseRequest, settings: RouterSettings) -> dict[str, str]:
    origin, allowed = request.headers.get("Origin", ""), settings.cors_allowed_origins
    if not origin or not (origin in allowed or "*" in allowed):
        return {}
    return {
        "Access-Control-Allow-Origin": origin if origin in allowed else "*",
        "Access-Control-Expose-Headers": "*",
        "Vary": "Origin",
    }


class Edge:
    """Takes each generation request from its socket to the dispatcher, and records its end."""

    def __init__(
        self,
        settings: RouterSettings,
        directory: Directory,
        fleet: Fleet,
        admission: Admission,
        dispatcher: Dispatcher,
        metrics: Metrics,
        tasks: Tasks,
    ) -> None:
        self._settings, self._fleet, self._admission = settings, fleet, admission
        self._dispatcher, self._metrics, self._tasks = dispatcher, metrics, tasks
        self._directory = directory
        self.open_requests = 0
        self.draining = False

    def attach(self, server: web.Server) -> None:
        """Take generation requests ahead of aiohttp's routing, which is a tenth of their cost."""
        routed = server.request_handler

        def handle(request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
            path = request.raw_path
            if path in CLIENT_APIS and request.method == "POST" and "Expect" not in request.headers:
                return self.generate(path, request)
            return routed(request)

        server.request_handler = handle

    async def generate(self, route: str, request: web.BaseRequest) -> web.StreamResponse:
        """Serve a request to the client API whose path is `route`."""
        if request.transport is None:
            raise asyncio.CancelledError  # as aiohttp does when a client leaves a moment later
        settings, call = self._settings, self._call(request)
        headers = b"x-request-id: %b\r\n" % call.id.encode()
        if settings.cors_allowed_origins:
            headers += header_lines(cors_headers(request, settings))
        reply = Reply(
            request, headers, self._tasks, settings.write_timeout_secs, CLIENT_APIS[route]
        )
        failed: ApiError | None = None
        self.open_requests += 1
        try:
            await self._read_and_serve(route, request, call, reply)
        except ApiError as error:
            reply.fail(failed := error)
        except (asyncio.CancelledError, ConnectionError) as error:
            why = "the client read nothing for too long" if reply.too_slow else "the client left"
            failed = ApiError(408 if reply.too_slow else CLIENT_LEFT, "cancelled", why)
            raise asyncio.CancelledError from error
        except Exception:
            log.exception("a request failed", extra=call.log_fields())
            message = "internal error; see the log"
            reply.fail(failed := ApiError(500, "internal_error", message, owner="router"))
        finally:
            self.open_requests -= 1
            self._record(route, call, failed)
            del failed  # its traceback holds this frame, and with it the body
        return reply.response

    def _call(self, request: web.BaseRequest) -> Call:
        settings, headers, now = self._settings, request.headers, monotonic()
        named: Mapping[str, str] = headers
        for name in settings.request_id_headers:
            if name in headers:
                named = {"x-request-id": headers[name]}
                break
        deadline, tally = now + settings.request_timeout_secs, self._metrics.tally("")
        call = Call(request_id(named), now, deadline, tally, forwarded(request.raw_headers))
        if "Origin" in headers and (settings.api_key or cors_headers(request, settings)):
            call.headers = forwarded(without_site(request.raw_headers))
        call.routing_key = headers.get("x-smg-routing-key", "")
        if "traceparent" in headers:
            call.trace_id = trace_id(headers)
        given, token = headers.get("Authorization"), settings.cluster_token
        if given and not settings.api_key and not (token and presents(request, token)):
            call.authorization = b"authorization: %b\r\n" % given.encode(errors="replace")
        return call

    async def _read_and_serve(
        self, route: str, request: web.BaseRequest, call: Call, reply: Reply
    ) -> None:
        require_key(request, self._settings)
        if self.draining:
            reply.keep_alive = False
            raise ApiError(503, "draining", "this router is shutting down", owner="router")
        admission, held = self._admission, 0

        def hold(size: int) -> None:
            nonlocal held
            admission.hold(size, held)
            held += size

        try:
            raw = await read_body(request, self._settings.max_payload_size, hold)
            asked = CLIENT_APIS[route].read(raw, request.headers)
            reply.translator = asked.translator
            call.routing_key = call.routing_key or asked.conversation
            await self._admit_and_serve(asked.body, call, reply)
            if reply.is_behind:
                await reply.drain(call.deadline)
        except MalformedReply as problem:
            message = f"a decode's reply cannot be translated: {problem}"
            raise ApiError(502, "decode_bad_reply", message, owner="decode") from None
        finally:
            admission.let_go(held)

    async def _admit_and_serve(self, body: Body, call: Call, reply: Reply) -> None:
        batch = Batch.of(body)
        call.model = self._model(asked := body.get("model", str, ""))
        call.misnamed = asked not in ("", call.model)
        call.tally = self._metrics.tally(call.model)
        weight, waited = batch.size if batch else 1, 0.0
        if not self._admission.enter(weight):
            timeout = min(self._settings.queue_timeout_secs, self._settings.request_timeout_secs)
            queued = monotonic()
            await self._admission.wait(weight, timeout)
            waited = monotonic() - queued
        try:
            call.tally.queue.observe(waited)
            pool = self._fleet.pools.get(call.model)
            if batch and not (pool and pool.takes_batches):
                data = await self._serve_split(body, batch, call, reply)
            else:
                call.unsplit = weight
                booking, data = await self._dispatcher.serve(call, body, prompt_of(body), reply)
                reply.begin(booking)
            reply.keep_alive &= not self.draining
            reply.end_stream(data) if body.stream else reply.end_whole(data)
        finally:
            self._admission.leave(weight)

    async def _serve_split(self, body: Body, batch: Batch, call: Call, reply: Reply) -> bytes:
        joiner, samples = Joiner(body.route, batch.n), batch.split()
        prompts = [prompt_of(sample) for sample in samples[:: batch.n]]

        async def serve(index: int, sample: Body) -> bytes:
            sink = SampleSink(joiner, index, reply)
            booking, data = await self._dispatcher.serve(
                call, sample, prompts[index // batch.n], sink
            )
            sink.begin(booking)
            if body.stream:
                sink.send(data)
            return data

        try:
            try:
                async with asyncio.TaskGroup() as group:
                    served = [group.create_task(serve(*sample)) for sample in enumerate(samples)]
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
            return (
                joiner.last_events() if body.stream else joiner.whole([t.result() for t in served])
            )
        except MalformedReply as problem:
            message = f"a decode's reply cannot be joined to the others: {problem}"
            raise ApiError(502, "decode_bad_reply", message, owner="decode") from None

    def _model(self, asked: str) -> str:
        pools = self._fleet.pools
        if asked in pools:
            return asked
        if not pools:
            raise self._dispatcher.unserved("")
        if len(pools) == 1 and (asked in _NO_MODEL or self._settings.any_model_name):
            return next(iter(pools))
        served = ", ".join(map(repr, sorted(pools)[:_MOST_LISTED]))
        if asked in _NO_MODEL:
            raise bad_request(f"model: name one of {served}", "model")
        message = f"model: {asked[:200]!r} is not served here; there is {served}"
        if not self._directory.settled:  # clients do not retry a 404
            message += ", but this router may not know every worker yet"
            raise ApiError(503, "not_settled", message, param="model", owner="router")
        raise ApiError(404, "model_not_found", message, param="model")

    def _record(self, route: str, call: Call, failed: ApiError | None) -> None:
        seconds = monotonic() - call.arrived
        status, owner = (failed.status, failed.owner or "router") if failed else (200, "none")
        call.tally.counts["requests", route, status, owner] += 1
        call.tally.duration.observe(seconds)
        if status >= 500:
            level = logging.WARNING
        else:
            level = logging.INFO if self._settings.access_log else logging.DEBUG
        if log.isEnabledFor(level):
            fields = call.log_fields(model=call.model, seconds=round(seconds, 4))
            if failed:
                fields |= {"owner": owner, "code": failed.code, "error": failed.message}
            log.log(level, "%s %d", route, status, extra=fields)
