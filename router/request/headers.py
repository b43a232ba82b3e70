"""Which headers pass through the router, from a client to workers and back."""

import functools
from collections.abc import Collection, Iterable, Mapping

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
_NOT_RETURNED = _KEPT_BACK | {
    *(b"date", b"server", b"cache-control", b"x-accel-buffering", b"vary", b"set-cookie"),
    *(b"www-authenticate", b"proxy-authenticate", b"location", b"alt-svc", b"etag", b"allow"),
}
"""These describe the worker's server or its bytes, where the client sees the router's."""
_OWN_PREFIXES = (b"x-pdgate-", b"access-control-")
MAX_RETURNED_BYTES = 2**14
_SITE_HEADERS = (b"origin", b"sec-fetch-site")
"""Workers reject a request with these, since it comes from a web page."""
_OVERRIDES = (b"x-override-", b"x-trtllm-")
"""Engines can read a hand-off's fields from headers with these prefixes."""


def kept_back(headers: Mapping[str, str], is_site_allowed: bool) -> list[bytes]:
    """The further headers of one request that do not go on, in lower case."""
    names = list(_SITE_HEADERS) if is_site_allowed else []
    if (connection := headers.get("Connection", "keep-alive")) != "keep-alive":
        names += connection.encode(errors="replace").lower().replace(b",", b" ").split()
    return names


def forwarded(headers: Iterable[tuple[bytes, bytes]], but: Collection[bytes] = ()) -> bytes:
    """The client's header lines that go on to workers."""
    lines = b""
    for name, value in headers:
        if _goes_on(name) and not (but and name.lower() in but):
            lines += b"%b: %b\r\n" % (name, value)
    return lines


def returned(headers: Mapping[bytes, bytes]) -> dict[str, str]:
    """The headers of a worker's reply that go on to the client."""
    named = headers.get(b"connection", b"").lower().replace(b",", b" ").split()
    passed = {
        name.decode("latin-1").title(): value.decode("latin-1")
        for name, value in headers.items()
        if not (name in _NOT_RETURNED or name in named or name.startswith(_OWN_PREFIXES))
    }
    return passed if sum(map(len, [*passed, *passed.values()])) <= MAX_RETURNED_BYTES else {}


def without_site(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Drop Origin and Sec-Fetch-Site, which workers reject."""
    return [pair for pair in headers if pair[0].lower() not in _SITE_HEADERS]


@functools.lru_cache(maxsize=256)
def _goes_on(name: bytes) -> bool:
    return name.lower() not in _KEPT_BACK and not name.lower().startswith(_OVERRIDES)


def header_lines(headers: Mapping[str, str]) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return lines.encode("latin-1", "replace")
