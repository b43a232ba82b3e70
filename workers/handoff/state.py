"""What a leader knows about one link."""

import enum
from dataclasses import dataclass, field

from workers.handoff.protocol import Hello, Offer
from workers.handoff.stalls import StallClock


class Phase(enum.Enum):
    """The stages of a link, in order."""

    GREETING = enum.auto()
    GREETED = enum.auto()
    ASKED = enum.auto()
    BUILDING = enum.auto()
    UP = enum.auto()
    FAILING = enum.auto()
    """The groups are closed, and the link waits `CAUSE_GRACE_S` to learn the first cause."""


@dataclass(eq=False, slots=True)
class Link:
    """One epoch of a link, as one leader sees it."""

    number: int
    epoch: int
    name: str
    """The peer's address, for messages."""
    heard_at: float
    deadline: float
    """When the present phase, or the transfer under way, must have ended."""
    phase: Phase = Phase.GREETING
    peer: Hello | None = None
    piece_tokens: int = 0
    heads: int = 0
    """How many (layer, KV head) pairs are sent for each token, counting every copy."""
    awaited: set[int] = field(default_factory=set)
    """The ranks that have yet to report on the build or the transfer."""
    peer_built: bool = False
    sequence: int = 0
    offer: Offer | None = None
    """The offer that occupies the staging buffers."""
    trouble: str = ""
    behind: int = 0
    """How many batches were planned before the link's latest op, which must wait for them."""
    used_at: float = 0.0
    offered_at: float = 0.0
    refused: bool = False
    """One end answered the other's greeting by closing the link."""
    stall: StallClock = field(default_factory=StallClock)

    @property
    def working(self) -> bool:
        """Whether a build or a posted transfer is under way."""
        return self.phase is Phase.BUILDING or (self.phase is Phase.UP and bool(self.awaited))
