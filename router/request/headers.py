"""Which of a client's headers go on to workers."""

import functools
from collections.abc import Iterable, Mapping

_KEPT_BACK = frozenset(
    {
        # These are hop-by-hop, or describe a body that the router sends anew.
        *(b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"te"),
        *(b"trailer", b"transfer-encoding", b"upgrade", b"http2-settings", b"expect", b"host"),
        *(b"content-length", b"content-type", b"content-encoding", b"accept-encoding"),
        # The router sets these for each leg.
        *(b"authorization", b"x-request-id", b"x-data-parallel-rank"),
    }
)
_OVERRIDES = (b"x-override-", b"x-trtllm-")
"""Engines can read a hand-off's fields from headers with these prefixes."""


def forwarded(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """The client's header lines that go on to workers."""
    lines = b""
    for name, value in headers:
        if _goes_on(name):
            lines += b"%b: %b\r\n" % (name, value)
    return lines


def without_site(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Drop Origin and Sec-Fetch-Site, which workers reject."""
    return [pair for pair in headers if pair[0].lower() not in (b"origin", b"sec-fetch-site")]


@functools.lru_cache(maxsize=256)
def _goes_on(name: bytes) -> bool:
    return name.lower() not in _KEPT_BACK and not name.lower().startswith(_OVERRIDES)


def header_lines(headers: Mapping[str, str]) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()
