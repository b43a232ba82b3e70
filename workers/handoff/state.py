"""What a leader knows about one link."""

import enum
from dataclasses import dataclass, field

from workers.handoff.protocol import Hello, Offer
from workers.handoff.stalls import StallClock
from workers.handoff.transport import LinkMeter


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
    """How many (layer, KV head) pairs are sent for each token, counting every copy.

    Only programs written for 0.1.0 read it, since ranks now report the bytes that they move.
    """
    awaited: set[int] = field(default_factory=set)
    """The ranks that have yet to report on the build or the transfer."""
    peer_built: bool = False
    sequence: int = 0
    """The number of the latest offer."""
    offer: Offer | None = None
    """The offer that occupies the staging buffers."""
    trouble: str = ""
    """Why the link is failing, as far as is known yet."""
    behind: int = 0
    """How many batches were planned before the link's latest op, which must wait for them."""
    used_at: float = 0.0
    offered_at: float = 0.0
    refused: bool = False
    """One end answered the other's greeting by closing the link."""
    stall: StallClock = field(default_factory=StallClock)
    piece_states: int = 0
    meter: LinkMeter = field(default_factory=LinkMeter)

    @property
    def working(self) -> bool:
        """Whether a build or a posted transfer is under way."""
        return self.phase is Phase.BUILDING or (self.phase is Phase.UP and bool(self.awaited))

    def states_in(self, offer: Offer) -> int:
        """How many fixed states travel with an offer: one for each room that it completes."""
        return sum(piece.first is not None for piece in offer.pieces) if self.piece_states else 0

    def needs_transfer(self, offer: Offer) -> bool:
        """An offer moves nothing if the decode has all its KV cached, and no state is needed."""
        return bool(offer.tokens or self.states_in(offer))
