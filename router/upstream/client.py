"""Sends legs to workers, and keeps track of whether the router can reach each one."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from functools import partial
from time import monotonic

from pydantic import SecretStr

from pdcore.addresses import Endpoint, is_address
from pdcore.errors import OWN_LIMITS, describe
from pdcore.names import Resolver
from pdcore.tasks import Tasks
from router.request.bodies import Parts
from router.upstream.connections import SILENCES, SILENT_S, Connection, Leg, Origin

IDLE_S = 50.0
"""An idle connection is closed after this long."""
REDIAL_S = 0.25


class Upstreams:
    """Sends legs, on an idle connection if there is one."""

    MOST_NOTICES = 4096

    def __init__(
        self,
        tasks: Tasks,
        tls: Callable[[], ssl.SSLContext],
        connect_s: float,
        silent_s: float = SILENT_S,
        on_path: Callable[[str, bool], None] = lambda worker_id, is_reachable: None,
    ) -> None:
        """`on_path` is told when the router cannot reach a worker, and when it can again."""
        self.origins: dict[str, Origin] = {}
        """By worker id."""
        self._tasks, self._tls, self._connect_s = tasks, tls, connect_s
        self._silent_s, self._on_path = silent_s, on_path
        self._notices, self._resolver = 0, Resolver()
        self._redialling: set[Origin] = set()

    def update(self, worker_id: str, url: str, key: SecretStr | None) -> None:
        known = self.origins.get(worker_id)
        if known is None or known.key != key:
            self.remove(worker_id)
            self.origins[worker_id] = origin = Origin(Endpoint.parse(url), key)
            origin.pools, origin.silent_s = True, self._silent_s
            origin.on_trouble = partial(self._check_path, worker_id, origin)

    def _check_path(self, worker_id: str, origin: Origin, is_silent: bool) -> None:
        if origin.pools and origin not in self._redialling:
            self._redialling.add(origin)
            if is_silent:
                origin.close_idle()
                self._on_path(worker_id, False)
            self._tasks.start(self._redial(worker_id, origin), f"redial {origin.endpoint}")

    async def _redial(self, worker_id: str, origin: Origin) -> None:
        """The registry may still hear the worker, so the router has to test its own path."""
        try:
            while origin.pools:
                try:
                    async with asyncio.timeout(self._connect_s):
                        (await self._open(origin)).abort()
                    break
                except OSError as error:
                    self._on_path(worker_id, error.errno in OWN_LIMITS)
                await asyncio.sleep(REDIAL_S)
        finally:
            self._redialling.remove(origin)
            self._on_path(worker_id, True)

    def remove(self, worker_id: str) -> None:
        if origin := self.origins.pop(worker_id, None):
            origin.pools = False
            origin.close_idle()

    def sweep(self, now: float) -> None:
        for origin in self.origins.values():
            if origin.idle:
                origin.close_idle(now - IDLE_S)

    def send(self, origin: Origin, leg: Leg, request: Parts, fresh: bool = False) -> None:
        if not fresh and (connection := origin.take_idle(monotonic())):
            connection.send(leg, request)
        else:
            leg.connection = self._tasks.start(self._connect(origin, leg, request), "connect")

    async def _connect(self, origin: Origin, leg: Leg, request: Parts) -> None:
        try:
            async with asyncio.timeout(self._connect_s):
                connection = await self._open(origin)
        except OSError as error:
            leg.connection = None
            if error.errno in OWN_LIMITS:
                leg.end("ours", f"the router is at a limit of its own: {describe(error)}")
            else:
                is_silent = isinstance(error, TimeoutError) or error.errno in SILENCES
                origin.on_trouble(is_silent)
                path = "the path from the router to it is silent: " if is_silent else ""
                leg.end("unreachable", f"{path}cannot connect: {describe(error)}")
        else:
            connection.send(leg, request)

    async def _open(self, origin: Origin) -> Connection:
        host, port = origin.endpoint.host, origin.endpoint.port
        if is_address(host):
            return await self._dial(origin, host)
        *others, last = await self._resolver.resolve(host, port, socket.AF_UNSPEC)
        for found in others:
            try:
                return await self._dial(origin, found["host"])
            except OSError as error:
                if isinstance(error, ssl.SSLError):  # it was reached, and this is the cause
                    raise
        return await self._dial(origin, last["host"])

    async def _dial(self, origin: Origin, address: str) -> Connection:
        endpoint = origin.endpoint
        tls, name = (self._tls(), endpoint.host) if endpoint.scheme == "https" else (None, None)
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: Connection(origin), address, endpoint.port, ssl=tls, server_hostname=name
        )
        return connection

    async def fetch(
        self,
        origin: Origin,
        path: str,
        body: bytes | None = None,
        *,
        timeout: float,
        headers: bytes = b"",
    ) -> Leg:
        """A GET or, with a body, a POST. It does not raise: see the leg's `status` and `why`."""
        ended = asyncio.Event()
        leg = Leg(lambda _: ended.set())
        method, parts = (b"GET", []) if body is None else (b"POST", [body])
        try:
            self.send(
                origin, leg, origin.request(method, path.encode(), headers, [*parts]), fresh=True
            )
            async with asyncio.timeout(timeout):
                await ended.wait()
        except TimeoutError:
            leg.end("lost", f"no reply within {timeout:g} s")
        finally:
            leg.close()
        leg.status = 0 if leg.broke else leg.status
        return leg

    def notify(self, origin: Origin, path: str, body: bytes, headers: bytes = b"") -> None:
        """A POST that nobody waits for. Workers' own timeouts cover one that is lost."""

        async def post() -> None:
            try:
                await self.fetch(origin, path, body, timeout=self._connect_s, headers=headers)
            finally:
                self._notices -= 1

        if self._notices < self.MOST_NOTICES:
            self._notices += 1
            self._tasks.start(post(), f"POST {path}")
