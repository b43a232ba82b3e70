"""The path of a client's request: read it, admit it, serve it, and end its reply exactly once."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from time import monotonic

from aiohttp import web

from pdcore.auth import presents
from pdcore.bodies import read_body
from pdcore.errors import ApiError
from pdcore.serving import request_id, trace_id
from pdcore.tasks import Tasks
from router.attempt.dispatch import Dispatcher
from router.client_apis import CLIENT_APIS
from router.client_apis.base import ClientApi
from router.client_apis.relayed import api_of
from router.client_apis.translation.context import within_context, without_refused_limit
from router.failures import internal_error
from router.metrics import Tallies
from router.placement.fleet import Fleet
from router.placement.prefixes import Prompt
from router.request.bodies import Body
from router.request.calls import CLIENT_LEFT, Answer, Call
from router.request.headers import forwarded, header_lines, kept_back
from router.request.ids import rid_of, routing_key_of
from router.request.scanning import SLICE_BYTES
from router.server import accounting
from router.server.access import cors_headers, require_key, require_tenant
from router.server.admission import Admission
from router.server.batches import Batch
from router.server.fanout import serve_split
from router.server.models import Models, Registered
from router.server.open_calls import OpenCall
from router.server.prompts import prompt_of
from router.server.quotas import LocalQuotas, Quotas
from router.server.reading import LargeBodies
from router.server.replies import Reply
from router.settings import RouterSettings
from router.stream.events import MalformedReply
from router.tenants.aliases import conversation_of
from router.tenants.bodies import without_usage
from router.tenants.table import Tenants
from router.traffic import describe
from router.traffic.recorder import Recorder

log = logging.getLogger(__name__)


class Edge:
    """Takes each request from its socket to the dispatcher, and records how it ended."""

    def __init__(
        self,
        settings: RouterSettings,
        directory: Registered,
        fleet: Fleet,
        admission: Admission | Quotas,
        dispatcher: Dispatcher,
        metrics: Tallies,
        tasks: Tasks,
        recorder: Recorder | None = None,
    ) -> None:
        if isinstance(admission, Admission):  # programs written for release 0.1.0 pass this
            admission = LocalQuotas(admission, settings.longest_queue_wait())
        self._settings, self._fleet, self._quotas = settings, fleet, admission
        self._dispatcher, self._metrics, self._tasks = dispatcher, metrics, tasks
        self._recorder, self._large_bodies = recorder, LargeBodies()
        self.tenants, self.models = Tenants(), Models(fleet, directory, settings.any_model_name)
        self.open_requests = 0
        """The requests that are open in this process. Release 0.1.0 offered this count."""
        self.draining = False
        self.keeps_connection: Callable[[web.BaseRequest], bool] | None = None
        """If this returns False for a request, its connection is closed after the reply."""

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
        settings, api, call = self._settings, CLIENT_APIS[route], self._call(request)
        headers = b"x-request-id: %b\r\n" % call.id.encode()
        if settings.cors_allowed_origins:
            headers += header_lines(cors_headers(request, settings))
        reply = Reply(request, headers, self._tasks, settings.write_timeout_secs, api, call)
        if self.keeps_connection:
            reply.keep_alive &= self.keeps_connection(request)
        failed: ApiError | None = None
        self.open_requests += 1
        call.task, call.route = asyncio.current_task(), route
        try:
            if self._recorder and self._recorder.traces:
                self._recorder.begin(route, call, request.headers)
            await self._read_and_serve(api, request, call, reply)
        except ApiError as error:
            reply.fail(failed := error)
        except (asyncio.CancelledError, ConnectionError) as error:
            if not (call.ending and call.task and call.task.uncancel() == 0):
                why = (
                    "the client read nothing for too long" if reply.too_slow else "the client left"
                )
                failed = ApiError(408 if reply.too_slow else CLIENT_LEFT, "cancelled", why)
                raise asyncio.CancelledError from error
            reply.fail(failed := call.ending)
        except Exception:
            log.exception("a request failed", extra=call.log_fields())
            reply.fail(failed := internal_error())
        finally:
            self.open_requests -= 1
            reply.close()
            self._record(route, call, failed)
            del failed  # its traceback holds this frame, and with it the body
        return reply.response

    def _call(self, request: web.BaseRequest) -> OpenCall:
        settings, headers, now = self._settings, request.headers, monotonic()
        named: Mapping[str, str] = headers
        for name in settings.request_id_headers:
            if name in headers:
                named = {"x-request-id": headers[name]}
                break
        needs_key = self.tenants.are_listed or settings.api_key
        is_site_allowed = "Origin" in headers and bool(needs_key or cors_headers(request, settings))
        dropped, token = kept_back(headers, is_site_allowed), settings.cluster_token
        given = headers.get("Authorization")
        key_is_ours = needs_key or (token and presents(request, token, settings.read_only_token))
        if "x-api-key" in headers:
            given = given or f"Bearer {headers['x-api-key']}"
            dropped += [b"x-api-key"] if key_is_ours else []
        if self.tenants.are_listed:
            dropped.append(b"x-vllm-priority")  # it would override the body's
        lines = forwarded(request.raw_headers, dropped)
        deadline = now + settings.request_timeout_secs
        call = OpenCall(request_id(named), now, deadline, self._metrics.tally(""), lines)
        call.routing_key = headers.get("x-smg-routing-key", "")
        if "traceparent" in headers:
            call.trace_id = trace_id(headers)
        if given and not key_is_ours:
            call.authorization = b"authorization: %b\r\n" % given.encode(errors="replace")
        return call

    def _identify(self, request: web.BaseRequest, call: OpenCall, reply: Reply) -> None:
        """Check the request's key and find its tenant, before its body costs anything."""
        if self.tenants.are_listed:
            tenant = call.tenant = require_tenant(request, self._settings, self.tenants)
            call.share, reply.limit_headers = tenant.share, tenant.limits.headers
            self._quotas.open(call, "")
            return
        require_key(request, self._settings)
        headers = request.headers
        name = headers.get("x-smg-tenant-id") or headers.get("x-llm-d-inference-fairness-id", "")
        self._quotas.open(call, name)

    async def _read_and_serve(
        self, api: ClientApi, request: web.BaseRequest, call: OpenCall, reply: Reply
    ) -> None:
        self._identify(request, call, reply)
        if self.draining:
            reply.keep_alive = False
            raise ApiError(503, "draining", "this router is shutting down", owner="router")
        if not 0 < (request.content_length or 0) <= SLICE_BYTES:
            await self._quotas.confirm(call)
        try:
            raw = await read_body(
                request, self._settings.max_payload_size, partial(self._quotas.hold, call)
            )
            if len(raw) > SLICE_BYTES:
                asked = await self._large_bodies.read(api, raw, request.headers)
                del raw  # the body now refers to a scanned copy
            else:
                asked = api.read(raw, request.headers)
            call.timeline.read_at = monotonic()
            reply.translator = asked.translator
            call.routing_key = call.routing_key or routing_key_of(asked.conversation)
            named = asked.body.get("model", str, "")
            call.model = self.models.name_for(named, call.tenant)
            if call.tenant or call.model in self.models.aliases.by_name:
                await self._serve_tenant_or_alias(asked.body, request.headers, call, reply)
            else:
                call.misnamed = named not in ("", call.model)
                if self._settings.access_log:
                    asked.body = accounting.start(call, asked.body, self._quotas)
                await self._admit_and_serve(asked.body, call, reply)
            if reply.is_behind:
                await reply.drain(call.deadline)
        except MalformedReply as problem:
            message = f"a decode's reply cannot be passed on: {problem}"
            raise ApiError(502, "decode_bad_reply", message, owner="decode") from None
        except ApiError:
            if call.tenant and not call.room:  # a refusal for the tenant's limits comes first
                await self._quotas.confirm(call)
            raise

    async def _serve_tenant_or_alias(
        self, body: Body, headers: Mapping[str, str], call: OpenCall, reply: Reply
    ) -> None:
        """Apply the tenant's rules. If an alias's model is down, its next model takes over."""
        spares: list[str] = []
        if alias := self.models.aliases.by_name.get(call.model):
            call.alias, call.model = alias, ""
            conversation = conversation_of(body, call.routing_key, headers)
            call.model, *spares = self.models.served_for(alias, conversation)
        call.tally = self._metrics.tally(call.model)
        body = accounting.start(call, body, self._quotas)
        while True:
            try:
                return await self._admit_and_serve(body.edited({"model": call.model}), call, reply)
            except ApiError as error:
                is_down = error.status in (502, 503) and error.code != "request_aboard_crashes"
                if not (alias and spares and is_down) or call.has_token:
                    raise
                self._quotas.pass_over(call, error.status)
                call.model = spares.pop(0)

    async def _admit_and_serve(self, body: Body, call: OpenCall, reply: Reply) -> None:
        settings, call.tally = self._settings, self._metrics.tally(call.model)
        batch = Batch.of(body) if api_of(body).task == "generate" else None
        call.rid = rid_of(body)
        if body.stream and settings.keep_alive_interval_secs:
            reply.stay_open(settings.keep_alive_interval_secs)
        weight = batch.size if batch else 1
        if not self._quotas.enter(call, weight):
            await self._quotas.wait(call, weight)
        try:
            pool = self._fleet.pools.get(call.model)
            if batch and not (pool and pool.takes_batches):
                data = await serve_split(self._dispatcher, body, batch, call, reply)
            else:
                call.unsplit = weight
                serve = self._serve_translated if reply.translator else self._dispatcher.serve
                booking, data = await serve(call, body, prompt_of(body), reply)
                reply.begin(booking)
            if call.hides_usage:
                data = without_usage(data)
            reply.keep_alive &= not self.draining
            reply.end_stream(data) if body.stream else reply.end_whole(data)
            call.is_answered = True
        finally:
            self._quotas.leave(call)

    async def _serve_translated(
        self, call: Call, body: Body, prompt: Prompt, reply: Reply
    ) -> Answer:
        """Agents ask for more output than most contexts hold, so such a limit is lowered."""
        body = within_context(body, self._fleet.longest_context(call.model))
        try:
            return await self._dispatcher.serve(call, body, prompt, reply)
        except ApiError as error:
            if call.has_token or (unlimited := without_refused_limit(body, error)) is None:
                raise
        return await self._dispatcher.serve(call, unlimited, prompt, reply)

    def _record(self, route: str, call: OpenCall, failed: ApiError | None) -> None:
        now = monotonic()
        status, owner = (failed.status, failed.owner or "router") if failed else (200, "none")
        self._quotas.close(call, status, owner, now)
        if self._recorder:
            try:
                self._recorder.finish(route, call, failed, now)
            except Exception:  # it calls the tracing SDK, whose faults must cost no request
                log.exception("a request's record was lost", extra=call.log_fields())
        if status >= 500:
            level = logging.WARNING
        else:
            level = logging.INFO if self._settings.access_log else logging.DEBUG
        if log.isEnabledFor(level):
            fields = call.log_fields(model=call.model, seconds=round(now - call.arrived, 4))
            fields |= accounting.log_fields(call)
            fields |= describe.log_fields(call.timeline, call.arrived, now)
            if failed:
                fields |= {"owner": owner, "code": failed.code, "error": failed.message}
            log.log(level, "%s %d", route, status, extra=fields)
