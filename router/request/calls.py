"""What the attempts at one client request share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from router.metrics import Tally
from router.placement.requests import Placement
from router.request.meter import Meter
from router.request.timeline import Timeline
from router.scheduler.shares import ANYONE, Share

CLIENT_LEFT = 499
"""The status of a request whose client hung up, or that was aborted."""


@dataclass(slots=True)
class Call:
    """One client request."""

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
    """The body names another model than `model`, and was accepted anyway."""
    routing_key: str = ""
    unsplit: int = 1
    """How many choices a worker is asked for at once."""
    has_token: bool = False
    room: int = 0
    """The room of the latest attempt."""
    reply_headers: bytes = b""
    """The header lines of the decode's reply that go on to the client."""
    share: Share = ANYONE
    """Whose turn the request takes while others wait, and with what priority."""
    sends_priority: bool = False
    """Workers get the share's priority. Otherwise the body's goes on as the client wrote it."""
    meter: Meter | None = None
    """None if nothing would read the request's usage."""
    number: int = 0
    """Names the call between an edge process and its parent. It is 0 in a router of one process."""
    timeline: Timeline = field(default_factory=Timeline, kw_only=True)

    def log_fields(self, **more: object) -> dict[str, object]:
        return {"request_id": self.id, "trace_id": self.trace_id, "room": self.room or None} | more


class Sink(Protocol):
    """Where a stream's events go."""

    def begin(self, booking: Placement) -> None:
        """An attempt is about to send its first events."""

    def send(self, events: bytes) -> bool:
        """Takes whole events. False if the reader is behind, and no more should be sent."""

    def when_drained(self, resume: Callable[[], None]) -> None: ...

    def stay_open(self) -> None:
        """The answer is being made, but nothing may be sent for a while. Start keep-alives."""


Answer = tuple[Placement, bytes]
"""Where a sample ran, with its whole reply or its stream's last events before `[DONE]`."""
