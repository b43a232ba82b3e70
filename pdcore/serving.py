"""Serving HTTP: listening, JSON errors, request ids, metrics, and the signal to stop."""

import asyncio
import contextlib
import logging
import os
import re
import resource
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest

from pdcore.accepting import Acceptor
from pdcore.addresses import join_host_port
from pdcore.config.reloading import Reloader
from pdcore.connections import Connection, shed
from pdcore.errors import ApiError, FatalError
from pdcore.randomness import random_bytes
from pdcore.tasks import Tasks

log = logging.getLogger(__name__)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def error_response(error: ApiError) -> web.Response:
    return json_response(error.body(), error.status, error.headers)


def metrics_response(registry: CollectorRegistry) -> web.Response:
    content_type = "text/plain; version=0.0.4; charset=utf-8"
    return web.Response(body=generate_latest(registry), headers={"Content-Type": content_type})


def request_id(headers: Mapping[str, str]) -> str:
    """The caller's `x-request-id` if it is safe to repeat, else a new one."""
    given = headers.get("x-request-id", "")
    return given if given and _REQUEST_ID.fullmatch(given) else random_bytes(16).hex()


def trace_id(headers: Mapping[str, str]) -> str:
    """The trace id in a W3C `traceparent` header, or an empty string."""
    match = _TRACEPARENT.match(headers.get("traceparent", ""))
    return match[1] if match else ""


@web.middleware
async def json_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Turn every failure into JSON in OpenAI's shape."""
    try:
        return await handler(request)
    except ApiError as error:
        return error_response(error)
    except web.HTTPError as error:
        code = error.reason.lower().replace(" ", "_")
        message = f"{error.reason}: {request.method} {request.raw_path.partition('?')[0][:200]}"
        allow = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
        return error_response(ApiError(error.status, code, message, headers=allow))
    except (web.HTTPException, ConnectionResetError):
        raise
    except Exception:
        log.exception("%s %s failed", request.method, request.path)
        return error_response(ApiError(500, "internal_error", "internal error; see the log"))


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Bind now, so that a port in use is reported before any slow work. `flag` names the port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server(
            (host, port), family=family, backlog=4096, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        address = join_host_port(host, port)
        raise FatalError(f"cannot listen on {address}: {reason} (check --host, {flag})") from None


@contextlib.asynccontextmanager
async def serving(
    app: web.Application, listener: socket.socket, tls: ssl.SSLContext | None = None
) -> AsyncIterator[web.Server]:
    """Serve until the block ends. A handler is cancelled when its client hangs up.

    Drain inside the block: handlers still running at its end get only a second.
    """
    async with http_server(app) as server, Tasks() as tasks:
        connect, make_room = partial(Connection, server), partial(shed, server)
        with contextlib.closing(Acceptor(listener, connect, tls, tasks, make_room)):
            yield server


@contextlib.asynccontextmanager
async def http_server(app: web.Application) -> AsyncIterator[web.Server]:
    """As `serving`, for a caller that makes each `Connection` itself."""
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1.0)
    await runner.setup()
    assert runner.server is not None
    try:
        yield runner.server
    finally:
        await runner.cleanup()


def stop_signal() -> asyncio.Event:
    """An event set by SIGTERM or Ctrl-C. A second Ctrl-C ends the process at once."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def interrupt() -> None:
        stop.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, interrupt)
    return stop


def survive_hangup() -> None:
    """Tools send SIGHUP to ask for a reload, and by default it would kill a service at once."""
    asyncio.get_running_loop().add_signal_handler(
        signal.SIGHUP, log.info, "SIGHUP is ignored, since there is nothing to reload"
    )


@contextlib.asynccontextmanager
async def reloading(reloader: Reloader | None) -> AsyncIterator[None]:
    """Follow the service's config and secret files, if it has any, until the block ends."""
    if reloader:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.reload)
    else:
        survive_hangup()
    async with reloader or contextlib.nullcontext():
        yield


def raise_file_limit() -> None:
    """Every open request costs sockets, and the usual soft limit is only 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
