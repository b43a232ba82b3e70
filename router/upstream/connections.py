"""HTTP/1.1 to workers, on callbacks: a token reaches the client without waking any task.

With aiohttp's client here, the router took over twice the CPU for each request and token.
"""

import asyncio
import errno
import logging
import math
import socket
import zlib
from collections.abc import Callable
from time import monotonic
from types import SimpleNamespace
from typing import Literal, cast

import httptools
from pydantic import SecretStr

from pdcore.addresses import Endpoint
from pdcore.errors import describe
from router.request.bodies import Parts

log = logging.getLogger(__name__)

CLOSING_FROM_S, CLOSING_UNTIL_S = 3.0, 7.0
"""Engines close a connection after 5 idle seconds, so one of about that age is not used. If a
connection is still open after that, its server keeps connections longer, and it is safe to use."""
STALE_WITHIN_S = 1.0
"""A close within this time of a request probably crossed it on the wire, and is not a crash."""
MAX_REPLY_BYTES = 512 * 2**20
SILENT_S = 4.0
"""A path is taken to be cut when a worker's kernel has acknowledged nothing for this long."""
LARGE_REQUEST_BYTES = 2**16
"""A larger request can fill the socket of a worker that is only busy, which the kernel times as
silence too. Its connection therefore gets three times as long."""

USUAL_HEADERS = frozenset(
    spelling
    for name in (
        b"content-type",
        b"content-length",
        b"transfer-encoding",
        b"date",
        b"server",
        b"connection",
        b"cache-control",
        b"x-request-id",
        b"x-pdgate-timing",
    )
    for spelling in (name, name.title())
)
"""Most replies have only these headers, none of which goes on to the client."""
SILENCES = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)

Break = Literal["unreachable", "stale", "lost", "silent", "garbled", "ours"]
"""Why a leg has no whole reply. `ours` is the router's own fault, such as its file limit."""


class Leg:
    """One request to one worker, and its reply.

    `on_end` is called once, unless the leg is closed first. The body of a 200 goes to `on_data`
    as it arrives; without that, or with another status, it is collected.
    """

    __slots__ = (
        "_pieces",
        "_size",
        "broke",
        "connection",
        "headers",
        "on_data",
        "on_end",
        "status",
        "why",
    )

    def __init__(
        self, on_end: Callable[["Leg"], None], on_data: Callable[[bytes], None] | None = None
    ) -> None:
        self.on_end: Callable[[Leg], None] | None = on_end
        self.on_data = on_data
        self.connection: Connection | asyncio.Task[None] | None = None
        self.status, self.why = 0, ""
        self.headers: dict[bytes, bytes] = {}
        """The reply's headers, named in lower case unless all of them are in USUAL_HEADERS."""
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


def _gunzipped(leg: Leg, sink: Callable[[bytes], None]) -> Callable[[bytes], None]:
    """A proxy in front of a worker may compress replies, although the router does not ask it to."""
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)

    def inflate(data: bytes) -> None:
        try:
            while leg.is_open and (plain := inflater.decompress(data, 2**20)):
                data = inflater.unconsumed_tail
                sink(plain)
        except zlib.error as error:
            leg.end("garbled", f"its reply is not compressed as it says: {error}")

    return inflate


def notice_silence(connection: socket.socket, seconds: float) -> None:
    """Have the kernel probe an idle connection, and fail one whose peer acknowledges nothing."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        every = min(max(1, int(seconds / 4)), 3600)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, every)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, every)
        milliseconds = min(int(seconds * 1000), 2**31 - 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


class Connection(asyncio.Protocol):
    """The methods that start with `on_` are the parser's callbacks."""

    __slots__ = (
        *("_closes", "_headers", "_leg", "_origin", "_parser", "_reused", "_silent_s", "_sink"),
        *("_pieces", "_transport", "on_header", "since"),
    )
    _transport: asyncio.Transport

    def __init__(self, origin: "Origin") -> None:
        self._origin = origin
        self._headers: dict[bytes, bytes] = {}
        self.on_header = self._headers.__setitem__  # a method of ours would cost a call each
        self._pieces: list[bytes] = []  # of the body, within one read
        callbacks = SimpleNamespace(
            on_header=self.on_header,
            on_headers_complete=self.on_headers_complete,
            on_body=self._pieces.append,
            on_message_complete=self.on_message_complete,
        )
        self._parser = httptools.HttpResponseParser(callbacks)
        self._leg: Leg | None = None
        self._sink: Callable[[bytes], None] = discard
        self._reused = self._closes = False
        self._silent_s = 0.0
        self.since = 0.0
        """When it last became idle, or busy."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def send(self, leg: Leg, request: Parts) -> None:
        self._leg, leg.connection, self.since = leg, self, monotonic()
        self._headers.clear()  # the last reply's trailers are not this one's headers
        if self._transport.is_closing():
            self.connection_lost(None)
            return
        is_large = sum(map(len, request)) > LARGE_REQUEST_BYTES
        if (silent_s := self._origin.silent_s * (3 if is_large else 1)) != self._silent_s:
            self._silent_s = silent_s
            notice_silence(self._transport.get_extra_info("socket"), silent_s)
        self._transport.writelines(request)

    def data_received(self, data: bytes) -> None:
        """The chunks of one read are passed on together, so that they cost the client one write."""
        pieces, garbled = self._pieces, ""
        try:
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserCallbackError:
                raise
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                garbled = f"its reply is not HTTP: {error}"
            if pieces:
                body = b"".join(pieces)
                pieces.clear()
                self._sink(body)
        except Exception:
            log.exception("relaying a reply failed")
            self._break("ours", "internal error; see the log")
        if garbled:
            self._break("garbled", garbled)

    def on_headers_complete(self) -> None:
        if (leg := self._leg) is None:  # an idle connection should get no reply
            self.abort()
            return
        leg.status = self._parser.get_status_code()
        self._closes = not self._parser.should_keep_alive()
        self._sink = (leg.status == 200 and leg.on_data) or leg.collect
        leg.headers = self._headers.copy()
        self._headers.clear()
        if not leg.headers.keys() <= USUAL_HEADERS:
            leg.headers = {name.lower(): value for name, value in leg.headers.items()}
            if leg.headers.get(b"content-encoding", b"").lower() in (b"gzip", b"deflate"):
                self._sink = _gunzipped(leg, self._sink)

    def on_body(self, data: bytes) -> None:
        self._sink(data)

    def on_message_complete(self) -> None:
        if self._pieces:
            self.on_body(b"".join(self._pieces))
            self._pieces.clear()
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
        if isinstance(error, OSError) and error.errno in SILENCES:
            self._origin.on_trouble(True)
            self._break("silent", f"the path from the router to it is silent ({describe(error)})")
        elif status and self._closes and error is None and not self._has_length():
            self._break(None, "")  # such a reply ends with its connection
        elif not status and self._reused and monotonic() - self.since < STALE_WITHIN_S:
            self._break("stale", "it closed an idle connection just as that was used")
        else:
            self._break("lost", "it closed the connection" + (f" ({error})" if error else ""))

    def _has_length(self) -> bool:
        names = {name.lower() for name in self._leg.headers} if self._leg else set()
        return not names.isdisjoint((b"content-length", b"transfer-encoding"))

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

    __slots__ = ("endpoint", "head", "idle", "key", "on_trouble", "pools", "prefix", "silent_s")

    def __init__(self, endpoint: Endpoint, key: SecretStr | None = None) -> None:
        self.endpoint, self.key, self.prefix = endpoint, key, endpoint.prefix.encode()
        self.head = b"host: %b\r\ncontent-type: application/json\r\n" % endpoint.authority.encode()
        if key:
            self.head += b"authorization: Bearer %b\r\n" % key.get_secret_value().encode()
        self.idle: dict[Connection, None] = {}
        """Oldest first."""
        self.silent_s = SILENT_S
        self.on_trouble: Callable[[bool], None] = discard
        """This is called when the network fails a connection, with whether it was by silence."""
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
