"""The decode's end of the hand-off: it dials, claims rooms, accepts pieces and commits."""

import logging
from collections import deque
from dataclasses import dataclass, field

from bootstrap.records import LinkState, LinkStatus
from pdcore.addresses import join_host_port
from pdcore.errors import ApiError
from workers.engine.pages import digest
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Sequence
from workers.handoff import protocol
from workers.handoff.links import CLEAN_ENDS, LinkEnd, Wires, unexpected
from workers.handoff.protocol import Hello, LinkError, LinkMessage, Offer, Piece
from workers.handoff.rooms import Room, room_in_use
from workers.handoff.state import Link, Phase
from workers.handoff.transport import LinkMeter
from workers.messages import Op, Part, Scatter
from workers.settings import WorkerSettings

log = logging.getLogger(__name__)

MAX_PEERS = 1024
MAX_REASON, MAX_ALL_REASONS = 4000, 200_000
"""Any request can name a new prefill, so these keep a heartbeat within the registry's limit."""
RETRY_S, LONGEST_REST_S = 0.5, 120.0
LONGEST_REDIAL_S = 10.0
"""The longest wait after a refusal. By then, a prefill at --max-links may have an idle link."""
FORGET_S = 60.0
"""A broken link is no longer redialled once no leg has asked for it for this long."""


@dataclass(slots=True)
class _Peer:
    """One prefill, known by its bootstrap address. The record outlasts each link to it."""

    host: str
    port: int
    wanted_at: float
    link: Link | None = None
    state: LinkState = "connecting"
    reason: str = ""
    worker_id: str = ""
    epoch: int = 0
    dialled_at: float = 0.0
    retry_at: float = 0.0
    failed_builds: int = 0
    """How many builds have failed since the link was last up."""
    failed_dials: int = 0
    """How many dials since then were refused, or went to an address that has never answered."""
    offers: deque[Offer] = field(default_factory=deque)
    """The offers that wait for the staging buffers."""


class DecodeEnd(LinkEnd):
    """A decode's links. It dials each prefill that a leg names, and redials after a failure."""

    side, other = "decode", "prefill"

    def __init__(
        self,
        me: Hello,
        settings: WorkerSettings,
        scheduler: Scheduler,
        wires: Wires,
        ops: list[Op] | None = None,
    ) -> None:
        super().__init__(me, settings, scheduler, wires, ops)
        self._peers: dict[str, _Peer] = {}
        self._peer_of: dict[int, _Peer] = {}

    def enter(self, sequence: Sequence, room: int, now: float) -> None:
        if room in self.rooms.open or room in self.rooms.ended:
            raise room_in_use(room)
        assert sequence.job.room is not None
        host, port = sequence.job.room.host, sequence.job.room.port
        if (address := join_host_port(host, port)) not in self._peers:
            if len(self._peers) >= MAX_PEERS:
                raise ApiError(429, "overloaded", f"this decode knows {MAX_PEERS} prefills already")
            self._peers[address] = _Peer(host, port, now)
        peer = self._peers[address]
        peer.wanted_at = now
        if peer.link is None and peer.failed_builds > 1 and now < peer.retry_at:
            raise ApiError(503, "link_broken", peer.reason, owner="link")
        link = peer.link or self._dial(peer, now)
        self.rooms.open[room] = Room(room, now + self.settings.room_timeout, sequence, link.number)
        self.scheduler.add(sequence)
        if link.phase is Phase.UP:
            self._join(link, self.rooms.open[room])

    def claim(self, sequence: Sequence) -> None:
        """Tell the prefill that a leg has its pages."""
        assert sequence.job.room is not None
        room = self.rooms.open[sequence.job.room.room]
        self.rooms.advance(room, "claim")
        room.moved = sequence.planned
        self.send(self.links[room.link or 0], protocol.Claim(room.id, room.moved))

    def statuses(self) -> tuple[LinkStatus, ...]:
        longest = min(MAX_REASON, MAX_ALL_REASONS // max(len(self._peers), 1))
        return tuple(self._status(address, peer, longest) for address, peer in self._peers.items())

    def _status(self, address: str, peer: _Peer, longest_reason: int) -> LinkStatus:
        meter = peer.link.meter if peer.link and peer.state == "up" else LinkMeter()
        return LinkStatus(
            peer=address,
            peer_id=peer.worker_id,
            state=peer.state,
            epoch=peer.epoch,
            reason=peer.reason[:longest_reason],
            transport=meter.transport,
            bytes_per_second=meter.bytes_per_second,
            warning=meter.warning(self.me),
        )

    def states(self) -> list[LinkState]:
        return [peer.state for peer in self._peers.values()]

    # Links

    def _dial(self, peer: _Peer, now: float) -> Link:
        peer.link = link = self.new_link(join_host_port(peer.host, peer.port), now)
        peer.dialled_at, peer.epoch = now, link.epoch
        self._peer_of[link.number] = peer
        self.wires.dial(link.number, peer.host, peer.port)
        self.send(link, self.me)
        return link

    def _link_up(self, link: Link) -> None:
        super()._link_up(link)
        peer = self._peer_of[link.number]
        peer.state, peer.reason, peer.failed_builds, peer.failed_dials = "up", "", 0, 0
        for room in self.rooms.open.values():
            if room.link == link.number:
                self._join(link, room)

    def _link_down(self, link: Link, error: ApiError, now: float) -> None:
        peer = self._peer_of.pop(link.number)
        if error.code in CLEAN_ENDS:  # This is no failure, so the prefill is forgotten.
            super()._link_down(link, error, now)
            del self._peers[join_host_port(peer.host, peer.port)]
            return
        if peer.state != "broken":  # Logging each retry would bury the first cause.
            super()._link_down(link, error, now)
        if peer.state != "broken" or link.peer or link.refused:
            peer.reason = error.message[:MAX_REASON]
        pause = RETRY_S
        if peer.state == "up":
            peer.wanted_at = now
        elif link.phase in (Phase.BUILDING, Phase.FAILING):
            # A build keeps other links waiting at both ends, so retries back off.
            peer.failed_builds += 1
            pause = max(pause, now - peer.dialled_at) * 2 ** min(peer.failed_builds - 1, 8)
        elif link.refused or not peer.worker_id:
            # A known prefill that cannot be reached is probably restarting, and gets no back-off.
            pause = min(pause * 2 ** min(peer.failed_dials, 8), LONGEST_REDIAL_S)
            peer.failed_dials += 1
        peer.link, peer.state, peer.retry_at = None, "broken", now + min(pause, LONGEST_REST_S)
        peer.offers.clear()

    def tick(self, now: float) -> None:
        super().tick(now)
        for address, peer in list(self._peers.items()):
            if peer.link or now < peer.retry_at:
                continue
            if now - peer.wanted_at >= FORGET_S:
                del self._peers[address]
            else:
                self._dial(peer, now)

    def _handle(self, link: Link, message: LinkMessage, now: float) -> None:
        match message, link.phase:
            case Hello(), Phase.GREETING:
                self._peer_of[link.number].worker_id = message.worker_id
                self.greeted(link, message, now)
            case protocol.Grant(), Phase.ASKED:
                self.build(link, now)
            case protocol.Meet(), Phase.UP:
                if room := self.rooms.on_link(message.room, link.number):
                    self.rooms.advance(room, "meet")
                    room.leg.queued_at = now
                    self.scheduler.enqueue(room.leg)
            case Offer(), Phase.UP:
                self._offered(link, message)
            case _:
                raise unexpected(link, message)

    def step(self, now: float) -> None:
        if not self.first_in(Phase.ASKED, Phase.BUILDING) and (
            link := self.first_in(Phase.GREETED)
        ):
            link.phase = Phase.ASKED
            self.send(link, protocol.Ask())
        for link in list(self.links.values()):
            try:
                self._accept(link, now)
            except LinkError as error:
                self.drop(link, self.broken(link, str(error)), now)

    # Rooms

    def _join(self, link: Link, room: Room) -> None:
        self.send(link, protocol.Join(room.id, digest(b"", room.leg.tokens)))

    def _offered(self, link: Link, offer: Offer) -> None:
        link.sequence += 1
        offers = self._peer_of[link.number].offers
        in_order = offer.sequence == link.sequence and all(p.start <= p.end for p in offer.pieces)
        fits = offer.tokens <= link.piece_tokens and link.states_in(offer) <= link.piece_states
        if not (in_order and fits):
            raise LinkError(f"offer {offer.sequence} is out of order or too large")
        if len(offers) > self.settings.max_running_requests:
            raise LinkError("the prefill made more offers than there are rooms")
        offers.append(offer)

    def _accept(self, link: Link, now: float) -> None:
        offers = self._peer_of[link.number].offers
        while offers and link.offer is None and link.phase is Phase.UP:
            link.offer = offer = offers.popleft()
            if not link.needs_transfer(offer):
                self.finish_transfer(link)
                continue
            # The prefill waits for this accept even if the offer's rooms have closed.
            self.send(link, protocol.Accept(offer.sequence))
            self.post(link, offer, now)

    def _transferred(self, link: Link, offer: Offer) -> None:
        rooms = [self._cover(link, piece) for piece in offer.pieces]
        parts = [
            Part((piece.start, piece.end), room.leg.pages[:] if room else [])
            for piece, room in zip(offer.pieces, rooms, strict=True)
            if piece.start < piece.end
        ]
        states = [
            room.leg.slot if room else None
            for piece, room in zip(offer.pieces, rooms, strict=True)
            if piece.first and link.piece_states
        ]
        if any(part.pages for part in parts) or any(slot is not None for slot in states):
            self.ops.append(Scatter(link.number, parts, states))
        for piece, room in zip(offer.pieces, rooms, strict=True):
            if room and piece.first:
                self._commit(link, room, piece.first)

    def _cover(self, link: Link, piece: Piece) -> Room | None:
        """Count a piece towards its room, whose pieces must cover the prompt exactly once."""
        if (room := self.rooms.on_link(piece.room, link.number)) is None:
            return None
        self.rooms.advance(room, "piece")
        length = len(room.leg.tokens)
        if piece.start != room.moved or piece.end > length or (piece.first and piece.end < length):
            raise LinkError(f"a piece of room {room.id} leaves a gap, or overlaps another")
        room.moved = piece.end
        return room

    def _commit(self, link: Link, room: Room, first: protocol.First) -> None:
        if self.rooms.on_link(room.id, link.number) is None:
            raise LinkError(f"room {room.id} had two last pieces")
        vocabulary = range(self.scheduler.limits.vocab_size)
        for token in (first.token, *first.scores):
            if token.id not in vocabulary or any(other not in vocabulary for other, _ in token.top):
                raise LinkError(f"a token of room {room.id} is not in the vocabulary")
        self.rooms.advance(room, "commit")
        self.counts["handoffs"] += 1
        self.send(link, protocol.Commit(room.id))
        room.leg.cached_tokens, room.leg.scores = first.cached_tokens, first.scores
        room.leg.prefill_times = first.times
        self.scheduler.commit(room.leg, first.token)
