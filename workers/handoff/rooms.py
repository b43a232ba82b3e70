"""Rooms, where the two legs of an attempt meet. Both ends use the same state machine."""

import enum
from collections import OrderedDict
from dataclasses import dataclass
from typing import Literal

from pdcore.errors import ApiError
from workers.engine.sequence import Sequence
from workers.handoff.protocol import Fault, LinkError

REMEMBERED = 16384
"""How many ended rooms are kept, so that a late leg is told at once how its room ended."""


class RoomState(enum.Enum):
    ALONE = enum.auto()
    """Only one leg has arrived, and it holds no pages. Only this state expires."""
    MET = enum.auto()
    """Both legs have arrived, and the decode is waiting for pages."""
    CLAIMED = enum.auto()
    """The decode holds pages, so the prefill may take its own and send pieces."""
    COMMITTED = enum.auto()
    CLOSED = enum.auto()


Event = Literal["meet", "claim", "piece", "commit", "leave"]

TRANSITIONS: dict[tuple[RoomState, Event], RoomState] = {
    (RoomState.ALONE, "meet"): RoomState.MET,
    (RoomState.ALONE, "leave"): RoomState.CLOSED,
    (RoomState.MET, "claim"): RoomState.CLAIMED,
    (RoomState.MET, "leave"): RoomState.CLOSED,
    (RoomState.CLAIMED, "piece"): RoomState.CLAIMED,
    (RoomState.CLAIMED, "commit"): RoomState.COMMITTED,
    (RoomState.CLAIMED, "leave"): RoomState.CLOSED,
}
ENDS = (RoomState.COMMITTED, RoomState.CLOSED)


@dataclass(eq=False, slots=True)
class Room:
    """One hand-off, as one end sees it."""

    id: int
    expires: float
    sequence: Sequence | None = None
    """This end's leg. At a prefill, the decode's `Join` may come before it."""
    link: int | None = None
    """At a prefill, None until a decode has joined."""
    prompt_digest: bytes = b""
    """A digest of the decode's prompt, which the prefill compares with its own."""
    state: RoomState = RoomState.ALONE
    moved: int = 0
    """The position up to which KV has been offered, or received."""

    @property
    def leg(self) -> Sequence:
        assert self.sequence is not None, "a room that has met has its leg"
        return self.sequence


class Rooms:
    """The open rooms, and how the latest closed ones ended."""

    def __init__(self) -> None:
        self.open: dict[int, Room] = {}
        self.ended: OrderedDict[int, Fault | None] = OrderedDict()

    def on_link(self, room_id: int, link: int) -> Room | None:
        """Find the room that a peer's message names. A late message finds None and is ignored."""
        room = self.open.get(room_id)
        return room if room and room.link == link else None

    def advance(self, room: Room, event: Event, fault: Fault | None = None) -> None:
        if room.state in ENDS:
            return
        if (state := TRANSITIONS.get((room.state, event))) is None:
            raise LinkError(f"room {room.id} is {room.state.name.lower()}, and cannot {event}")
        room.state = state
        if state in ENDS:
            del self.open[room.id]
            self.ended[room.id] = fault
            if len(self.ended) > REMEMBERED:
                self.ended.popitem(last=False)


def room_in_use(room: int) -> ApiError:
    message = f"room {room} is in use or has just been used: every attempt needs a new one"
    return ApiError(409, "room_in_use", message, param="bootstrap_room", owner="router")
