"""What both ends of a link do alike: greet, build, carry transfers and close."""

import itertools
import logging
import math
from abc import ABC, abstractmethod
from collections import Counter
from typing import Protocol

from bootstrap.records import LinkState
from pdcore.errors import ApiError
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Leg, Sequence
from workers.handoff import protocol
from workers.handoff.layout import routes
from workers.handoff.protocol import Fault, Hello, LinkError, LinkMessage, Offer
from workers.handoff.rooms import Room, Rooms, RoomState
from workers.handoff.stalls import BUILD
from workers.handoff.state import Link, Phase
from workers.messages import (
    Connect,
    Connected,
    Disconnect,
    LinkFailed,
    LinkReport,
    Moving,
    Op,
    Order,
    StorePut,
    Transfer,
    Transferred,
)
from workers.settings import WorkerSettings

log = logging.getLogger(__name__)

PING_INTERVAL_S = 0.5
CAUSE_GRACE_S = 1.0
"""How long a failed link waits to hear whether a dead rank caused the failure."""
IDLE_S = 10.0
"""At --max-links, a link that has been unused for this long is closed to admit a new one."""
LINK_IDLE = "link_idle"
CLEAN_ENDS = (LINK_IDLE, "draining")
"""The error codes with which a link closes when nothing has gone wrong."""


class Wires(Protocol):
    """The engine's I/O. No call blocks, and none calls back into the engine."""

    def to_ranks(self, order: Order) -> None: ...

    def dial(self, link: int, host: str, port: int) -> None: ...

    def to_peer(self, link: int, data: bytes) -> None: ...

    def hang_up(self, link: int) -> None:
        """Close a link's connection once its queued messages have been written."""


class LinkEnd(ABC):
    """One worker's links and rooms. Subclasses add what a prefill or a decode alone does."""

    side: Leg
    other: Leg

    def __init__(
        self,
        me: Hello,
        settings: WorkerSettings,
        scheduler: Scheduler,
        wires: Wires,
        ops: list[Op] | None = None,
    ) -> None:
        self.me, self.settings, self.scheduler, self.wires = me, settings, scheduler, wires
        self.ops = [] if ops is None else ops
        """The ops that wait for the next plan. Only a program written for 0.1.0 passes a list."""
        self.counts: Counter[str] = Counter()
        self.serial = bool(me.serial)
        """Whether a build or a transfer can block its rank's later work, as it does on NCCL."""
        self.links: dict[int, Link] = {}
        self.rooms = Rooms()
        self._link_numbers = itertools.count(1)
        self._work_order = itertools.count()
        self._pinged_at = -math.inf

    def take_over(self, old: "LinkEnd") -> None:
        """Carry on from the end that the worker had before a change of role, which has been shut.

        Its last ops must still be sent, and ranks must never see a link's number twice.
        """
        self.ops, self.counts, self._link_numbers = old.take_ops(), old.counts, old._link_numbers

    @abstractmethod
    def enter(self, sequence: Sequence, room: int, now: float) -> None:
        """Put a new leg into its room. Raises ApiError if the leg is refused."""

    @abstractmethod
    def step(self, now: float) -> None:
        """Start whatever has become possible."""

    @abstractmethod
    def _handle(self, link: Link, message: LinkMessage, now: float) -> None: ...

    @abstractmethod
    def _transferred(self, link: Link, offer: Offer) -> None: ...

    def _link_up(self, link: Link) -> None:
        assert link.peer is not None
        peer = f"{self.other} {link.name}, boot {link.peer.boot_id},"
        over = f", over {link.meter.transport}" if link.meter.transport else ""
        log.info("link to %s is up, epoch %d%s", peer, link.epoch, over)
        if warning := link.meter.warning(self.me):
            log.warning("the link to %s %s is slow: %s", self.other, link.name, warning)

    def _link_down(self, link: Link, error: ApiError, now: float) -> None:
        log.log(logging.INFO if error.code in CLEAN_ENDS else logging.WARNING, "%s", error.message)

    @property
    def idle(self) -> bool:
        """Whether no leg is in a room here, and no link is being built or has a transfer."""
        busy = any(link.working or link.offer for link in self.links.values())
        return not (busy or any(room.sequence for room in self.rooms.open.values()))

    def take_ops(self) -> list[Op]:
        """Hand over the waiting ops. They must run before any batch that is made later."""
        ops = self.ops[:]
        self.ops.clear()
        return ops

    # Events

    def received(self, number: int, data: bytes, now: float) -> None:
        """Take one frame from a link's peer. A bad one closes the link, and raises nothing."""
        if (link := self.links.get(number)) is None:
            return
        link.heard_at = now
        try:
            if (error := self._read(link, data, now)) is None:
                return
        except LinkError as trouble:
            error = self.broken(link, str(trouble))
        link.refused = link.phase is Phase.GREETING
        self.drop(link, error, now)

    def _read(self, link: Link, data: bytes, now: float) -> ApiError | None:
        """Act on a frame. If the peer is closing the link, return its reason."""
        epoch, message = protocol.decode(data)
        if self.side == "prefill" and link.phase is Phase.GREETING:
            link.epoch = epoch
        match message:
            case protocol.Bye(fault):
                return fault.error()
            case protocol.Trouble(text):
                self._troubled(link, text, now)
            case protocol.Ping(queued, begun):
                link.stall.peer_began(begun, now)
                if queued:
                    self._allow_more_time(link, now)
            case _ if link.phase is not Phase.FAILING:
                if epoch != link.epoch:
                    raise LinkError(f"a message of epoch {epoch} came in epoch {link.epoch}")
                link.used_at = now
                self._dispatch(link, message, now)
        return None

    def _dispatch(self, link: Link, message: LinkMessage, now: float) -> None:
        match message, link.phase:
            case protocol.Key(), Phase.BUILDING | Phase.UP:
                link.stall.moved_at = now
                self.wires.to_ranks(StorePut(link.number, message.key, message.value))
            case protocol.Built(transport), Phase.BUILDING:
                link.peer_built = True
                link.meter.found(transport)
                self._check_built(link)
            case protocol.Leave(), _:
                if room := self.rooms.on_link(message.room, link.number):
                    self.close_room(room, message.fault.error())
            case _:
                self._handle(link, message, now)

    def reported(self, rank: int, report: LinkReport, now: float) -> None:
        link = self.links.get(report.link)
        if link is None or link.phase is Phase.FAILING:
            return
        match report:
            case StorePut():
                self.send(link, protocol.Key(report.key, report.value))
            case LinkFailed():
                self._fail(link, f"{self.side} rank {rank}: {report.error}"[:2000], now)
            case Moving():
                # It comes from another thread of the rank, and may be later than the work's end.
                if report.sequence == link.stall.work and rank in link.awaited:
                    link.stall.rank_moved(rank, now)
                    self._allow_more_time(link, now)
            case Connected() | Transferred():
                link.meter.reported(report)
                link.stall.rank_moved(rank, now)
                link.awaited.remove(rank)
                if not link.awaited:
                    self._all_reported(link, now)

    def _fail(self, link: Link, trouble: str, now: float) -> None:
        """Abort the link's groups at both ends, which frees their ranks and their other links."""
        self.send(link, protocol.Trouble(trouble))
        self._troubled(link, trouble, now)

    def _troubled(self, link: Link, trouble: str, now: float) -> None:
        if link.phase is not Phase.FAILING:
            link.phase, link.deadline, link.trouble = Phase.FAILING, now + CAUSE_GRACE_S, trouble
            self.ops.append(Disconnect(link.number))
        elif trouble != link.trouble:  # Both ends failed at once, so keep both reports.
            link.trouble = f"{link.trouble[:2000]}; {trouble}"

    def _all_reported(self, link: Link, now: float) -> None:
        if link.phase is Phase.BUILDING:
            self.send(link, protocol.Built(link.meter.transport))
            self._check_built(link)
            return
        try:
            self.finish_transfer(link)
        except LinkError as error:
            self.drop(link, self.broken(link, str(error)), now)

    def closed(self, number: int, reason: str, now: float) -> None:
        """A link's connection has ended, or could not be made."""
        if link := self.links.get(number):
            self.drop(link, self.broken(link, link.trouble or reason), now)

    # Time

    def tick(self, now: float) -> None:
        ping = now - self._pinged_at >= PING_INTERVAL_S
        self._pinged_at = now if ping else self._pinged_at
        for link in list(self.links.values()):
            if queued := self.scheduler.batches_recorded < link.behind:
                self._allow_more_time(link, now)
            just_begun = not self._is_held_up(link) and link.stall.try_to_begin(now)
            self._fail_if_stalled(link, now)
            if trouble := self._overdue(link, now):
                self.drop(link, self.broken(link, trouble), now)
            elif ping or (just_begun and link.working):
                self.send(
                    link, protocol.Ping(queued or link.stall.moved_since_ping, link.stall.begun)
                )
                link.stall.moved_since_ping = False
        for room in [r for r in self.rooms.open.values() if now >= r.expires]:
            if room.state is RoomState.ALONE:
                self.leave(room, self._expired(room))

    def _is_held_up(self, link: Link) -> bool:
        """On NCCL, posted work may not start until another link's earlier work has ended."""
        if not (self.serial and link.working):
            return False
        return any(x.working and x.stall.order < link.stall.order for x in self.links.values())

    def _fail_if_stalled(self, link: Link, now: float) -> None:
        building, limit = link.phase is Phase.BUILDING, self.settings.rank_timeout
        # NCCL takes seconds to connect, shows no progress meanwhile, and cannot be interrupted.
        if link.working and not (building and self.serial) and link.stall.stalled_for(now) >= limit:
            self.counts["links_stalled"] += 1
            what = "building it" if building else "a transfer"
            self._fail(link, f"{what} made no progress on the KV path for {limit:g} s", now)

    def _expired(self, room: Room) -> ApiError:
        waited = f"{self.settings.room_timeout:g} s"
        if (link := self.links.get(room.link or 0)) and link.phase is not Phase.UP:
            return self.broken(link, f"it was not built within --room-timeout, {waited}")
        absent = self.other if room.sequence else self.side
        message = f"the {absent} leg never joined room {room.id} within {waited}"
        return ApiError(504, "room_expired", message, owner="router")

    def _allow_more_time(self, link: Link, now: float) -> None:
        """Extend the deadline of work that is moving, or that waits for a long step.

        NCCL gets no extension: its steps are short, and the deadline is what frees a blocked rank.
        """
        link.stall.moved_at = now
        if link.phase in (Phase.BUILDING, Phase.UP) and not self.serial:
            link.deadline = max(link.deadline, now + self.settings.link_timeout)

    def _overdue(self, link: Link, now: float) -> str:
        # A peer needs `rank_timeout` to notice a lost rank, and gets time to report that.
        if now - link.heard_at >= self.settings.rank_timeout + CAUSE_GRACE_S:
            silence = f"was silent on the control path for {now - link.heard_at:.1f} s"
            return link.trouble or f"the {self.other} {silence}"
        if now < link.deadline:
            return ""
        what = "a transfer" if link.phase is Phase.UP else "building it"
        return link.trouble or f"{what} outlasted --link-timeout, {self.settings.link_timeout:g} s"

    # Links

    def states(self) -> list[LinkState]:
        return ["up" if link.phase is Phase.UP else "connecting" for link in self.links.values()]

    def new_link(self, name: str, now: float) -> Link:
        number = next(self._link_numbers)
        self.links[number] = Link(number, number, name, now, now + self.settings.link_timeout)
        return self.links[number]

    def send(self, link: Link, message: LinkMessage) -> None:
        self.wires.to_peer(link.number, protocol.encode(link.epoch, message))

    def greeted(self, link: Link, peer: Hello, now: float) -> None:
        link.name = peer.url
        if not self.me.keeps_state_as(peer):
            ours = f"the {self.side} has KV of {self.me.kv_format}"
            raise LinkError(f"{ours}, the {self.other} of {peer.kv_format}")
        if len({peer.template_fingerprint, self.me.template_fingerprint} - {""}) > 1:
            raise LinkError("their chat templates differ, so they would make different prompts")
        if sum(other.peer is not None for other in self.links.values()) >= self.settings.max_links:
            self._close_an_idle_link(now)
        link.peer, link.phase = peer, Phase.GREETED
        link.piece_tokens = min(self.me.piece_tokens, peer.piece_tokens)
        link.piece_states = min(self.me.piece_states, peer.piece_states)
        # Links are built one at a time, and every other link may be ahead of this one.
        link.deadline = now + self.settings.link_timeout * self.settings.max_links

    def _close_an_idle_link(self, now: float) -> None:
        limit = f"the {self.side} is at its --max-links, {self.settings.max_links}"
        in_use = {room.link for room in self.rooms.open.values()}
        up = (link for link in self.links.values() if link.phase is Phase.UP and not link.offer)
        idle = [x for x in up if x.number not in in_use and now - x.used_at >= IDLE_S]
        if not idle:
            raise LinkError(limit)
        oldest = min(idle, key=lambda link: link.used_at)
        message = f"the idle link between {self.me.url} and {oldest.name} was closed: {limit}"
        self.drop(oldest, ApiError(503, LINK_IDLE, message, owner="link"), now)

    def first_in(self, *phases: Phase) -> Link | None:
        return next((link for link in self.links.values() if link.phase in phases), None)

    def build(self, link: Link, now: float) -> None:
        assert link.peer is not None
        layouts = {self.side: self.me.layout, self.other: link.peer.layout}
        pairs = routes(layouts["prefill"], layouts["decode"])
        link.heads = sum(len(range(*pair.layers)) * len(range(*pair.kv_heads)) for pair in pairs)
        link.phase = Phase.BUILDING
        timeout = self._await_ranks(link, BUILD, now)
        self.ops.append(
            Connect(link.number, self.side, pairs, link.piece_tokens, timeout, link.piece_states)
        )

    def _check_built(self, link: Link) -> None:
        if link.peer_built and not link.awaited:
            link.phase, link.deadline = Phase.UP, math.inf
            self.counts["links_built"] += 1
            self._link_up(link)

    def post(self, link: Link, offer: Offer, now: float) -> None:
        timeout = self._await_ranks(link, offer.sequence, now)
        if not self.serial:  # A slow transfer goes on for as long as it moves.
            timeout += self.settings.request_timeout
        stamp = (link.epoch, offer.sequence, offer.manifest, offer.tokens)
        self.ops.append(Transfer(link.number, *stamp, timeout, link.states_in(offer)))

    def _await_ranks(self, link: Link, work: int, now: float) -> float:
        """Start waiting for every rank, and return the timeout that the ranks get.

        That is only a last resort, since a rank cannot tell that its peer is in a long step.
        """
        settings = self.settings
        link.awaited, link.behind = set(range(self.me.layout.size)), self.scheduler.batches_made
        link.deadline = now + settings.link_timeout
        link.stall.start(work, next(self._work_order), link.awaited)
        longest_step = 0 if self.serial else settings.watchdog_timeout * self.me.layout.layers
        return settings.link_timeout + longest_step

    def finish_transfer(self, link: Link) -> None:
        offer, link.offer, link.deadline = link.offer, None, math.inf
        assert offer is not None
        self.counts["handoff_tokens"] += offer.tokens
        self.counts["handoff_bytes"] += link.meter.finish_transfer(link.name)
        self._transferred(link, offer)

    def broken(self, link: Link, trouble: str) -> ApiError:
        ends = {self.side: self.me.url, self.other: link.name}
        between = f"from prefill {ends['prefill']} to decode {ends['decode']}"
        return ApiError(503, "link_broken", f"the link {between} failed: {trouble}", owner="link")

    def drop(self, link: Link, error: ApiError, now: float) -> None:
        """End a link, and every room on it with the same cause."""
        self.send(link, protocol.Bye(Fault.of(error)))
        self.wires.hang_up(link.number)
        del self.links[link.number]
        if link.phase in (Phase.BUILDING, Phase.UP):
            self.ops.append(Disconnect(link.number))
        for room in [room for room in self.rooms.open.values() if room.link == link.number]:
            self.close_room(room, error)
        self.counts["links_broken"] += link.peer is not None and error.code not in CLEAN_ENDS
        self._link_down(link, error, now)

    def shut(self, error: ApiError, now: float) -> None:
        """Close every link and room, telling each peer why the worker is ending."""
        for link in list(self.links.values()):
            self.drop(link, error, now)
        for room in list(self.rooms.open.values()):
            self.close_room(room, error)

    # Rooms

    def close_room(self, room: Room, error: ApiError) -> None:
        self.rooms.advance(room, "leave", Fault.of(error))
        if room.sequence:
            self.scheduler.close(room.sequence, error)

    def leave(self, room: Room, error: ApiError) -> None:
        """Close a room from this end, and tell the other."""
        link = self.links.get(room.link or 0)
        if link and link.phase in (Phase.UP, Phase.FAILING):
            self.send(link, protocol.Leave(room.id, Fault.of(error)))
        self.close_room(room, error)


def unexpected(link: Link, message: LinkMessage) -> LinkError:
    return LinkError(f"{type(message).__name__} came while the link was {link.phase.name.lower()}")
