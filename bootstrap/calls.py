"""Control-plane calls: each has a deadline and a bounded reply, and none follows a redirect."""

import asyncio
import errno
import os
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import aiohttp
import msgspec

from pdcore.errors import OWN_LIMITS, describe
from pdcore.names import Resolver

MAX_REPLY_BYTES = 2**23

Failure = Literal["refused", "silent", "failing", "misconfigured", "void"]


class CallError(Exception):
    """No usable reply came. `verdict` says what that shows about the other side."""

    def __init__(self, verdict: Failure, message: str) -> None:
        super().__init__(message)
        self.verdict = verdict


@dataclass(frozen=True, slots=True)
class Reply:
    """A whole HTTP reply."""

    status: int
    headers: Mapping[str, str]
    body: bytes

    def json(self) -> dict[str, Any]:
        """The body if it is a JSON object, else an empty one."""
        try:
            value = msgspec.json.decode(self.body)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return {}
        return value if isinstance(value, dict) else {}

    def text(self) -> str:
        return self.body.decode(errors="replace")

    def problem(self) -> str:
        """The status, with the error's message if it comes from a pdgate service."""
        error = self.json().get("error")
        ours = isinstance(error, dict) and "status" in error
        said = error.get("message") if isinstance(error, dict) and ours else ""
        return f"status {self.status}" + (f": {str(said)[:500]}" if said else "")


def _explain(error: Exception) -> CallError:
    if isinstance(error, aiohttp.ClientSSLError):
        cause = getattr(error, "certificate_error", None) or error.os_error
        return CallError(
            "misconfigured", f"TLS failed: {cause} (see --worker-ca-file or SSL_CERT_FILE)"
        )
    number = getattr(error, "errno", None) or 0
    if number in OWN_LIMITS:
        return CallError("void", f"this process cannot connect: {os.strerror(number)}")
    if number == errno.ECONNREFUSED:
        return CallError("refused", "connection refused")
    if number in (errno.ECONNRESET, errno.EPIPE) or isinstance(
        error, aiohttp.ServerDisconnectedError
    ):
        return CallError("failing", "the connection was closed without a reply")
    if isinstance(error, aiohttp.ClientResponseError):
        return CallError("failing", "the reply is not HTTP")
    return CallError("silent", describe(error))


class Caller:
    """An HTTP client. Use it in `async with`.

    Probes leave `keep_alive` off, so that a stale connection is never mistaken for a dead worker.
    """

    def __init__(
        self, tls: Callable[[], ssl.SSLContext] | None = None, *, keep_alive: bool = False
    ) -> None:
        self._tls, self._keep_alive = tls, keep_alive

    async def __aenter__(self) -> Self:
        connector = aiohttp.TCPConnector(
            limit=0, force_close=not self._keep_alive, use_dns_cache=False, resolver=Resolver()
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def call(
        self,
        method: str,
        url: str,
        timeout: float,
        headers: Mapping[str, str],
        body: bytes | None = None,
        limit: int = MAX_REPLY_BYTES,
    ) -> Reply:
        """Raises CallError."""
        tls = self._tls() if self._tls and url.startswith("https:") else True
        try:
            async with (
                asyncio.timeout(timeout),
                self._session.request(
                    method, url, data=body, headers=headers, ssl=tls, allow_redirects=False
                ) as response,
            ):
                received = bytearray()
                async for piece in response.content.iter_any():
                    received += piece
                    if len(received) > limit:
                        raise CallError("failing", f"the reply is over {limit} bytes")
                return Reply(response.status, response.headers, bytes(received))
        except TimeoutError:
            raise CallError("silent", f"no answer within {timeout:.3g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            raise _explain(error) from None
