"""A node other than 0: joins its leader, and passes orders and reports between it and the ranks."""

import asyncio
import logging
import math

from bootstrap.records import Heartbeat, RankStatus
from pdcore.errors import Cause, CauseKind, FatalError
from workers.messages import Report
from workers.node.model import Model
from workers.node.network import protocol
from workers.node.network.wire import Wire
from workers.node.node import Node
from workers.settings import WorkerSettings

log = logging.getLogger(__name__)

REJOIN_S = 0.25
LAST_WORD_S = 2.0
"""How long an ended node waits for its leader's final status."""


class Follower(Node):
    """A node that decides nothing, and takes its state from the leader."""

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings)
        self.leader: Heartbeat | None = None
        """The leader's latest heartbeat."""
        self._wire = Wire()
        self._connected: asyncio.Task[None] | None = None
        self._started = False
        self._trouble = "opening the model"
        self._heard_at = self._pinged_at = -math.inf

    async def start(self) -> None:
        settings = self.settings
        model = await self.open_model()
        deadline = self.clock() + settings.dist_timeout
        while not self._started:
            if self.clock() >= deadline:
                limit = f"--dist-timeout, {settings.dist_timeout:g} s"
                raise FatalError(f"gave up after {limit}: {self._trouble}")
            self._connected = self.tasks.start(self._join(model), "follow the leader")
            await asyncio.wait([self._connected])
            await asyncio.sleep(REJOIN_S)

    async def _join(self, model: Model) -> None:
        settings, self._wire = self.settings, Wire()
        self._send(protocol.Join(settings.node_rank, self.url, model.terms(), self.ranks.pids))
        url = f"http://{settings.dist_init_addr}/join?version={protocol.VERSION}"
        reason = await self._wire.dial(
            url, settings.cluster_token, settings.rank_timeout, lambda d: self._received(model, d)
        )
        if self._started:
            self._lose_leader("unreachable", f"its node is gone: {reason}")
        elif not self.ended:
            self.leader = None
            trouble = f"cannot join the leader at {settings.dist_init_addr} yet: {reason}"
            if trouble != self._trouble:
                log.info("%s", trouble)
            self._trouble = trouble

    def _send(self, message: protocol.FromFollower) -> None:
        self._wire.send(protocol.encode(message))

    def _received(self, model: Model, data: bytes) -> None:
        self._heard_at = self.clock()
        try:
            self._dispatch(model, protocol.decode(protocol.from_leader, data))
        except protocol.NodeMessageError as error:
            if self._started:
                self._lose_leader("exception", f"its node broke the protocol: {error}")
            else:
                self._wire.close(f"it broke the protocol: {error}")

    def _dispatch(self, model: Model, message: protocol.FromLeader) -> None:
        match message:
            case protocol.Ordered(order) if self._started:
                self.ranks.send(order)
            case protocol.Status(heartbeat):
                self._follow(protocol.parse(Heartbeat, heartbeat))
            case protocol.Start(setup) if not self._started:
                self._started = True
                self.ranks.set_up(setup, model, self.rank_host)
            case protocol.Refuse(reason):
                self.refuse(FatalError(f"the leader refused this node: {reason[:2000]}"))

    def _follow(self, leader: Heartbeat) -> None:
        self.leader = leader
        if leader.incident and (not self.incident or self.incident.at == leader.incident.at):
            self.incident = leader.incident
        if leader.state == "ready" and self.state == "starting":
            log.info(
                "this is node %d of worker %s, and serves no requests itself",
                *(self.settings.node_rank, leader.worker.url),
            )
        self.enter("ready" if leader.next_role else leader.state)

    def reported(self, rank: int, report: Report) -> None:
        if self._started:
            self._send(protocol.Reported(rank, report))

    def lost(self, rank: int, error: str, last_words: str) -> None:
        if self._started:
            self._send(protocol.Lost(rank, error, last_words))
        else:
            cause = self.own_cause(error, "start-up", last_words)
            self.fail(cause.model_copy(update={"kind": "exit", "rank": rank}))

    def tick(self, now: float) -> None:
        if now - self._pinged_at >= protocol.PING_INTERVAL_S:
            self._pinged_at = now
            self._send(protocol.Ping())
        if (silence := now - self._heard_at) < self.settings.rank_timeout:
            return
        if self._started:
            self._lose_leader(
                "silent", f"its node is frozen or cut off: silent for {silence:.1f} s"
            )
        elif self.leader:
            self._wire.close("it went silent")

    def _lose_leader(self, kind: CauseKind, error: str) -> None:
        self.fail(Cause(kind=kind, rank=0, node_rank=0, error=error))

    def fail(self, cause: Cause) -> None:
        if not self.ended:
            self.incident = self.incident_of(cause)
            self.enter("failed")
            self._send(protocol.Quit(cause.model_dump_json()))
            self._wire.close()

    def drain(self) -> None:
        """Drain the whole worker, since it cannot run without this node."""
        if self._started:
            self._send(protocol.Drain())
        else:
            self.enter("stopped")
            self._wire.close()

    async def wind_down(self) -> None:
        if self._connected:
            await asyncio.wait([self._connected], timeout=LAST_WORD_S)

    def rank_statuses(self) -> tuple[RankStatus, ...]:
        ranks = self.leader.ranks if self.leader else ()
        return tuple(rank for rank in ranks if rank.node_rank == self.settings.node_rank)

    def age(self) -> float:
        return self.clock() - self._heard_at

    def reason(self) -> str:
        if self.incident:
            return str(self.incident.cause)
        return self.leader.reason if self.leader else self._trouble

    def heartbeat(self) -> Heartbeat | None:
        # A failure before the start is not the worker's, since the leader waits for a new node.
        if self.leader is None or (self.incident and not self._started):
            return None
        return Heartbeat(
            worker=self.leader.worker,
            node_rank=self.settings.node_rank,
            node_url=self.url,
            sequence=next(self.sequence),
            state=self.state,
            reason=self.reason(),
            ranks=self.rank_statuses(),
            incident=self.incident,
        )
