"""The prefill's end of the hand-off: it grants builds, admits claimed rooms and offers pieces."""

import math

from pdcore.errors import ApiError
from workers.engine.pages import digest
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Sequence
from workers.handoff import protocol
from workers.handoff.links import LinkEnd, Wires, unexpected
from workers.handoff.protocol import Fault, First, Hello, LinkError, LinkMessage, Offer, Piece
from workers.handoff.rooms import Room, RoomState, room_in_use
from workers.handoff.state import Link, Phase
from workers.messages import Gather, Op, Part
from workers.settings import WorkerSettings

MAX_ROOMS = 65536
ACCEPT_WAIT_S = 0.005
"""How long the next step waits for an `Accept`, so that the send need not wait for that step."""
TURNS_SHARE = 0.25
"""The next step also waits up to this share of a step while other links send finished prompts."""
LONGEST_TURN_S = 0.25
"""On Gloo, a transfer that has lasted this long no longer keeps other links waiting."""


class PrefillEnd(LinkEnd):
    """A prefill's links. It decides the order of their builds and transfers."""

    side, other = "prefill", "decode"

    def __init__(
        self,
        me: Hello,
        settings: WorkerSettings,
        scheduler: Scheduler,
        wires: Wires,
        ops: list[Op] | None = None,
    ) -> None:
        super().__init__(me, settings, scheduler, wires, ops)
        self._accept_due = -math.inf
        self._first_offer = (-1, -math.inf)
        """The number of the latest batch, and the time of the first offer after it."""

    def hold_until(self, step_s: float) -> float:
        """The time before which no batch should be made, given how long the last one took."""
        batch, offered_at = self._first_offer
        if batch == self.scheduler.batches_made and any(room.leg.first for room in self._due()):
            return max(self._accept_due, offered_at + TURNS_SHARE * step_s)
        return self._accept_due

    def enter(self, sequence: Sequence, room: int, now: float) -> None:
        if room in self.rooms.ended:
            fault = self.rooms.ended[room]
            raise fault.error() if fault else room_in_use(room)
        found = self.rooms.open.setdefault(room, Room(room, now + self.settings.room_timeout))
        if found.sequence:
            raise room_in_use(room)
        found.sequence = sequence
        self.scheduler.add(sequence)
        self._try_to_meet(found)

    def _handle(self, link: Link, message: LinkMessage, now: float) -> None:
        match message, link.phase:
            case Hello(), Phase.GREETING:
                self.greeted(link, message, now)
                self.send(link, self.me)
            case protocol.Ask(), Phase.GREETED:
                link.phase = Phase.ASKED
            case protocol.Join(), Phase.UP:
                self._joined(link, message, now)
            case protocol.Claim(), Phase.UP:
                if room := self.rooms.on_link(message.room, link.number):
                    self._claimed(room, message.start, now)
            case protocol.Accept(sequence), Phase.UP if (
                link.offer and link.offer.sequence == sequence and not link.awaited
            ):
                self._accept_due = -math.inf
                self.post(link, link.offer, now)
            case protocol.Commit(), Phase.UP:
                if room := self.rooms.on_link(message.room, link.number):
                    self._committed(room)
            case _:
                raise unexpected(link, message)

    def _joined(self, link: Link, join: protocol.Join, now: float) -> None:
        room = self.rooms.open.get(join.room)
        if join.room in self.rooms.ended or (room and room.link):
            fault = self.rooms.ended.get(join.room) or Fault.of(room_in_use(join.room))
            self.send(link, protocol.Leave(join.room, fault))
            return
        if room is None:
            if len(self.rooms.open) >= MAX_ROOMS:
                raise LinkError(f"the prefill is at its limit of {MAX_ROOMS} rooms")
            room = self.rooms.open[join.room] = Room(join.room, now + self.settings.room_timeout)
        room.link, room.prompt_digest = link.number, join.prompt_digest
        self._try_to_meet(room)

    def _try_to_meet(self, room: Room) -> None:
        if room.sequence is None or room.link is None:
            return
        if digest(b"", room.sequence.tokens) == room.prompt_digest:
            self.rooms.advance(room, "meet")
            self.send(self.links[room.link], protocol.Meet(room.id))
        else:
            message = f"the two legs of room {room.id} have different prompts"
            self.leave(room, ApiError(400, "prompt_mismatch", message, owner="router"))

    def _claimed(self, room: Room, start: int, now: float) -> None:
        self.rooms.advance(room, "claim")
        if start > len(room.leg.tokens):
            raise LinkError(f"room {room.id} was claimed from beyond its prompt")
        room.moved, room.leg.queued_at = start, now
        self.scheduler.enqueue(room.leg)

    def _committed(self, room: Room) -> None:
        if room.sequence is None or room.leg.first is None or room.leg.pages:
            raise LinkError(f"room {room.id} was committed before its last piece")
        self.rooms.advance(room, "commit")
        self.counts["handoffs"] += 1
        self.scheduler.give(room.leg, room.leg.first)

    def _transferred(self, link: Link, offer: Offer) -> None:
        """Nothing is needed here: the next `step` finds the staging buffers free."""

    def step(self, now: float) -> None:
        may_build = not (self.first_in(Phase.BUILDING) or (self.serial and self._is_busy(now)))
        if may_build and (link := self.first_in(Phase.ASKED)):
            self.send(link, protocol.Grant())
            self.build(link, now)
        while not self._is_busy(now) and (due := self._due()):
            self._offer(self.links[due[0].link or 0], due, now)

    def _is_busy(self, now: float) -> bool:
        """Allow one transfer at a time, counted from its offer. On NCCL a build counts as one.

        NCCL runs a device's work in turn, so with more, two prefills and two decodes could wait
        for each other in a circle. Gloo cannot deadlock, so there a slow link loses its turn.
        """
        sending = [link for link in self.links.values() if link.offer and link.phase is Phase.UP]
        if self.serial:
            return bool(sending or self.first_in(Phase.BUILDING))
        return any(now - link.offered_at < LONGEST_TURN_S for link in sending)

    def _due(self) -> list[Room]:
        """List the rooms that have something to send and a free link, oldest first."""
        due = []
        for sequence in self.scheduler.holding:
            if sequence.leg and sequence.job.room:
                room = self.rooms.open[sequence.job.room.room]
                has_unsent = sequence.first or sequence.computed > room.moved
                link = self.links[room.link or 0]
                if has_unsent and link.phase is Phase.UP and link.offer is None:
                    due.append(room)
        return due

    def _offer(self, link: Link, due: list[Room], now: float) -> None:
        pieces, parts, space = [], [], link.piece_tokens
        states: list[int] = []
        for room in due:
            if not space or (states and len(states) == link.piece_states):
                break
            if room.link != link.number:
                continue
            assert room.state is RoomState.CLAIMED
            leg, start = room.leg, room.moved
            room.moved = min(leg.computed, start + space)
            space -= room.moved - start
            if room.moved > start:
                parts.append(Part((start, room.moved), leg.pages))
            first = None
            if leg.first and room.moved == len(leg.tokens):
                first = First(leg.first, leg.cached_tokens, leg.scores, _times_of(leg))
                assert leg.slot is not None
                states += [leg.slot] if link.piece_states else []
                self.scheduler.release(leg)  # The gather runs before the pages can be reused.
            pieces.append(Piece(room.id, start, room.moved, first))
        link.sequence += 1
        offer = Offer(link.sequence, pieces)
        self.send(link, offer)
        if link.needs_transfer(offer):
            self.ops.append(Gather(link.number, parts, states))
            link.offer, link.deadline = offer, now + self.settings.link_timeout
            link.offered_at, self._accept_due = now, now + ACCEPT_WAIT_S
            if self._first_offer[0] != self.scheduler.batches_made:
                self._first_offer = self.scheduler.batches_made, now


def _times_of(leg: Sequence) -> tuple[float, float, float] | None:
    if leg.queued_at is None or leg.admitted_at is None or leg.sampled_at is None:
        return None
    return (
        leg.queued_at - leg.arrived_at,
        leg.admitted_at - leg.queued_at,
        leg.sampled_at - leg.admitted_at,
    )
