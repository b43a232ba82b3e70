"""`pdgate router`: wires the parts together, serves, and drains on SIGTERM."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator
from time import monotonic

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector

from bootstrap.directory import Directory
from bootstrap.records import Demand, Worker
from pdcore.addresses import is_loopback, is_wildcard, join_host_port
from pdcore.errors import ApiError, FatalError
from pdcore.logs import DroppedLines
from pdcore.processes import settle_heap
from pdcore.serving import (
    http_server,
    json_errors,
    listen,
    metrics_response,
    reloading,
    serving,
    stop_signal,
)
from pdcore.settings import load
from pdcore.tasks import Tasks
from pdcore.tls import server_tls
from router.attempt.bookings import LocalBookings
from router.client_apis import CLIENT_APIS
from router.metrics import Metrics
from router.processes.messages import Overview
from router.processes.parent import EdgeProcesses, Hooks
from router.processes.requests import Shared
from router.scheduler.demand import demand_of
from router.server.access import operators_only
from router.server.edge import Edge
from router.server.quotas import LocalQuotas
from router.server.routes import Routes
from router.settings import RouterSettings
from router.tenants.metrics import TenantMetrics
from router.tenants.sections import Sections
from router.traffic.history import Traffic
from router.traffic.recorder import Recorder
from router.traffic.routes import TrafficRoutes
from router.wiring import Workers, admission_for, placer_for

__all__ = ["RouterSettings", "run", "running_router"]

log = logging.getLogger(__name__)


class Router:
    """The parts of a router, joined together.

    With several processes, this is the parent. Its own `edge` then gets no generation requests.
    """

    def __init__(self, settings: RouterSettings, tasks: Tasks) -> None:
        self.url = ""
        """Where a client on this machine finds it, once it serves."""
        self._settings, self._tasks, self._placer = settings, tasks, placer_for(settings)
        fleet = self._placer.fleet
        self._edges: EdgeProcesses | None = None
        self.directory = directory = Directory(
            settings, self._worker_changed, settings.api_key, fleet.exclusions, self._demand
        )
        self._bookings = bookings = LocalBookings(
            self._placer,
            settings.deadlines(),
            settings.retry_rules(),
            directory.suspect,
            binds_late=not settings.disable_late_binding,
        )
        self._workers = Workers(settings, tasks, self._placer, self._path_changed, bookings)
        self.dispatcher = self._workers.dispatcher
        self._quotas = quotas = LocalQuotas(admission_for(settings), settings.longest_queue_wait())
        metrics = Metrics(
            self._placer, quotas.admission, settings.prometheus_duration_buckets, [*CLIENT_APIS]
        )
        metrics.held_requests = bookings.scheduler.held
        metrics.lost_workers = lambda: directory.lost
        self._traffic = Traffic()
        self.recorder = Recorder(settings, self._traffic.add)
        self.edge = Edge(
            settings, directory, fleet, quotas, self.dispatcher, metrics, tasks, self.recorder
        )
        if settings.processes > 1:
            tenants, aliases = self.edge.tenants, self.edge.models.aliases
            shared = Shared(quotas, bookings, metrics, tenants, aliases)
            hooks = Hooks(self._overview, self._path_changed, self._traffic.add)
            self._edges = EdgeProcesses(settings, shared, hooks, tasks)
        self._collectors = self._collectors_with(metrics)
        if settings.reloader:
            settings.reloader.subscribe(self._reloaded)

    def _collectors_with(self, metrics: Metrics) -> CollectorRegistry:
        collectors, edge = CollectorRegistry(), self.edge
        collectors.register(metrics)
        collectors.register(TenantMetrics(edge.tenants, edge.models.aliases, self._placer.fleet))
        if self._edges:
            collectors.register(self._edges.metrics)
        else:
            collectors.register(DroppedLines())
            ProcessCollector(registry=collectors)
        if self._settings.reloader:
            collectors.register(self._settings.reloader)
        return collectors

    def _demand(self) -> Demand:
        scheduler = self._bookings.scheduler
        return demand_of(self._placer.fleet, scheduler.held(), scheduler.held_tokens(), monotonic())

    def _overview(self) -> Overview:
        directory, unreachable = self.directory, frozenset(self._placer.fleet.unreachable)
        return Overview(directory.settled, tuple(directory.lost), unreachable, self.edge.draining)

    def _reloaded(self, sections: Sections | None) -> None:
        self.configure(sections or Sections())
        self._workers.refresh_keys()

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
        if self._edges:
            self._edges.configure(sections)

    def app(self) -> web.Application:
        settings, app = self._settings, self.metrics_app()
        app.middlewares.insert(1, operators_only(settings, self.edge.tenants))
        upstreams, unserved = self._workers.upstreams, self.dispatcher.unserved
        abort, catch_up = self._quotas.abort, self._edges.catch_up if self._edges else None
        Routes(
            settings, self.edge, self._placer, upstreams, unserved, abort=abort, catch_up=catch_up
        ).add_to(app)
        TrafficRoutes(settings, self._traffic, self._flush_traffic).add_to(app)
        self.directory.mount(app, self._collectors)
        return app

    def metrics_app(self) -> web.Application:
        app = web.Application(middlewares=[json_errors])
        if self._edges:
            app.middlewares.append(self._edges.middleware())
        app.router.add_get("/metrics", self._scrape)
        return app

    async def _scrape(self, request: web.Request) -> web.Response:
        if self._edges:
            await self._edges.collect()
        return metrics_response(self._collectors)

    async def _flush_traffic(self) -> None:
        if self._edges:
            await self._edges.collect(with_traffic=True)
        else:
            self.recorder.flush()

    def _worker_changed(self, worker_id: str, worker: Worker | None) -> None:
        self.edge.models.fleet_changed()
        self._workers.update(worker_id, worker)
        if self._edges:
            self._edges.worker_changed(worker_id, worker)

    def _path_changed(self, worker_id: str, is_reachable: bool) -> None:
        fleet = self._placer.fleet
        worker = fleet.worker(worker_id)
        self.edge.models.fleet_changed()
        if fleet.set_reachable(worker_id, is_reachable, monotonic()) and worker and worker.routable:
            news = "works again" if is_reachable else "is cut, so the worker is avoided"
            log.warning("the path from the router to %s %s %s", worker.role, worker.url, news)
        if self._edges:
            self._edges.share_overview()

    @contextlib.asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[list[asyncio.Task[None]]]:
        """Serve until the block ends. Raises FatalError.

        Gives the tasks that enforce deadlines. If one ends, the router could hang, and must stop.
        """
        settings = self._settings
        tls = server_tls(settings.tls_cert_path, settings.tls_key_path)
        _drop_silent_clients(listener, settings.write_timeout_secs)
        if settings.ca_cert_paths or settings.client_cert_path or settings.worker_ca_file:
            settings.worker_tls()  # a bad file is reported now, not by the first request
        scheme, port = "https" if tls else "http", listener.getsockname()[1]
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_async_context
            stack.callback(self._workers.close)
            await enter(self.directory)
            await enter(self.recorder)
            if settings.prometheus_port not in (None, port):
                host = settings.prometheus_host or settings.host
                second = listen(host, settings.prometheus_port or 0, "--prometheus-port")
                await enter(serving(self.metrics_app(), second))
            vital = [self._tasks.start(self.dispatcher.sweep_forever(), "sweep")]
            if self._edges:
                server = await enter(http_server(self.app()))
                vital.append(await enter(self._edges.running(server, listener)))
            else:
                self.edge.attach(await enter(serving(self.app(), listener, tls)))
            log.info("serving on %s://%s", scheme, join_host_port(settings.host, port))
            host = "localhost" if is_wildcard(settings.host) else settings.host
            self.url = f"{scheme}://{join_host_port(host, port)}"
            yield vital

    async def ready(self, timeout: float = 60.0) -> None:
        """Wait until some model can be served. Raises FatalError with the reason if none can."""
        fleet, deadline = self._placer.fleet, monotonic() + timeout
        while not any(fleet.status(model).serving for model in fleet.pools):
            if monotonic() > deadline:
                raise FatalError(fleet.unserved(next(iter(fleet.pools), "")).message)
            await asyncio.sleep(0.02)

    async def drain(self) -> None:
        """Turn unready, let open requests finish, and give the rest an error at the deadline."""
        grace, calls = self._settings.shutdown_grace_period_secs, self._quotas.calls
        self.edge.draining = True
        if self._edges:
            self._edges.share_overview()
            await self._edges.catch_up()
        log.info("draining %d requests, for at most %g s", len(calls), grace)
        deadline = monotonic() + grace
        while calls and monotonic() < deadline + 1:
            if monotonic() > deadline:
                message = f"this router shut down, after a grace period of {grace:g} s"
                self.dispatcher.cut_short(error := ApiError(503, "draining", message))
                self._quotas.admission.empty_queue()
                if self._edges:
                    self._edges.cut_short(error)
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
    listener, stop = listen(settings.host, settings.port), stop_signal()
    async with Tasks() as tasks, reloading(settings.reloader):
        router = Router(settings, tasks)
        async with router.serving(listener) as vital:
            for task in vital:
                task.add_done_callback(lambda _: stop.set())
            settle_heap()
            await stop.wait()
            if any(task.done() for task in vital):
                return 1
            await router.drain()
    return 0


@contextlib.asynccontextmanager
async def _only_while(vital: list[asyncio.Task[None]]) -> AsyncIterator[None]:
    """Cancel the block and raise FatalError if one of these tasks ends."""
    limit = asyncio.timeout(None)  # a timeout tells its own cancellation from the caller's

    def interrupt(_: object) -> None:
        if is_inside and not limit.expired():
            limit.reschedule(0)

    is_inside = True
    try:
        async with limit:
            for task in vital:
                task.add_done_callback(interrupt)
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        raise FatalError("the router stopped after an internal error; see the log") from None
    finally:
        is_inside = False


@contextlib.asynccontextmanager
async def running_router(*flags: object) -> AsyncIterator[Router]:
    """Run a router on the caller's event loop, with the flags and variables of `pdgate router`.

    With no port given, it takes a free one: see `Router.url`. It leaves the program's signals,
    logging and limits alone, and drains when the block ends. Raises FatalError, which also
    interrupts the block if the router cannot go on.
    """
    settings = load(RouterSettings, "pdgate router", [str(flag) for flag in flags])
    _warn(settings)
    port = settings.port if "port" in settings.model_fields_set else 0
    with listen(settings.host, port) as listener:
        async with Tasks() as tasks, settings.reloader or contextlib.nullcontext():
            router = Router(settings, tasks)
            async with router.serving(listener) as vital, _only_while(vital):
                yield router
                await router.drain()
