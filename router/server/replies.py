"""The reply to one client, written straight to its socket, with exactly one ending."""

import asyncio
import math
from collections.abc import Callable
from http.client import responses
from time import monotonic
from typing import cast

import msgspec
from aiohttp import HttpVersion11, web

from pdcore.errors import ApiError
from pdcore.tasks import Tasks
from router.client_apis.base import ClientApi, ReplyTranslator
from router.client_apis.relayed import CHAT
from router.placement.requests import Placement
from router.request.calls import Call
from router.request.headers import header_lines
from router.stream.events import DONE, as_event

HIGH_WATER = 2**16
"""With this much unsent, a stream's worker is read no further. It is asyncio's own limit."""
KEEP_ALIVE_S = 10.0
"""The time between keep-alives, unless a flag sets it. Some proxies allow only 15 idle seconds."""
_JSON = b"content-type: application/json\r\ncontent-length: %d\r\n"
_STREAM = b"content-type: text/event-stream\r\ncache-control: no-cache\r\nx-accel-buffering: no\r\n"


class _Written(web.StreamResponse):
    """Tells aiohttp that the reply has been sent, and whether to keep the connection."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._keep_alive = keep_alive

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


_KEEP, _CLOSE = _Written(True), _Written(False)


class Reply:
    """No status is written until there is something to send with it."""

    __slots__ = (
        *("_api", "_booking", "_call", "_chunked", "_headers", "_heartbeat", "_request"),
        *("_resumes", "_tasks", "_timeout", "_transport", "ended", "keep_alive", "limit_headers"),
        *("started", "too_slow", "translator"),
    )

    def __init__(
        self,
        request: web.BaseRequest,
        headers: bytes,
        tasks: Tasks,
        timeout: float,
        api: ClientApi = CHAT,
        call: Call | None = None,
    ) -> None:
        self._request, self._headers, self._tasks, self._timeout = request, headers, tasks, timeout
        self._transport = cast(asyncio.Transport, request.transport)
        self._chunked = request.version >= HttpVersion11
        self._booking: Placement | None = None
        self._resumes: list[Callable[[], None]] = []
        self.keep_alive = self._chunked and request.keep_alive
        self.started = self.ended = self.too_slow = False
        self._api, self._call = api, call
        self._heartbeat: asyncio.TimerHandle | None = None
        self.translator: ReplyTranslator | None = None
        self.limit_headers: Callable[[float], dict[str, str]] | None = None
        """Gives the state of the tenant's limits at the time when the status is sent."""

    def begin(self, booking: Placement) -> None:
        self._booking = booking

    def send(self, events: bytes) -> bool:
        transport = self._transport
        if self.translator:
            events = self.translator.events(events)
        if transport.is_closing() or not events:
            return True
        if self._chunked:
            events = b"%x\r\n%b\r\n" % (len(events), events)
        transport.write(events if self.started else self._stream_head() + events)
        return transport.get_write_buffer_size() <= HIGH_WATER

    def stay_open(self, interval: float = KEEP_ALIVE_S) -> None:
        """Send keep-alives from now on. The first of them commits the reply to a 200."""
        if self._heartbeat is None:
            self._heartbeat = asyncio.get_running_loop().call_later(interval, self._beat, interval)

    def _beat(self, interval: float) -> None:
        self._heartbeat = None
        if not (self.is_behind or self._transport.is_closing()):
            beat = self.translator.keep_alive() if self.translator else b": keep-alive\n\n"
            chunk = b"%x\r\n%b\r\n" % (len(beat), beat) if self._chunked else beat
            self._write(b"" if self.started else self._stream_head(), chunk)
        self.stay_open(interval)

    def close(self) -> None:
        """Stop the keep-alives, which must not follow the reply's end."""
        if self._heartbeat:
            self._heartbeat.cancel()

    def when_drained(self, resume: Callable[[], None]) -> None:
        self._resumes.append(resume)
        if len(self._resumes) == 1:
            self._tasks.start(self._resume_when_drained(), "wait for a slow reader")

    async def _resume_when_drained(self) -> None:
        await self.drain()
        resumes, self._resumes = self._resumes, []
        for resume in resumes:
            resume()

    def end_stream(self, events: bytes) -> None:
        if translator := self.translator:
            self._end_stream(translator.events(events) + translator.end())
        else:
            self._end_stream(events + DONE)

    def _end_stream(self, events: bytes) -> None:
        self.close()
        self.ended = True
        if self._chunked:
            events = b"%x\r\n%b\r\n0\r\n\r\n" % (len(events), events)
        self._write(b"" if self.started else self._stream_head(), events)

    def end_whole(self, body: bytes, status: int = 200, headers: bytes = b"") -> None:
        if self.translator and status == 200:
            body = self.translator.whole(body)
        self.ended = True
        self._write(self._head(status, _JSON % len(body) + headers), body)

    def fail(self, error: ApiError) -> None:
        if self.ended:  # more bytes would be read as the start of the connection's next reply
            return
        if not (self.started or (self.translator and self.translator.streams_error(error))):
            status, body = self._api.error_reply(error)
            retry = {"Retry-After": "1"} if error.status in (429, 503) else {}
            if self._call:  # an earlier attempt's headers do not describe this error
                self._call.reply_headers = b""
            self.end_whole(body, status, header_lines(retry | error.headers))
        elif self.translator:
            self._end_stream(self.translator.error(error))
        else:
            self.end_stream(as_event(msgspec.json.encode(error.body())))

    @property
    def is_behind(self) -> bool:
        transport = self._transport
        return not transport.is_closing() and transport.get_write_buffer_size() > HIGH_WATER

    async def drain(self, deadline: float = math.inf) -> None:
        """Wait for the client to catch up. One that takes nothing for too long is cut off."""
        while self.is_behind:
            unsent = self._transport.get_write_buffer_size()
            try:
                async with asyncio.timeout(min(self._timeout, deadline - monotonic())):
                    await self._request.writer.drain()
                return
            except ConnectionError:
                return
            except TimeoutError:
                idle = self._transport.get_write_buffer_size() >= unsent
                if self.is_behind and (idle or monotonic() >= deadline):
                    self.too_slow = True
                    self._transport.abort()

    @property
    def response(self) -> web.StreamResponse:
        return _KEEP if self.keep_alive else _CLOSE

    def _write(self, head: bytes, body: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.writelines((head, body))

    def _stream_head(self) -> bytes:
        return self._head(200, _STREAM + b"transfer-encoding: chunked\r\n" * self._chunked)

    def _head(self, status: int, headers: bytes) -> bytes:
        self.started = True
        if booking := self._booking:
            prefill, decode = booking.prefill_url, booking.decode_url
            headers += f"x-pdgate-prefill: {prefill}\r\nx-pdgate-decode: {decode}\r\n".encode()
        if call := self._call:
            headers += call.reply_headers + call.timeline.server_timing(call.arrived, monotonic())
        if self.limit_headers:
            headers += header_lines(self.limit_headers(monotonic()))
        if not self.keep_alive:
            headers += b"connection: close\r\n"
        reason = b"OK" if status == 200 else responses.get(status, "Error").encode()
        return b"HTTP/1.1 %d %b\r\n%b%b\r\n" % (status, reason, self._headers, headers)
