"""The registry's HTTP routes, served by `pdgate bootstrap` and by every router."""

import asyncio
import contextlib
import logging
import math
import re
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from aiohttp import web
from pydantic import SecretStr

from bootstrap.api import dashboard, listings
from bootstrap.api.pacing import BodyReader, Pacer
from bootstrap.api.status import status_of, with_warnings
from bootstrap.records import Heartbeat, Role, RoleRequest, Suspicion, Worker
from bootstrap.replication.following import Following
from bootstrap.roles.reports import DemandReport
from bootstrap.route_table import route_of
from bootstrap.running.registry import Registry
from bootstrap.specs import WorkerSpec, ignored_fields
from bootstrap.state.serving import Exclusions, sidelined
from bootstrap.state.table import not_found
from pdcore.addresses import Endpoint, is_loopback, is_wildcard
from pdcore.auth import key_refusal, presents, require_admin, require_token
from pdcore.bodies import validate
from pdcore.errors import ApiError, bad_request
from pdcore.serving import json_response

log = logging.getLogger(__name__)

MAX_HEARTBEAT_BYTES = 2**22
MAX_HEARTBEAT_VALUES = 100_000
"""About three times those of a heartbeat in which every list is full."""
MAX_SPEC_BYTES, MAX_SPEC_VALUES = 2**20, 10_000
MAX_WAIT_S = 30.0
_ID = re.compile(r"[0-9a-f]{12}")


class Routes:
    """The handlers. Each checks the caller's token itself."""

    def __init__(
        self,
        source: Registry | Following,
        token: SecretStr | None,
        key: SecretStr | None = None,
        exclusions: Callable[[], Exclusions] = Exclusions,
        read_only_token: SecretStr | None = None,
    ) -> None:
        self._source, self._token, self._key = source, token, key
        self._exclusions, self._read_only_token = exclusions, read_only_token
        self._reports = BodyReader(MAX_HEARTBEAT_BYTES, MAX_HEARTBEAT_VALUES)
        self._specs = BodyReader(MAX_SPEC_BYTES, MAX_SPEC_VALUES)
        # Routers that copy the whole table do not wait behind people who read it.
        self._listings, self._copies = Pacer(), Pacer()
        self._connections: weakref.WeakSet[asyncio.Task[None]] = weakref.WeakSet()

    def add_to(self, app: web.Application) -> None:
        routes = [
            web.put("/ranks", self._heartbeat),
            web.put("/demand", self._demand),
            web.get("/incidents", self._incidents),
            web.get("/route", self._route),
            web.get("/status", self._status),
            web.get("/targets", self._targets),
            web.get("/watch", self._watch),
        ]
        for path in ("/workers", "/workers/"):
            routes += [web.get(path, self._list), web.post(path, self._enlist)]
        routes += [
            web.post("/workers/{id:.+}/drain", self._drain),
            web.post("/workers/{id:.+}/check", self._check),
            web.post("/workers/{id:.+}/role", self._set_role),
            web.get("/workers/{id:.+}", self._get),
            web.put("/workers/{id:.+}", self._update),
            web.delete("/workers/{id:.+}", self._remove),
        ]
        app.add_routes(routes + dashboard.routes())

    def _require_reader(self, request: web.Request) -> None:
        if self._read_only_token and presents(request, self._read_only_token):
            return
        if self._token:
            require_token(request, self._token)
        elif self._key and not presents(request, self._key) and not self._is_admin(request):
            raise key_refusal()

    def _is_admin(self, request: web.Request) -> bool:
        with contextlib.suppress(ApiError):
            require_admin(request, self._token)
            return True
        return False

    def _id(self, text: str) -> str:
        """A worker's id, given that or its URL."""
        text = text.strip().rstrip("/")
        if _ID.fullmatch(text.lower()):
            return self._source.resolve(text.lower())
        try:
            return self._source.resolve(Endpoint.parse(text).worker_id)
        except ValueError:
            raise not_found(text.rpartition("@")[2]) from None

    def _worker(self, text: str) -> Worker:
        if worker := self._source.workers.get(self._id(text)):
            return worker
        raise not_found(text)

    def _id_to_change(self, request: web.Request) -> str:
        """A call can arrive long after it was given up, so it may name the start that it is for."""
        worker_id, boot_id = self._id(request.match_info["id"]), request.query.get("boot_id", "")
        worker = self._source.workers.get(worker_id)
        if worker and worker.capabilities.sends_heartbeats and "" < boot_id < worker.boot_id:
            raise ApiError(409, "stale_boot", f"{worker.url} has started again since that boot")
        return worker_id

    async def _heartbeat(self, request: web.Request) -> web.Response:
        try:
            require_admin(request, self._token)
        except ApiError:
            source = self._source
            (source if isinstance(source, Registry) else source.own).refused_heartbeats += 1
            raise
        beat = await self._reports.read(request, partial(validate, Heartbeat))
        if request.task not in self._connections:
            _require_reachable(beat, request)
            # A node keeps this connection open, so its closing is the first sign of a kill.
            worker_id = beat.worker.id
            request.task.add_done_callback(lambda _: self._source.suspect(worker_id))
            self._connections.add(request.task)
        reply = await self._source.heartbeat(beat)
        return web.Response(body=reply.model_dump_json().encode(), content_type="application/json")

    async def _list(self, request: web.Request) -> web.Response:
        self._require_reader(request)
        return await self._listings.run(
            lambda: json_response(listings.workers(self._with_warnings(), self._source.settled))
        )

    async def _get(self, request: web.Request) -> web.Response:
        self._require_reader(request)

        def reply() -> web.Response:
            worker = self._worker(request.match_info["id"])
            return json_response(listings.worker(self._with_warnings()[worker.id]))

        return await self._listings.run(reply)

    def _with_warnings(self) -> dict[str, Worker]:
        workers, excluded = self._source.workers, self._exclusions()
        return with_warnings(workers, {**excluded.slow, **sidelined(workers.values(), excluded)})

    async def _enlist(self, request: web.Request) -> web.Response:
        require_admin(request, self._token)
        spec, ignored = await self._specs.read(request, _read_spec)
        return _listed(spec, ignored, await self._source.enlist(spec))

    async def _update(self, request: web.Request) -> web.Response:
        """Like posting it again, but what the body leaves out stays as it is."""
        require_admin(request, self._token)
        worker = self._worker(request.match_info["id"])
        changes, ignored = await self._specs.read(
            request, lambda fields: _read_spec(fields | {"url": worker.url})
        )
        return _listed(changes, ignored, await self._source.update(worker, changes))

    async def _remove(self, request: web.Request) -> web.Response:
        require_admin(request, self._token)
        worker_id = self._id_to_change(request)
        behind = await self._source.remove(worker_id)
        return json_response(_accepted(worker_id, "removed; open requests finish", behind), 202)

    async def _drain(self, request: web.Request) -> web.Response:
        require_admin(request, self._token)
        worker_id = self._id_to_change(request)
        behind = await self._source.drain(worker_id)
        return json_response(_accepted(worker_id, "draining; open requests finish", behind), 202)

    async def _check(self, request: web.Request) -> web.Response:
        require_admin(request, self._token)
        suspicion = await self._reports.read(request, partial(validate, Suspicion), optional=True)
        worker = self._worker(request.match_info["id"])
        self._source.suspect(worker.id, suspicion.incident)
        return json_response(_accepted(worker.id, "it is being probed", []), 202)

    async def _set_role(self, request: web.Request) -> web.Response:
        require_admin(request, self._token)
        role_request = await self._specs.read(request, _read_role)
        worker = self._worker(self._id_to_change(request))
        message = _role_message(worker, role_request.role, self._source.workers.values())
        await self._source.set_role(worker, role_request)
        return json_response(_accepted(worker.id, message, []), 202)

    async def _demand(self, request: web.Request) -> web.Response:
        require_admin(request, self._token)
        registry = self._registry()
        report = await self._reports.read(request, partial(validate, DemandReport))
        body = registry.roles.report(report).model_dump_json().encode()
        return web.Response(body=body, content_type="application/json")

    def _registry(self) -> Registry:
        if not isinstance(self._source, Registry):
            raise ApiError(421, "not_a_registry", "this router follows a registry; follow that one")
        return self._source

    async def _route(self, request: web.Request) -> web.Response:
        self._require_reader(request)
        if not (name := request.query.get("worker")):
            raise bad_request("name the worker by its id or URL: /route?worker=ID", "worker")
        worker = self._worker(name)
        worker = self._source.workers.get(worker.leader, worker)
        return json_response(route_of(worker, request.query))

    async def _incidents(self, request: web.Request) -> web.Response:
        self._require_reader(request)
        return await self._listings.run(
            lambda: json_response({"incidents": listings.incidents(self._source.incidents())})
        )

    async def _status(self, request: web.Request) -> web.Response:
        self._require_reader(request)
        return await self._listings.run(self._status_reply)

    def _status_reply(self) -> web.Response:
        source = self._source
        status = status_of(
            source.workers,
            source.incidents(),
            source.problems(),
            source.settled,
            self._exclusions(),
            source.lost,
            source.started,
            source.balance,
        )
        body = status.model_dump_json().encode()
        headers = {"Cache-Control": "no-store"}
        return web.Response(body=body, content_type="application/json", headers=headers)

    async def _targets(self, request: web.Request) -> web.Response:
        self._require_reader(request)
        if not self._source.settled:  # Prometheus keeps its targets when it gets an error.
            raise ApiError(503, "not_settled", "the registry has just started; ask again")
        return await self._listings.run(
            lambda: json_response(listings.targets(self._source.workers))
        )

    async def _watch(self, request: web.Request) -> web.Response:
        self._require_reader(request)
        registry = self._registry()
        cursor = request.query.get("cursor", "")
        await registry.feed.wait(cursor, _seconds(request.query.get("wait", "0")))
        keys = request.query.get("keys") == "true" and self._is_admin(request)

        def reply() -> web.Response:
            changes = registry.feed.changes(cursor, settled=registry.settled, keys=keys)
            changes = changes.model_copy(update={"started": registry.started})
            body = changes.model_dump_json(exclude_defaults=True).encode()
            return web.Response(body=body, content_type="application/json")

        return reply() if registry.feed.is_recent(cursor) else await self._copies.run(reply)


def _read_spec(fields: dict[str, Any]) -> tuple[WorkerSpec, list[str]]:
    return validate(WorkerSpec, fields), ignored_fields(fields)


def _read_role(fields: dict[str, Any]) -> RoleRequest:
    role = fields.get("role")
    fields |= {"role": role.strip().lower()} if isinstance(role, str) else {}
    return validate(RoleRequest, fields | {"reason": fields.get("reason") or "an operator asked"})


def _role_message(worker: Worker, role: Role, workers: Iterable[Worker]) -> str:
    if worker.role == role and not worker.next_role:
        return f"it is a {role} already"
    peers = (w for w in workers if (w.model, w.role) == (worker.model, worker.role))
    is_last = not any(peer.routable and peer.id != worker.id for peer in peers)
    warning = f"; {worker.model} will have no {worker.role} left" if is_last else ""
    return f"it is becoming a {role}; open requests finish{warning}"


def _listed(spec: WorkerSpec, ignored: list[str], behind: list[str]) -> web.Response:
    location, message = f"/workers/{spec.id}", "it gets traffic once a probe finds it ready"
    if ignored:
        warning = f"these fields have no effect in pdgate: {', '.join(ignored)}"
        log.warning("worker %s: %s", spec.url, warning)
        message += f"; {warning}"
    reply = _accepted(spec.id, message, behind) | {"url": spec.url, "location": location}
    reply |= {"ignored_fields": ignored} if ignored else {}
    return json_response(reply, 202, {"Location": location})


def _accepted(worker_id: str, message: str, behind: list[str]) -> dict[str, Any]:
    reply = {"status": "accepted", "worker_id": worker_id, "message": message}
    return reply | ({"registries_behind": behind} if behind else {})


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return min(seconds, MAX_WAIT_S)
    raise bad_request("wait must be a number of seconds", "wait")


def _require_reachable(beat: Heartbeat, request: web.Request) -> None:
    """Workers on several machines that all advertise loopback would pass for one."""
    host, peer = Endpoint.parse(beat.worker.url).host, request.remote or ""
    here = request.get_extra_info("sockname", ("",))[0]
    if (is_loopback(host) or is_wildcard(host)) and not (is_loopback(peer) or peer == here):
        message = (
            f"{beat.worker.url} cannot be reached from here: set the worker's --advertise-host"
        )
        raise bad_request(message, "worker.url")
