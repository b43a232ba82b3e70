"""`pdgate router`: wires the parts together, serves, and drains on SIGTERM."""

import asyncio
import contextlib
import logging
import socket
from random import Random
from time import monotonic

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from pydantic import SecretStr

from bootstrap.directory import Directory
from bootstrap.records import Demand, Worker
from pdcore.addresses import is_loopback, join_host_port
from pdcore.config.keyring import snapshot
from pdcore.errors import ApiError
from pdcore.logs import DroppedLines
from pdcore.processes import settle_heap
from pdcore.serving import (
    json_errors,
    listen,
    metrics_response,
    reloading,
    serving,
    stop_signal,
)
from pdcore.tasks import Tasks
from pdcore.tls import server_tls
from router.attempt.dispatch import Dispatcher
from router.attempt.runner import AttemptDeps
from router.attempt.state import Deadlines
from router.client_apis import CLIENT_APIS
from router.metrics import Metrics
from router.placement.fleet import Fleet
from router.placement.placer import Placer
from router.placement.policies import CacheAware, policy_named
from router.scheduler.demand import demand_of
from router.server.access import operators_only
from router.server.admission import Admission
from router.server.edge import Edge
from router.server.routes import Routes
from router.settings import MOST_RUNNING, RouterSettings
from router.tenants.metrics import TenantMetrics
from router.tenants.sections import Sections
from router.traffic.history import Traffic
from router.traffic.recorder import Recorder
from router.traffic.routes import TrafficRoutes
from router.upstream import Upstreams

__all__ = ["RouterSettings", "run"]

log = logging.getLogger(__name__)


def _placer(settings: RouterSettings) -> Placer:
    cache_aware = CacheAware(
        settings.cache_threshold, settings.balance_abs_threshold, settings.balance_rel_threshold
    )
    prefill, decode = (
        policy_named(name or settings.policy, cache_aware, Random())
        for name in (settings.prefill_policy, settings.decode_policy)
    )
    return Placer(Fleet(settings.breaker_rules()), prefill, decode, settings.min_handoff_tokens)


def _admission(settings: RouterSettings) -> Admission:
    running = settings.max_concurrent_requests
    return Admission(
        running if running > 0 else MOST_RUNNING,
        settings.queue_size,
        settings.max_buffered_bytes,
        settings.rate_limit_tokens_per_second,
    )


class Router:
    """The parts of a router, joined together."""

    def __init__(self, settings: RouterSettings, tasks: Tasks) -> None:
        self._settings, self._placer = settings, _placer(settings)
        self._upstreams = Upstreams(
            tasks,
            settings.worker_tls,
            settings.connect_timeout_secs,
            settings.path_timeout_secs,
            self._path_changed,
        )
        self.directory = Directory(
            settings,
            self._worker_changed,
            settings.api_key,
            self._placer.fleet.exclusions,
            self._demand,
        )
        deadlines = Deadlines(
            settings.request_timeout_secs,
            settings.first_token_timeout_secs,
            settings.inter_token_timeout_secs,
        )
        self.dispatcher = Dispatcher(
            AttemptDeps(self._upstreams, self._placer, deadlines, not settings.stream_tool_calls),
            settings.retry_rules(),
            self.directory.suspect,
            resume_from_text=not settings.disable_text_resume,
            rethink=not settings.disable_rethink,
            binds_late=not settings.disable_late_binding,
        )
        self._admission = admission = _admission(settings)
        metrics = Metrics(
            self._placer, admission, settings.prometheus_duration_buckets, [*CLIENT_APIS]
        )
        metrics.held_requests = self.dispatcher.scheduler.held
        metrics.lost_workers = lambda: self.directory.lost
        self._traffic = Traffic()
        self.recorder = Recorder(settings, self._traffic.add)
        self.edge = Edge(
            settings,
            self.directory,
            self._placer.fleet,
            admission,
            self.dispatcher,
            metrics,
            tasks,
            self.recorder,
        )
        self._collectors = CollectorRegistry()
        self._collectors.register(metrics)
        self._collectors.register(
            TenantMetrics(self.edge.tenants, self.edge.models.aliases, self._placer.fleet)
        )
        self._collectors.register(DroppedLines())
        ProcessCollector(registry=self._collectors)
        if settings.reloader:
            self._collectors.register(settings.reloader)
            settings.reloader.subscribe(self._reloaded)

    def _demand(self) -> Demand:
        scheduler = self.dispatcher.scheduler
        return demand_of(self._placer.fleet, scheduler.held(), scheduler.held_tokens())

    def _reloaded(self, sections: Sections | None) -> None:
        self.configure(sections or Sections())
        for worker_id, worker in self.directory.workers.items():
            if worker_id in self._upstreams.origins:
                self._upstreams.update(worker_id, worker.url, self._key_for(worker))

    def _key_for(self, worker: Worker) -> SecretStr | None:
        if worker.capabilities.takes_cluster_token:
            return snapshot(self._settings.cluster_token)
        return worker.api_key or snapshot(self._settings.engine_key())

    def configure(self, sections: Sections) -> None:
        """Apply the file's sections. Open requests, usage and what limits have counted all stay.

        Raises ValueError, having changed nothing.
        """
        if sections.tenants is None and self.edge.tenants.are_listed and not self._settings.api_key:
            raise ValueError(  # a file that is half written must not open the router to everyone
                "tenants: without this section nobody would need a key; if that is meant, "
                "restart the router"
            )
        self.edge.tenants.configure(sections.tenants, monotonic())
        self.edge.models.aliases.configure(sections.models)

    def app(self) -> web.Application:
        app = self.metrics_app()
        app.middlewares.append(operators_only(self._settings, self.edge.tenants))
        unserved = self.dispatcher.unserved
        Routes(self._settings, self.edge, self._placer, self._upstreams, unserved).add_to(app)
        TrafficRoutes(self._settings, self._traffic).add_to(app)
        self.directory.mount(app, self._collectors)
        return app

    def metrics_app(self) -> web.Application:
        app = web.Application(middlewares=[json_errors])
        app.router.add_get("/metrics", self._scrape)
        return app

    async def _scrape(self, request: web.Request) -> web.Response:
        return metrics_response(self._collectors)

    def _worker_changed(self, worker_id: str, worker: Worker | None) -> None:
        fleet = self._placer.fleet
        self.edge.models.fleet_changed()
        if worker is None:  # its open requests may finish
            fleet.remove(worker_id)
            self._upstreams.remove(worker_id)
            return
        old = fleet.worker(worker_id) or worker
        self._upstreams.update(worker_id, worker.url, self._key_for(worker))
        fleet.update(worker, monotonic())
        restarted = old.boot_id and worker.boot_id and old.boot_id != worker.boot_id
        if old.state != "dead" and (worker.state == "dead" or restarted):
            self._upstreams.origins[worker_id].close_idle()  # a lost machine sends no reset
            self.dispatcher.worker_died(worker)

    def _path_changed(self, worker_id: str, is_reachable: bool) -> None:
        fleet = self._placer.fleet
        worker = fleet.worker(worker_id)
        self.edge.models.fleet_changed()
        if fleet.set_reachable(worker_id, is_reachable, monotonic()) and worker and worker.routable:
            news = "works again" if is_reachable else "is cut, so the worker is avoided"
            log.warning("the path from the router to %s %s %s", worker.role, worker.url, news)

    async def drain(self) -> None:
        """Turn unready, let open requests finish, and give the rest an error at the deadline."""
        grace = self._settings.shutdown_grace_period_secs
        log.info("draining %d requests, for at most %g s", self.edge.open_requests, grace)
        self.edge.draining, deadline = True, monotonic() + grace
        while self.edge.open_requests and monotonic() < deadline + 1:
            if monotonic() > deadline:
                message = f"this router shut down, after a grace period of {grace:g} s"
                self.dispatcher.cut_short(ApiError(503, "draining", message))
                self._admission.empty_queue()
            await asyncio.sleep(0.05)


def _warn(settings: RouterSettings) -> None:
    for flag in settings.ignored_flags():
        log.warning("%s has no meaning in pdgate, and is ignored", flag)
    if "bucket" in (settings.policy, settings.prefill_policy, settings.decode_policy):
        log.warning("the policy bucket is served by least_work, which also balances by length")
    sections = settings.reloader and settings.reloader.sections
    has_tenants = isinstance(sections, Sections) and sections.tenants is not None
    if not (settings.api_key or has_tenants or is_loopback(settings.host)):
        log.warning("anyone who can reach %s may generate: consider --api-key", settings.host)


def _drop_silent_clients(listener: socket.socket, write_timeout: float) -> None:
    """The kernel sends the end of a reply, and by default waits for ever for its reader."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = min(int((2 * write_timeout + 10) * 1000), 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


async def run(settings: RouterSettings) -> int:
    _warn(settings)
    tls = server_tls(settings.tls_cert_path, settings.tls_key_path)
    listener = listen(settings.host, settings.port)
    _drop_silent_clients(listener, settings.write_timeout_secs)
    if settings.ca_cert_paths or settings.client_cert_path or settings.worker_ca_file:
        settings.worker_tls()  # a bad file is reported now, not by the first request
    stop = stop_signal()
    async with contextlib.AsyncExitStack() as stack:
        tasks = await stack.enter_async_context(Tasks())
        router = Router(settings, tasks)
        await stack.enter_async_context(reloading(settings.reloader))
        await stack.enter_async_context(router.directory)
        await stack.enter_async_context(router.recorder)
        if settings.prometheus_port not in (None, settings.port):
            host = settings.prometheus_host or settings.host
            second = listen(host, settings.prometheus_port or 0, "--prometheus-port")
            await stack.enter_async_context(serving(router.metrics_app(), second))
        router.edge.attach(await stack.enter_async_context(serving(router.app(), listener, tls)))
        # Without the sweep no deadline holds, and a router that could hang must not stay up.
        sweep = tasks.start(router.dispatcher.sweep_forever(), "sweep")
        sweep.add_done_callback(lambda _: stop.set())
        settle_heap()
        address = join_host_port(settings.host, settings.port)
        log.info("serving on %s://%s", "https" if tls else "http", address)
        await stop.wait()
        if sweep.done():
            return 1
        await router.drain()
    return 0
