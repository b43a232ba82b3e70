"""`pdgate worker`: one node of a worker."""

import asyncio
import contextlib
import logging
import socket
import ssl

from pdcore.addresses import Endpoint, is_wildcard
from pdcore.serving import listen, reloading, serving, stop_signal
from pdcore.tls import server_tls
from workers.extra import require_worker_extra
from workers.settings import WorkerSettings

__all__ = ["WorkerSettings", "run"]

log = logging.getLogger(__name__)


async def run(settings: WorkerSettings) -> int:
    require_worker_extra()
    from workers.node.app import follower_app, leader_apps
    from workers.node.follower import Follower
    from workers.node.leader import Leader

    tls = server_tls(settings.ssl_certfile, settings.ssl_keyfile)
    listeners = _listen(settings)
    node = Follower(settings) if settings.node_rank else Leader(settings)
    apps = leader_apps(node) if isinstance(node, Leader) else (follower_app(node),)
    secured: list[ssl.SSLContext | None] = [tls, None, None]

    async def drain_on(signal: asyncio.Event) -> None:
        await signal.wait()
        node.drain()

    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(reloading(settings.reloader))
        for app, listener, context in zip(apps, listeners, secured, strict=False):
            if listener:
                await stack.enter_async_context(serving(app, listener, context))
        node.tasks.start(drain_on(stop_signal()), "drain on a signal")
        await node.run()
    if incident := node.incident:
        for cause in incident.consequences:
            log.warning("as a consequence, %s", cause)
        log.error("%s", incident)
        return 1
    log.info("%s has stopped", node.url)
    return 0


def _listen(settings: WorkerSettings) -> list[socket.socket | None]:
    """Bind `--port`, and a leader's bootstrap port and `--dist-init-addr` if it has them."""
    main, links, joins = listen(settings.host, settings.port), None, None
    if settings.node_rank == 0 and settings.bootstrap_port:
        links = listen(settings.host, settings.bootstrap_port, "--disaggregation-bootstrap-port")
    if settings.node_rank == 0 and settings.nnodes > 1 and settings.dist_init_addr:
        address = Endpoint.parse(settings.dist_init_addr)
        host = settings.host if is_wildcard(settings.host) else address.host
        joins = listen(host, address.port, "--dist-init-addr")
    return [main, links, joins]
