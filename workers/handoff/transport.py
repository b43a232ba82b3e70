"""What carries a link's KV, and how fast, as the ranks report it."""

import logging
from collections import deque

from workers.handoff.protocol import Hello
from workers.messages import TRANSPORTS, Connected, Transferred

log = logging.getLogger(__name__)

RECENT_TRANSFERS = 32
LOGGED_TRANSFERS = (1, RECENT_TRANSFERS)
"""A link's rate is logged after its first transfer, and again once it has warmed up."""
TCP_BETWEEN_GPUS = (
    "NCCL sends its KV over plain TCP, since it found no NVLink, shared memory or RDMA between "
    "the two workers (see docs/gpu.md)"
)


class LinkMeter:
    """One link's transport and rate."""

    def __init__(self) -> None:
        self.transport = ""
        """The slowest pair's transport, since a transfer waits for all pairs. Empty if unknown."""
        self._rates: deque[float] = deque(maxlen=RECENT_TRANSFERS)
        self._transfers, self._size, self._seconds = 0, 0, 0.0

    @property
    def bytes_per_second(self) -> int:
        """The best rate of the recent transfers, or 0 before the first.

        A transfer's time includes any wait for the peer's step, so a mean would be too low.
        """
        return int(max(self._rates, default=0))

    def warning(self, me: Hello) -> str:
        """A warning if NCCL has fallen back to TCP. Gloo always uses TCP, so it gets none."""
        return TCP_BETWEEN_GPUS if me.serial and self.transport == "tcp" else ""

    def found(self, transport: str) -> None:
        """Note one pair's transport. An unknown name is ignored, to keep metric labels bounded."""
        self.transport = next((t for t in TRANSPORTS if t in (transport, self.transport)), "")

    def reported(self, report: Connected | Transferred) -> None:
        if isinstance(report, Connected):
            self.found(report.transport)
        elif report.size:
            self._size += report.size
            self._seconds = max(self._seconds, report.seconds)

    def finish_transfer(self, peer: str) -> int:
        """Call this once every rank has reported. Returns the bytes that they moved."""
        if self._seconds:
            self._rates.append(self._size / self._seconds)
            self._transfers += 1
            if self._transfers in LOGGED_TRANSFERS:
                rate = self.bytes_per_second / 1e6
                log.info("the link to %s has carried up to %.1f MB/s", peer, rate)
        size, self._size, self._seconds = self._size, 0, 0.0
        return size
