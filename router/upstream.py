"""HTTP/1.1 to workers, on callbacks: a token reaches the client without waking any task.

With aiohttp's client here, the router took over twice the CPU for each request and token.
"""

import asyncio
import logging
import math
import socket
import ssl
from collections.abc import Callable
from time import monotonic
from typing import Literal, cast

import httptools
from pydantic import SecretStr

from pdcore.addresses import Endpoint, is_address
from pdcore.errors import OWN_LIMITS, describe
from pdcore.names import Resolver
from pdcore.tasks import Tasks
from router.request.bodies import Parts

log = logging.getLogger(__name__)

CLOSING_FROM_S, CLOSING_UNTIL_S = 3.0, 7.0
"""Engines close a connection after 5 idle seconds, so one of about that age is not used. An older
one must belong to a server that waits longer, as a native worker does."""
IDLE_S = 50.0
STALE_WITHIN_S = 1.0
"""A close within this time of a request probably crossed it on the wire, and is not a crash."""
MAX_REPLY_BYTES = 512 * 2**20

Break = Literal["unreachable", "stale", "lost", "garbled", "ours"]
"""Why a leg has no whole reply. `ours` is the router's own fault, such as its file limit."""


class Leg:
    """One request to one worker, and its reply.

    `on_end` is called once, unless the leg is closed first. The body of a 200 goes to `on_data`
    as it arrives; without that, or with another status, it is collected.
    """

    __slots__ = ("_pieces", "_size", "broke", "connection", "on_data", "on_end", "status", "why")

    def __init__(
        self, on_end: Callable[["Leg"], None], on_data: Callable[[bytes], None] | None = None
    ) -> None:
        self.on_end: Callable[[Leg], None] | None = on_end
        self.on_data = on_data
        self.connection: Connection | asyncio.Task[None] | None = None
        self.status, self.why = 0, ""
        self.broke: Break | None = None
        self._pieces: list[bytes] = []
        self._size = 0

    @property
    def is_open(self) -> bool:
        return self.on_end is not None

    @property
    def body(self) -> bytes:
        return b"".join(self._pieces)

    def collect(self, data: bytes) -> None:
        self._pieces.append(data)
        self._size += len(data)
        if self._size > MAX_REPLY_BYTES:
            self._pieces.clear()
            self.end("garbled", f"its reply is over the limit of {MAX_REPLY_BYTES} bytes")

    def end(self, broke: Break | None = None, why: str = "") -> None:
        on_end = self.on_end
        self.close()
        if on_end:
            self.broke, self.why = broke, why
            on_end(self)

    def close(self) -> None:
        """Hang up, which is how a worker learns of a cancel."""
        connection, self.connection, self.on_end, self.on_data = self.connection, None, None, None
        if isinstance(connection, Connection):
            connection.abort()
        elif connection:
            connection.cancel()

    def pause(self) -> None:
        if isinstance(self.connection, Connection):
            self.connection.set_reading(False)

    def resume(self) -> None:
        if isinstance(self.connection, Connection):
            self.connection.set_reading(True)


def discard(_: object) -> None:
    pass


class Connection(asyncio.Protocol):
    """The methods that start with `on_` are the parser's callbacks."""

    __slots__ = ("_closes", "_leg", "_origin", "_parser", "_reused", "_sink", "_transport", "since")
    _transport: asyncio.Transport

    def __init__(self, origin: "Origin") -> None:
        self._origin = origin
        self._parser = httptools.HttpResponseParser(self)
        self._leg: Leg | None = None
        self._sink: Callable[[bytes], None] = discard
        self._reused = self._closes = False
        self.since = 0.0
        """When it last became idle, or busy."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def send(self, leg: Leg, request: Parts) -> None:
        self._leg, leg.connection, self.since = leg, self, monotonic()
        if self._transport.is_closing():
            self.connection_lost(None)
        else:
            self._transport.writelines(request)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            log.error("relaying a reply failed", exc_info=error.__context__)
            self._break("ours", "internal error; see the log")
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._break("garbled", f"its reply is not HTTP: {error}")

    def on_headers_complete(self) -> None:
        if (leg := self._leg) is None:  # an idle connection should get no reply
            self.abort()
            return
        leg.status = self._parser.get_status_code()
        self._closes = not self._parser.should_keep_alive()
        self._sink = (leg.status == 200 and leg.on_data) or leg.collect

    def on_body(self, data: bytes) -> None:
        self._sink(data)

    def on_message_complete(self) -> None:
        if (leg := self._leg) is None or leg.status < 200:
            return
        if self._origin.pools and not (self._closes or self._transport.get_write_buffer_size()):
            self._leg, self._sink, leg.connection = None, discard, None
            self._reused, self.since = True, monotonic()
            self.set_reading(True)
            self._origin.idle[self] = None
        leg.end()

    def connection_lost(self, error: Exception | None) -> None:
        status = self._leg.status if self._leg else 0
        if status and self._closes and error is None:  # a reply may end with its connection
            self._break(None, "")
        elif not status and self._reused and monotonic() - self.since < STALE_WITHIN_S:
            self._break("stale", "it closed an idle connection just as that was used")
        else:
            self._break("lost", "it closed the connection" + (f" ({error})" if error else ""))

    def _break(self, broke: Break | None, why: str) -> None:
        leg = self._leg
        self.abort()
        if leg:
            leg.end(broke, why)

    def abort(self) -> None:
        self._leg, self._sink = None, discard
        self._origin.idle.pop(self, None)
        self._transport.abort()

    def set_reading(self, reading: bool) -> None:
        transport = self._transport
        if not transport.is_closing() and transport.is_reading() != reading:
            transport.resume_reading() if reading else transport.pause_reading()


class Origin:
    """One server, its key and its idle connections."""

    __slots__ = ("endpoint", "head", "idle", "key", "pools", "prefix")

    def __init__(self, endpoint: Endpoint, key: SecretStr | None = None) -> None:
        self.endpoint, self.key, self.prefix = endpoint, key, endpoint.prefix.encode()
        self.head = b"host: %b\r\ncontent-type: application/json\r\n" % endpoint.authority.encode()
        if key:
            self.head += b"authorization: Bearer %b\r\n" % key.get_secret_value().encode()
        self.idle: dict[Connection, None] = {}
        """Oldest first."""
        self.pools = False
        """Whether idle connections are kept. It is false if no sweep would close them."""

    def request(self, method: bytes, path: bytes, headers: bytes, body: Parts) -> Parts:
        form = b"%b %b%b HTTP/1.1\r\n%b%bcontent-length: %d\r\n\r\n"
        size = sum(map(len, body))
        return [form % (method, self.prefix, path, self.head, headers, size), *body]

    def redact(self, reply: bytes) -> bytes:
        """An engine's error may quote the request's headers."""
        return reply.replace(self.key.get_secret_value().encode(), b"***") if self.key else reply

    def take_idle(self, now: float) -> Connection | None:
        if not self.idle:
            return None
        connection = next(reversed(self.idle))
        if now - connection.since > CLOSING_FROM_S:
            connection = next(iter(self.idle))
            if now - connection.since < CLOSING_UNTIL_S:
                return None
        del self.idle[connection]
        return connection

    def close_idle(self, before: float = math.inf) -> None:
        while self.idle and (oldest := next(iter(self.idle))).since < before:
            oldest.abort()


class Upstreams:
    """Sends legs, on an idle connection if there is one."""

    MOST_NOTICES = 4096

    def __init__(self, tasks: Tasks, tls: Callable[[], ssl.SSLContext], connect_s: float) -> None:
        self.origins: dict[str, Origin] = {}
        """By worker id."""
        self._tasks, self._tls, self._connect_s = tasks, tls, connect_s
        self._notices, self._resolver = 0, Resolver()

    def update(self, worker_id: str, url: str, key: SecretStr | None) -> None:
        known = self.origins.get(worker_id)
        if known is None or known.key != key:
            self.remove(worker_id)
            self.origins[worker_id] = origin = Origin(Endpoint.parse(url), key)
            origin.pools = True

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
                leg.end("unreachable", f"cannot connect: {describe(error)}")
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
        self, origin: Origin, path: str, body: bytes | None = None, *, timeout: float
    ) -> Leg:
        """A GET or, with a body, a POST. It does not raise: see the leg's `status` and `why`."""
        ended = asyncio.Event()
        leg = Leg(lambda _: ended.set())
        method, parts = (b"GET", []) if body is None else (b"POST", [body])
        try:
            self.send(origin, leg, origin.request(method, path.encode(), b"", [*parts]), fresh=True)
            async with asyncio.timeout(timeout):
                await ended.wait()
        except TimeoutError:
            leg.end("lost", f"no reply within {timeout:g} s")
        finally:
            leg.close()
        leg.status = 0 if leg.broke else leg.status
        return leg

    def notify(self, origin: Origin, path: str, body: bytes) -> None:
        """A POST that nobody waits for. Workers' own timeouts cover one that is lost."""

        async def post() -> None:
            try:
                await self.fetch(origin, path, body, timeout=self._connect_s)
            finally:
                self._notices -= 1

        if self._notices < self.MOST_NOTICES:
            self._notices += 1
            self._tasks.start(post(), f"POST {path}")
