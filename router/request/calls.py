"""What the attempts at one client request share."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from router.metrics import Tally
from router.placement.targets import Booking

_KEPT_BACK = frozenset(
    {
        # Hop by hop, or about a body that is sent anew.
        *(b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"te"),
        *(b"trailer", b"transfer-encoding", b"upgrade", b"http2-settings", b"expect", b"host"),
        *(b"content-length", b"content-type", b"content-encoding", b"accept-encoding"),
        # Set for each leg.
        *(b"authorization", b"x-request-id", b"x-data-parallel-rank"),
    }
)
_OVERRIDES = (b"x-override-", b"x-trtllm-")
"""Engines can read a hand-off's fields from headers that start so."""


def forwarded(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """The client's header lines that go on to workers."""
    lines = b""
    for name, value in headers:
        if _goes_on(name):
            lines += b"%b: %b\r\n" % (name, value)
    return lines


def without_site(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Less those by which a worker knows a web page's request, and refuses it."""
    return [pair for pair in headers if pair[0].lower() not in (b"origin", b"sec-fetch-site")]


@functools.lru_cache(maxsize=256)
def _goes_on(name: bytes) -> bool:
    return name.lower() not in _KEPT_BACK and not name.lower().startswith(_OVERRIDES)


@dataclass(slots=True)
class Call:
    id: str
    arrived: float
    deadline: float
    tally: Tally
    headers: bytes = b""
    authorization: bytes = b""
    """The client's own header line, for a third-party engine whose key the router lacks."""
    trace_id: str = ""
    model: str = ""
    misnamed: bool = False
    """The body names another model than that, and was let through."""
    routing_key: str = ""
    unsplit: int = 1
    """How many choices a worker is asked for at once."""
    has_token: bool = False
    room: int = 0
    """That of the latest attempt."""

    def log_fields(self, **more: object) -> dict[str, object]:
        return {"request_id": self.id, "trace_id": self.trace_id, "room": self.room or None} | more


class Sink(Protocol):
    """Where a stream's events go."""

    def begin(self, booking: Booking) -> None:
        """An attempt is about to send its first events."""

    def send(self, events: bytes) -> bool:
        """Takes whole events. False if the reader is behind, and no more should be sent."""

    def when_drained(self, resume: Callable[[], None]) -> None: ...


Answer = tuple[Booking, bytes]
"""Who served a sample; and its whole reply, or its stream's last events without `[DONE]`."""
