"""The router's other routes: health, models, and sglang-router's information routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from aiohttp import web
from pydantic import BaseModel, Field

from bootstrap.records import Worker
from pdcore import VERSION
from pdcore.auth import keys_of, presents, require_admin
from pdcore.bodies import read_model
from pdcore.errors import ApiError, bad_request
from pdcore.serving import json_response
from router.client_apis import CLIENT_APIS
from router.placement.placer import Placer
from router.request.ids import LONGEST_ID
from router.server.access import cors_headers, require_key, require_tenant
from router.server.edge import Edge
from router.settings import RouterSettings
from router.tenants.table import Tenant
from router.upstream import Leg, Upstreams

ASK_S = 10.0
_AT_ONCE = 64
_FLUSH_PATHS = {"vllm-nixl": "/reset_prefix_cache", "vllm-mooncake": "/reset_prefix_cache"}


class _Abort(BaseModel):
    rid: str = Field(default="", max_length=LONGEST_ID)
    abort_all: bool = False


@dataclass(frozen=True)
class Routes:
    settings: RouterSettings
    edge: Edge
    placer: Placer
    upstreams: Upstreams
    unserved: Callable[[str], ApiError]
    started: int = field(default_factory=lambda: int(time.time()))
    abort: Callable[[str | None, Tenant | None], int] = lambda name, tenant: 0
    """Ends open requests, as `LocalQuotas.abort` does. Callers of release 0.1.0 give none."""
    catch_up: Callable[[], Awaitable[None]] | None = None
    """Waits for the other processes' latest requests. Call it only after checking the key."""

    def add_to(self, app: web.Application) -> None:
        add = app.router
        for path in CLIENT_APIS:
            add.add_post(path, partial(self.edge.generate, path))
            add.add_route("OPTIONS", path, self.preflight)
        add.add_get("/v1/models", self.models)
        add.add_route("OPTIONS", "/v1/models", self.preflight)
        add.add_get("/v1/models/{name:.+}", self.model)
        for path in ("/health", "/liveness"):
            add.add_get(path, self.liveness)
        for path in ("/readiness", "/health_generate"):
            add.add_get(path, self.readiness)
        for prefix in ("/", "/get_"):
            add.add_get(prefix + "model_info", self.model_info)
            add.add_get(prefix + "server_info", self.server_info)
        add.add_get("/get_loads", self.loads)
        add.add_post("/flush_cache", self.flush_cache)
        add.add_post("/abort_request", self.abort_request)

    def _workers(self) -> list[Worker]:
        workers = (targets[0].worker for targets in self.placer.fleet.targets.values())
        return [worker for worker in workers if worker.state != "follower"]

    def _require_client(self, request: web.Request) -> Tenant | None:
        """The tenant of the file whose key the request presents, or None for any other client."""
        tenants = self.edge.tenants
        if not tenants.are_listed:
            require_key(request, self.settings)
            return None
        tenant = require_tenant(request, self.settings, tenants)
        return None if tenant is tenants.default else tenant

    async def preflight(self, request: web.Request) -> web.Response:
        headers = cors_headers(request, self.settings)
        if headers:
            asked = request.headers.get("Access-Control-Request-Headers", "")
            headers["Access-Control-Allow-Headers"] = asked if asked.isascii() else ""
            headers["Access-Control-Allow-Methods"] = "GET, POST"
        return web.Response(status=204, headers=headers)

    async def liveness(self, request: web.Request) -> web.Response:
        return web.Response(text="OK")

    async def readiness(self, request: web.Request) -> web.Response:
        """Ready if any model can be served, so that one model's trouble does not hide the rest."""
        fleet, workers = self.placer.fleet, self._workers()
        counts = {
            "healthy_workers": sum(worker.routable for worker in workers),
            "total_workers": len(workers),
        }
        if self.edge.draining:
            reason = "this router is shutting down"
        elif any(fleet.status(model).serving for model in fleet.pools):
            return json_response({"status": "ready", **counts})
        elif self.settings.api_key or self.edge.tenants.are_listed:
            # This route is open, and a cause can quote a worker's log.
            reason = "insufficient healthy workers"
        else:
            reason = self.unserved(next(iter(fleet.pools), "")).message
        return json_response({"status": "not ready", "reason": reason, **counts}, 503)

    def _cards(self, tenant: Tenant | None) -> dict[str, dict[str, object]]:
        lengths: dict[str, list[int]] = {model: [] for model in self.placer.fleet.pools}
        for worker in self._workers():
            for name in worker.names if worker.max_model_len else ():
                lengths[name].append(worker.max_model_len)
        served = {model: self.placer.fleet.status(model).serving for model in lengths}
        names = {model: [model] for model in lengths}
        names |= {
            name: [*alias.weights] for name, alias in self.edge.models.aliases.by_name.items()
        }
        head = {"object": "model", "created": self.started, "owned_by": "pdgate"}
        return {
            name: {"id": name, **head}
            | {"max_model_len": min((n for m in models for n in lengths.get(m, ())), default=None)}
            | {"serving": any(map(served.get, models))}
            for name, models in sorted(names.items())
            if not tenant or tenant.may_use(name)
        }

    async def models(self, request: web.Request) -> web.Response:
        cards = self._cards(self._require_client(request))
        listed = {"object": "list", "data": list(cards.values())}
        return json_response(listed, headers=cors_headers(request, self.settings))

    async def model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if card := self._cards(self._require_client(request)).get(name):
            return json_response(card)
        message = f"model: {name[:200]!r} is not served here"
        raise ApiError(404, "model_not_found", message, param="model")

    async def server_info(self, request: web.Request) -> web.Response:
        self._require_client(request)
        counts = {"routers_count": 1, "workers_count": len(self._workers())}
        return json_response({"router_manager": True, **counts, "version": VERSION})

    async def model_info(self, request: web.Request) -> web.Response:
        """Ask a worker. If its engine has no such route, answer from the registry's record."""
        tenant = self._require_client(request)
        ready = [worker for worker in self._workers() if worker.routable]
        if tenant and tenant.models is not None:
            models = self.edge.models.aliases.models_behind(tenant.models)
            if not (ready := [worker for worker in ready if not models.isdisjoint(worker.names)]):
                message = "no worker is ready for this tenant's models"
                raise ApiError(503, "no_worker_available", message, owner="router")
        if not ready:
            raise self.unserved("")
        worker = min(ready, key=lambda worker: worker.role != "prefill")
        origin = self.upstreams.origins[worker.id]
        for path in ("/model_info", "/get_model_info"):
            if (leg := await self.upstreams.fetch(origin, path, timeout=ASK_S)).status == 200:
                return web.Response(body=origin.redact(leg.body), content_type="application/json")
        names = {"model_path": worker.model, "served_model_name": worker.model}
        return json_response(names | {"is_generation": True})

    async def loads(self, request: web.Request) -> web.Response:
        """The prompt tokens that each worker holds or has yet to compute."""
        if self.edge.tenants.are_listed and not self.settings.api_key:
            require_admin(request, self.settings.cluster_token)
        require_key(request, self.settings)
        if self.catch_up:
            await self.catch_up()
        loads = [
            {
                "worker": targets[0].worker.url,
                "load": sum(t.queued + t.held + t.others.queued + t.others.held for t in targets),
                "requests": sum(target.load for target in targets),
            }
            for targets in self.placer.fleet.targets.values()
            if targets[0].worker.state != "follower"
        ]
        return json_response({"workers": loads})

    async def abort_request(self, request: web.Request) -> web.Response:
        """A client may end a request by its id, and an admin all. A tenant ends only its own."""
        order = await read_model(request, _Abort, limit=2**16)
        token, tenant = self.settings.cluster_token, self.edge.tenants.with_key(keys_of(request))
        if order.abort_all and not tenant:
            require_admin(request, token)
        elif not (token and presents(request, token)):
            self._require_client(request)
        if not (order.abort_all or order.rid):
            raise bad_request("rid: give a request's id, or set abort_all", "rid")
        if self.catch_up:
            await self.catch_up()
        name = None if order.abort_all else order.rid
        return json_response({"aborted": self.abort(name, tenant)})

    async def flush_cache(self, request: web.Request) -> web.Response:
        require_admin(request, self.settings.cluster_token)
        workers, turns = [w for w in self._workers() if w.routable], asyncio.Semaphore(_AT_ONCE)
        origins = dict(self.upstreams.origins)

        async def flush(worker: Worker) -> Leg:
            path = _FLUSH_PATHS.get(worker.dialect or "", "/flush_cache")
            async with turns:
                leg = await self.upstreams.fetch(origins[worker.id], path, b"{}", timeout=ASK_S)
            if leg.status == 200:
                self.placer.fleet.forget_cache(worker.id)
            return leg

        legs = await asyncio.gather(*map(flush, workers))
        failed = [
            {"worker": worker.url, "error": leg.why or f"HTTP {leg.status}"}
            for worker, leg in zip(workers, legs, strict=True)
            if leg.status != 200
        ]
        flushed = len(workers) - len(failed)
        report = {
            "status": "partial_success" if failed else "success",
            "message": f"flushed the cache of {flushed} of {len(workers)} workers",
            "workers_flushed": flushed,
            "total_http_workers": len(workers),
            "total_workers": len(self._workers()),
        }
        return json_response(report | {"failed": failed}, 206 if failed else 200)
