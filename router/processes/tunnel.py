"""Carries requests that are not for generation from an edge to the parent, which has the routes.

Each client's connection gets a tunnel of its own. That lets the parent see the client's address,
which admin routes check, and see the connection close, which is the first sign of a dead worker.
"""

import asyncio
import socket
from typing import Any, Self, cast

import httptools
import msgspec
from aiohttp import web

from pdcore.connections import Connection
from pdcore.errors import ApiError, bad_request
from router.processes.channel import send_socket

LONGEST_S = 600.0
"""The routes have deadlines of their own, so this is reached only if the parent is stuck."""
RETRY_S = 0.01
_ADDRESSES = ("peername", "sockname")
_NOT_PASSED = frozenset(
    {
        *(b"connection", b"keep-alive", b"transfer-encoding", b"upgrade", b"expect"),
        *(b"content-length", b"content-encoding", b"host", b"date", b"server"),
    }
)
"""These describe one connection, or a body's form on it, and are set anew on the next."""


class Tunnel:
    """The edge's end."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, to_parent: socket.socket, request: web.BaseRequest) -> Self:
        note = msgspec.json.encode({name: request.get_extra_info(name) for name in _ADDRESSES})
        ours, theirs = socket.socketpair()
        with ours, theirs:
            while theirs.fileno() >= 0:
                try:
                    send_socket(to_parent, theirs, note)
                except BlockingIOError:
                    await asyncio.sleep(RETRY_S)
            return cls(*await asyncio.open_connection(sock=socket.socket(fileno=ours.detach())))

    @property
    def is_open(self) -> bool:
        return not (self._writer.is_closing() or self._reader.at_eof())

    def close(self) -> None:
        if not self._writer.is_closing():
            self._writer.transport.abort()

    async def exchange(self, request: web.BaseRequest) -> web.Response:
        """Raises OSError and ApiError. The parent may refuse a body before it has all arrived."""
        upload = asyncio.create_task(self._upload(request))
        try:
            return await self._read_reply()
        except BaseException:
            self.close()
            if upload.done() and isinstance(error := upload.exception(), ApiError):
                raise error from None
            raise
        finally:
            if upload.cancel() or upload.exception():
                self.close()

    async def _upload(self, request: web.BaseRequest) -> None:
        # aiohttp has already inflated a compressed body, so its length is no longer known.
        length = None if "Content-Encoding" in request.headers else request.content_length
        is_chunked = request.body_exists and length is None
        framing = "transfer-encoding: chunked" if is_chunked else f"content-length: {length or 0}"
        # The reply to a HEAD has a length and no body, which the parser below cannot be told.
        method = "GET" if request.method == "HEAD" else request.method
        start = f"{method} {request.raw_path} HTTP/1.1\r\nhost: {request.host}\r\n{framing}\r\n"
        lines = (b"%b: %b\r\n" % h for h in request.raw_headers if h[0].lower() not in _NOT_PASSED)
        self._writer.write(b"".join([start.encode(errors="surrogateescape"), *lines, b"\r\n"]))
        try:
            while piece := await request.content.readany():
                self._writer.write(b"%x\r\n%b\r\n" % (len(piece), piece) if is_chunked else piece)
                await self._writer.drain()
        except web.RequestPayloadError:
            self.close()
            raise bad_request("the body's encoding is broken", code="invalid_body") from None
        if is_chunked:
            self._writer.write(b"0\r\n\r\n")

    async def _read_reply(self) -> web.Response:
        reply = _Reply()
        parser = httptools.HttpResponseParser(reply)
        while not reply.is_whole:
            if not (data := await self._reader.read(2**18)):
                raise ConnectionResetError("it closed the connection")
            parser.feed_data(data)
        body = b"".join(reply.pieces)
        return web.Response(status=parser.get_status_code(), headers=reply.headers, body=body)


class _Reply:
    """The parser's callbacks."""

    def __init__(self) -> None:
        self.headers: list[tuple[str, str]] = []
        self.pieces: list[bytes] = []
        self.on_body, self.is_whole = self.pieces.append, False

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() not in _NOT_PASSED:
            self.headers.append((name.decode(), value.decode(errors="replace")))

    def on_message_complete(self) -> None:
        self.is_whole = True


class TunnelEnd(Connection):
    """The parent's end, which handlers take for the client's own connection."""

    __slots__ = ("_addresses",)

    def __init__(self, server: web.Server, note: bytes) -> None:
        super().__init__(server)
        self._addresses = msgspec.json.decode(note, type=dict[str, tuple[str | int, ...] | None])

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(cast(asyncio.Transport, _Readdressed(transport, self._addresses)))


class _Readdressed:
    """A transport that gives other addresses than its own."""

    def __init__(self, transport: asyncio.BaseTransport, addresses: dict[str, Any]) -> None:
        self._transport, self._addresses = transport, addresses

    def get_extra_info(self, name: str, default: object = None) -> object:
        if name in self._addresses:
            return self._addresses[name] or default
        return self._transport.get_extra_info(name, default)

    def __getattr__(self, name: str) -> object:
        return getattr(self._transport, name)
