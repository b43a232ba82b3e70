"""Tells a stalled build or transfer from one that is slow, or that has yet to start.

Silent packet loss between two ranks raises no error, and the control connection may still work.
So ranks report when they begin a link's work and whenever more KV arrives, and the leaders pass
that on in their pings. Work has stalled when both ends have begun it and neither sees it move.
"""

from dataclasses import dataclass, field

BUILD = 0
"""The number of a link's build. Its transfers count on from 1."""
NOT_BEGUN = -1


@dataclass(slots=True)
class StallClock:
    """The progress of one link's latest build or transfer."""

    work: int = NOT_BEGUN
    """The number of the latest build or transfer."""
    unstarted: set[int] = field(default_factory=set)
    """The ranks at this end that have yet to begin it."""
    begun: int = NOT_BEGUN
    """The latest work that this end has fully begun."""
    peer_begun: int = NOT_BEGUN
    """The same for the peer. Release 0.1.0 never reports it, so its links are not timed here."""
    order: int = 0
    """The order in which the work was posted, counted over all of this worker's links."""
    moved_at: float = 0.0
    moved_since_ping: bool = False
    """This end's ranks have made progress since the last ping."""

    def start(self, work: int, order: int, ranks: set[int]) -> None:
        self.work, self.order, self.unstarted = work, order, set(ranks)

    def rank_moved(self, rank: int, now: float) -> None:
        self.unstarted.discard(rank)
        self.moved_at, self.moved_since_ping = now, True

    def try_to_begin(self, now: float) -> bool:
        """Note that this end has begun, if its last rank just has. Returns whether it did."""
        if self.unstarted or self.begun == self.work:
            return False
        self.begun, self.moved_at = self.work, now
        return True

    def peer_began(self, work: int, now: float) -> None:
        if work > self.peer_begun:
            self.peer_begun, self.moved_at = work, now

    def stalled_for(self, now: float) -> float:
        both_begun = min(self.begun, self.peer_begun) >= self.work
        return now - self.moved_at if both_begun else 0.0
