"""A WebSocket whose `send` never waits. It joins a worker's nodes, and linked workers."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable

import aiohttp
from aiohttp import web
from pydantic import SecretStr

from pdcore.auth import bearer, is_cross_site, require_token
from pdcore.errors import ApiError, describe

MAX_MESSAGE_BYTES = 128 * 2**20
"""The largest messages are a plan with penalties and an offer with a long prompt's logprobs."""
MAX_UNSENT_BYTES = 256 * 2**20
CLOSE_TIMEOUT_S = 1.0
_REFUSAL = "X-Pdgate-Refusal"
"""The reason goes in this header, because aiohttp's client hides a failed handshake's body."""

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse
Receiver = Callable[[bytes], None]


class Wire:
    """One connection, which queues messages until it opens. `dial` and `serve` say why it ended."""

    def __init__(self) -> None:
        self._unsent: deque[bytes] = deque()
        self._unsent_bytes = 0
        self._wake = asyncio.Event()
        self._deadline: asyncio.Timeout | None = None
        self._closing = ""

    def send(self, data: bytes) -> None:
        if self._closing:
            return
        self._unsent.append(data)
        self._unsent_bytes += len(data)
        self._wake.set()
        if self._unsent_bytes > MAX_UNSENT_BYTES:
            self.close("the peer stopped reading")

    def close(self, reason: str = "we closed the connection") -> None:
        """Close once the queued messages are written, or after `CLOSE_TIMEOUT_S`."""
        if not self._closing:
            self._closing = reason
            self._wake.set()
            if self._deadline:
                self._deadline.reschedule(asyncio.get_running_loop().time() + CLOSE_TIMEOUT_S)

    async def dial(
        self, url: str, token: SecretStr | None, timeout: float, receive: Receiver
    ) -> str:
        async with aiohttp.ClientSession(headers=bearer(token)) as session:
            try:
                async with asyncio.timeout(timeout):
                    socket = await session.ws_connect(url, max_msg_size=MAX_MESSAGE_BYTES)
            except aiohttp.WSServerHandshakeError as error:
                refusal = error.headers.get(_REFUSAL, "")[:500] if error.headers else ""
                return f"refused with {error.status}: {refusal or 'not a pdgate port of that kind'}"
            except TimeoutError:
                return f"no answer within {timeout:g} s"
            except (aiohttp.ClientError, OSError, ValueError) as error:
                return f"cannot connect: {describe(getattr(error, 'os_error', error))}"
            return await self.serve(socket, receive)

    async def serve(self, socket: Socket, receive: Receiver) -> str:
        writer = asyncio.create_task(self._write(socket))
        try:
            async with asyncio.timeout(
                CLOSE_TIMEOUT_S if self._closing else None
            ) as self._deadline:
                async for message in socket:
                    if message.type is not aiohttp.WSMsgType.BINARY:
                        self.close(f"a frame could not be read: {str(message.data)[:200]}")
                        break
                    if not self._closing:
                        receive(message.data)
                if self._closing:
                    await writer
        except TimeoutError:
            pass
        finally:
            self._deadline = None
            self._closing = self._closing or "its connection closed"
            writer.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await writer
        return self._closing

    async def _write(self, socket: Socket) -> None:
        # If a write fails, the reader goes on: the peer may have said why before it left.
        with contextlib.suppress(ConnectionError, aiohttp.ClientError):
            while self._unsent or not self._closing:
                if self._unsent:
                    data = self._unsent.popleft()
                    self._unsent_bytes -= len(data)
                    await socket.send_bytes(data)
                else:
                    self._wake.clear()
                    await self._wake.wait()
            await socket.close()


async def accept(
    request: web.Request, token: SecretStr | None, version: int, check: Callable[[], object]
) -> web.WebSocketResponse:
    """Open the socket for a peer that speaks `version`, unless `check` raises ApiError."""
    try:
        require_token(request, token)
        if is_cross_site(request):
            raise ApiError(403, "cross_site", "a web page may not connect here")
        if (theirs := request.query.get("version", "none")[:20]) != str(version):
            message = f"this end speaks version {version} of the protocol, and yours {theirs}"
            raise ApiError(426, "protocol_version", message)
        check()
    except ApiError as error:
        error.headers = error.headers | {_REFUSAL: ascii(error.message)[1:-1][:500]}
        raise
    socket = web.WebSocketResponse(max_msg_size=MAX_MESSAGE_BYTES, compress=False)
    await socket.prepare(request)
    return socket
