"""One client's HTTP connection: its limits, its errors, and closing it to make room for others.

This is the only module that reads private attributes of aiohttp's connections.
"""

import asyncio

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from pdcore.errors import ApiError

KEEP_ALIVE_S = 75.0
MAX_HEADER_BYTES = 2**15
"""The longest header or request line. Single sign-on adds tokens and cookies of 10 KB and more."""


class Connection(web.RequestHandler):
    __slots__ = ()

    def __init__(self, server: web.Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # aiohttp documents None as "no log"
            keepalive_timeout=KEEP_ALIVE_S,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp's own reply is plain text, and quotes the request, which may hold a secret."""
        super().handle_error(request, status, exc, message)
        if isinstance(exc, LineTooLong):
            why = f"a header or the URL is over the limit of {MAX_HEADER_BYTES} bytes"
            error = ApiError(431, "header_too_large", why)
        elif status < 500:
            error = ApiError(status, "invalid_http", "the request is not valid HTTP")
        else:
            error = ApiError(status, "internal_error", "internal error; see the log")
        body = msgspec.json.encode(error.body())
        response = web.Response(body=body, status=error.status, content_type="application/json")
        response.force_close()
        return response

    @property
    def is_idle(self) -> bool:
        """Whether it is waiting for a request's headers."""
        return self._waiter is not None and not self._waiter.done()

    @property
    def is_uploading(self) -> bool:
        return self._current_request is not None and not self._current_request.content.is_eof()


def shed(server: web.Server) -> int:
    """Close the older half of the connections on which no answer is being made, and count them.

    They are either idle or still sending a body. Only the larger of those two groups is cut.
    """
    connections = [each for each in server.connections if isinstance(each, Connection)]
    idle = [each for each in connections if each.is_idle]
    uploading = [each for each in connections if each.is_uploading]
    spare = max(idle, uploading, key=len)
    oldest = spare[: len(spare) // 2]
    for connection in oldest:
        connection.force_close()
    return len(oldest)
