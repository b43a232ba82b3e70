"""A node's routes for health, information and control. `workers.api` adds generation."""

import time
from datetime import UTC, datetime
from typing import Any

from aiohttp import web
from pydantic import BaseModel

from bootstrap.records import RoleRequest
from bootstrap.route_table import route_table
from pdcore import VERSION
from pdcore.auth import is_cross_site, require_admin, require_token
from pdcore.bodies import read_model
from pdcore.errors import ApiError, bad_request
from pdcore.serving import Handler, json_errors, json_response, metrics_response
from workers.api.routes import add_routes
from workers.handoff import protocol
from workers.node import timing
from workers.node.backend import EngineBackend
from workers.node.follower import Follower
from workers.node.leader import Leader
from workers.node.metrics import Metrics
from workers.node.network.wire import accept
from workers.node.node import Node

_OPEN = ("/health", "/health_generate", "/ready", "/metrics")
"""These need no token, because Kubernetes and Prometheus have none."""
_LEADER_ONLY = (
    *("/generate", "/v1/{rest:.*}", "/model_info", "/get_model_info", "/get_load"),
    *("/abort_request", "/flush_cache", "/drain", "/role", "/tokenize"),
)


class _Abort(BaseModel):
    rid: str = ""
    abort_all: bool = False


def _mode(role: str) -> str:
    """The role as SGLang's `disaggregation_mode`, which other routers read."""
    return "null" if role == "both" else role


class _NodeRoutes:
    def __init__(self, node: Node, metrics: Metrics) -> None:
        self._node, self._metrics = node, metrics

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # `/link` makes both checks itself, so that its refusal reaches the decode with the reason.
        if request.path not in _OPEN and request.path != "/link":
            require_token(request, token := self._node.settings.cluster_token)
            if not token and is_cross_site(request):
                message = "a web page may call only a router with its --cors-allowed-origins"
                raise ApiError(403, "cross_site", message)
        return await handler(request)

    def main_app(self) -> web.Application:
        app = web.Application(middlewares=[json_errors, self.guard])
        for path, handler in (
            ("/health", self.health),
            ("/ready", self.ready),
            ("/health_generate", self.can_generate),
            ("/server_info", self.server_info),
            ("/get_server_info", self.server_info),
            ("/metrics", self.metrics),
        ):
            app.router.add_get(path, handler)
        return app

    async def health(self, request: web.Request) -> web.Response:
        """Answer 200 while every rank makes progress. Idle ranks are checked with empty plans."""
        node = self._node
        node.require("ready", "draining")
        ranks = [rank.model_dump() for rank in node.rank_statuses()]
        return json_response({"state": node.state, "age_s": round(node.age(), 3), "ranks": ranks})

    async def can_generate(self, request: web.Request) -> web.Response:
        self._node.require("ready")
        return await self.health(request)

    async def ready(self, request: web.Request) -> web.Response:
        """Also fail if the registries refuse the node, so that a rollout stops at a wrong token."""
        reply = await self.can_generate(request)
        if reason := self._node.heartbeats.locked_out:
            raise ApiError(503, "not_ready", reason)
        return reply

    async def metrics(self, request: web.Request) -> web.Response:
        return metrics_response(self._metrics.registry)

    async def server_info(self, request: web.Request) -> web.Response:
        self._node.polled_at = self._node.clock()
        settings, beat = self._node.settings, self._node.heartbeat()
        flags = {"model_path", "page_size"}
        flags |= {"tp_size", "pp_size", "nnodes", "node_rank", "dist_init_addr", "dtype"}
        port = beat and beat.worker.bootstrap_port
        return json_response(
            settings.model_dump(include=flags)
            | {
                "disaggregation_mode": _mode(beat.worker.role if beat else settings.role),
                "disaggregation_bootstrap_port": port or settings.disaggregation_bootstrap_port,
                "version": VERSION,
                "served_model_name": settings.model_name,
                "disaggregation_transfer_backend": "pdgate",
                "dp_size": 1,
                "leader": beat.worker.url if beat else None,
                "pdgate": beat.model_dump(mode="json") if beat else None,
            }
        )


class _LeaderRoutes:
    def __init__(self, leader: Leader, backend: EngineBackend) -> None:
        self._leader, self._backend = leader, backend
        self._started_at = time.time()

    @web.middleware
    async def count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Count open requests, so that a drain waits until their replies have been written."""
        self._leader.open_requests += 1
        try:
            return await handler(request)
        finally:
            self._leader.open_requests -= 1

    async def model_info(self, request: web.Request) -> web.Response:
        settings, model = self._leader.settings, self._leader.model
        return json_response(
            {
                "model_path": settings.model_path,
                "served_model_name": settings.model_name,
                "tokenizer_path": settings.model_path,
                "is_generation": True,
                "disaggregation_mode": _mode(self._leader.role()),
                "model_type": model.checkpoint.config.family if model else None,
                "weight_version": model.checkpoint.fingerprint if model else None,
            }
        )

    async def loads(self, request: web.Request) -> web.Response:
        load = self._leader.running().engine.load()
        own: dict[str, Any] = {
            "dp_rank": 0,
            "num_running_reqs": load.running,
            "num_waiting_reqs": load.waiting,
            "num_waiting_uncached_tokens": load.waiting_tokens,
            "num_used_tokens": load.used_tokens,
            "num_total_tokens": load.used_tokens + load.waiting_tokens,
            "max_total_num_tokens": load.total_tokens,
            "max_running_requests": load.max_running,
            "token_usage": load.used_tokens / load.total_tokens,
        }
        head = {"timestamp": datetime.now(UTC).isoformat(), "version": VERSION}
        return json_response(head | {"process_start_time": self._started_at, "loads": [own]})

    async def old_load(self, request: web.Request) -> web.Response:
        load = self._leader.running().engine.load()
        requests = {"num_reqs": load.running + load.waiting, "num_waiting_reqs": load.waiting}
        tokens = load.used_tokens + load.waiting_tokens
        return json_response([{"dp_rank": 0, **requests, "num_tokens": tokens}])

    async def abort_request(self, request: web.Request) -> web.Response:
        body = await read_model(request, _Abort)
        if not (body.rid or body.abort_all):
            raise bad_request("rid: name a request, or set abort_all", "rid")
        self._backend.abort(None if body.abort_all else body.rid)
        return web.Response()

    async def flush_cache(self, request: web.Request) -> web.Response:
        self._leader.running().engine.flush_cache()
        self._leader.heartbeats.wake()
        return web.Response(text="Cache flushed.\n")

    async def drain(self, request: web.Request) -> web.Response:
        require_admin(request, self._leader.settings.cluster_token)
        self._leader.drain()
        return json_response({"state": self._leader.state}, 202)

    async def change_role(self, request: web.Request) -> web.Response:
        require_admin(request, self._leader.settings.cluster_token)
        self._leader.change_role(await read_model(request, RoleRequest))
        roles = self._leader.running().roles
        fields = {"role": roles.current, "next_role": roles.next, "role_changes": roles.changes}
        return json_response(fields, 202 if roles.next else 200)

    async def route(self, request: web.Request) -> web.Response:
        require_token(request, self._leader.settings.cluster_token)
        return json_response(route_table(self._leader.heartbeat(), request.query))

    async def link(self, request: web.Request) -> web.WebSocketResponse:
        token = self._leader.settings.cluster_token
        socket = await accept(request, token, protocol.VERSION, self._require_engine)
        await self._leader.running().serve_link(request, socket)
        return socket

    def _require_engine(self) -> None:
        # A draining prefill may hold legs whose link has yet to be built.
        self._leader.require("ready", "draining")
        if stopped := self._leader.running().engine.stopped:
            raise ApiError(503, "draining", stopped.message)
        if self._leader.role() != "prefill" and not self._leader.running().roles.changes:
            raise ApiError(409, "not_a_prefill", f"{self._leader.url} is a decode")


def leader_apps(leader: Leader) -> tuple[web.Application, web.Application, web.Application]:
    """The apps for `--port`, for a prefill's bootstrap port and for `--dist-init-addr`."""
    settings, metrics = leader.settings, Metrics(leader)
    backend = EngineBackend(leader, metrics)
    common, own = _NodeRoutes(leader, metrics), _LeaderRoutes(leader, backend)
    main = common.main_app()
    main.middlewares.append(own.count)
    timing.add_to(main, leader.clock, settings.enable_trace, settings.otlp_traces_endpoint)
    add_routes(
        main,
        backend,
        backend.text,
        model_name=settings.model_name,
        role=leader.role,
        default_bootstrap_port=settings.disaggregation_bootstrap_port,
        max_body_bytes=settings.max_payload_size,
    )
    main.add_routes(
        [
            web.get("/model_info", own.model_info),
            web.get("/get_model_info", own.model_info),
            web.get("/v1/loads", own.loads),
            web.get("/get_load", own.old_load),
            web.post("/abort_request", own.abort_request),
            web.get("/flush_cache", own.flush_cache, allow_head=False),
            web.post("/flush_cache", own.flush_cache),
            web.post("/drain", own.drain),
            web.post("/role", own.change_role),
        ]
    )
    link_routes = [web.get("/route", own.route), web.get("/link", own.link)]
    if settings.link_port == settings.port:
        main.add_routes(link_routes)
    bootstrap = web.Application(middlewares=[json_errors])
    bootstrap.add_routes([web.get("/health", common.health), *link_routes])
    joins = web.Application(middlewares=[json_errors])
    joins.router.add_get("/join", leader.followers.handle)
    return main, bootstrap, joins


def follower_app(follower: Follower) -> web.Application:
    async def misdirected(request: web.Request) -> web.Response:
        settings = follower.settings
        joining = f"which it is joining at {settings.dist_init_addr}"
        leader = follower.leader.worker.url if follower.leader else joining
        message = f"this is node {settings.node_rank} of a worker; ask its leader, {leader}"
        raise ApiError(421, "not_the_leader", message, owner="router")

    app = _NodeRoutes(follower, Metrics(follower)).main_app()
    app.add_routes([web.route("*", path, misdirected) for path in _LEADER_ONLY])
    return app
