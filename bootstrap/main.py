"""`pdgate bootstrap`: a standalone registry."""

import logging

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector

from bootstrap.api.app import Routes
from bootstrap.api.metrics import Collector
from bootstrap.running.journal import Journal
from bootstrap.running.registry import Registry
from bootstrap.settings import RegistrySettings
from pdcore.addresses import Endpoint
from pdcore.logs import DroppedLines
from pdcore.processes import settle_heap
from pdcore.serving import (
    json_errors,
    json_response,
    listen,
    metrics_response,
    reloading,
    serving,
    stop_signal,
)
from pdcore.tls import server_tls

__all__ = ["RegistrySettings", "build_app", "run"]

log = logging.getLogger(__name__)


def build_app(registry: Registry, settings: RegistrySettings) -> web.Application:
    metrics = CollectorRegistry()
    metrics.register(Collector(registry))
    metrics.register(DroppedLines())
    ProcessCollector(registry=metrics)
    if settings.reloader:
        metrics.register(settings.reloader)

    async def health(_: web.Request) -> web.Response:
        return json_response({"status": "ok", "settled": registry.settled})

    async def scrape(_: web.Request) -> web.Response:
        return metrics_response(metrics)

    app = web.Application(middlewares=[json_errors])
    app.add_routes([web.get("/health", health), web.get("/metrics", scrape)])
    Routes(registry, settings.cluster_token, read_only_token=settings.read_only_token).add_to(app)
    return app


async def run(settings: RegistrySettings) -> None:
    tls = server_tls(settings.tls_cert_path, settings.tls_key_path)
    stop, listener = stop_signal(), listen(settings.host, settings.port)
    registry = Registry(settings, Journal().note)
    app = build_app(registry, settings)
    async with reloading(settings.reloader), registry, serving(app, listener, tls):
        # Records replace one another without cycles, so frequent collections would find nothing.
        settle_heap(threshold=50_000)
        address = Endpoint(settings.host, settings.port, "https" if tls else "http")
        log.info("the registry is at %s", address)
        await stop.wait()
