"""Admits the leader's followers, passes their messages on, and reports one that is lost."""

import logging
from dataclasses import dataclass
from typing import Protocol

from aiohttp import web

from pdcore.errors import Cause, CauseKind
from workers.engine.watchdog import Watchdog
from workers.node.network import protocol
from workers.node.network.wire import Wire, accept
from workers.node.processes.ranks import Listener
from workers.settings import WorkerSettings

log = logging.getLogger(__name__)


class FollowerHost(Listener, Protocol):
    """The part of the leader that `Followers` calls."""

    @property
    def settings(self) -> WorkerSettings: ...

    @property
    def watchdog(self) -> Watchdog: ...

    def terms(self) -> dict[str, str]:
        """Raises ApiError while the leader does not know them yet."""

    def judge(self) -> None: ...

    def drain(self) -> None: ...


@dataclass(eq=False)
class _Follower:
    wire: Wire
    node_rank: int | None = None
    """None until it has joined."""
    silent_since: float | None = None


class Followers:
    """A leader's connections to its followers."""

    def __init__(self, chief: FollowerHost) -> None:
        self._leader, self._settings = chief, chief.settings
        self._connected: list[_Follower] = []
        self._joined: dict[int, _Follower] = {}
        self._started = False

    def __len__(self) -> int:
        return len(self._joined)

    def send(self, message: protocol.FromLeader) -> None:
        self._started |= isinstance(message, protocol.Start)
        if self._joined:
            data = protocol.encode(message)
            for follower in self._joined.values():
                follower.wire.send(data)

    def tick(self, now: float) -> None:
        for follower in list(self._connected):
            follower.silent_since = follower.silent_since or now
            if (silence := now - follower.silent_since) >= self._settings.rank_timeout:
                self._leave(follower, "silent", f"is frozen or cut off: silent for {silence:.1f} s")

    def close(self) -> None:
        for follower in [*self._connected, *self._joined.values()]:
            follower.wire.close()

    async def handle(self, request: web.Request) -> web.WebSocketResponse:
        token = self._settings.cluster_token
        socket = await accept(request, token, protocol.VERSION, self._leader.terms)
        self._connected.append(follower := _Follower(Wire()))
        reason = "its connection closed"
        try:
            reason = await follower.wire.serve(socket, lambda data: self._received(follower, data))
        finally:
            self._leave(follower, "unreachable", f"is gone: {reason}")
        return socket

    def _received(self, follower: _Follower, data: bytes) -> None:
        follower.silent_since = None
        try:
            self._dispatch(follower, protocol.decode(protocol.from_follower, data))
        except protocol.NodeMessageError as error:
            self._leave(follower, "exception", f"broke the protocol: {error}")

    def _dispatch(self, follower: _Follower, message: protocol.FromFollower) -> None:
        if follower.node_rank is None:
            if isinstance(message, protocol.Join):
                self._join(follower, message)
            return
        if not self._started:  # Until then, a follower can only join or leave.
            return
        own = self._settings.ranks_of(follower.node_rank)
        match message:
            case protocol.Reported(rank, report) if rank in own:
                self._leader.reported(rank, report)
            case protocol.Lost(rank, error, last_words) if rank in own:
                self._leader.lost(rank, error, last_words)
            case protocol.Drain():
                self._leader.drain()
            case protocol.Quit(cause):
                self._quit(protocol.parse(Cause, cause))

    def _quit(self, cause: Cause) -> None:
        if cause.rank not in (None, *range(self._settings.tp_size * self._settings.pp_size)):
            raise protocol.NodeMessageError(f"this worker has no rank {cause.rank}")
        self._leader.watchdog.blame(cause)
        self._leader.judge()

    def _join(self, follower: _Follower, join: protocol.Join) -> None:
        if reason := self._objection(join):
            log.warning("refused node %d at %s: %s", join.node_rank, join.url, reason)
            follower.wire.send(protocol.encode(protocol.Refuse(reason)))
            follower.wire.close()
            return
        follower.node_rank = join.node_rank
        self._joined[join.node_rank] = follower
        for rank, pid in zip(self._settings.ranks_of(join.node_rank), join.pids, strict=True):
            self._leader.watchdog.started(rank, pid)
        log.info("node %d has joined from %s", join.node_rank, join.url)

    def _objection(self, join: protocol.Join) -> str:
        differences = [
            f"{name} is {mine} on the leader and {theirs[:100]} on node {join.node_rank}"
            for name, mine in self._leader.terms().items()
            if (theirs := join.terms.get(name, "unset")) != mine
        ]
        if differences:
            return "; ".join(differences)
        if not 0 < join.node_rank < self._settings.nnodes:
            return f"a worker of {self._settings.nnodes} nodes has no follower {join.node_rank}"
        if len(join.pids) != (ranks := self._settings.ranks_per_node):
            return f"node {join.node_rank} has {len(join.pids)} ranks, and needs {ranks}"
        if join.node_rank in self._joined or self._started:
            return f"another node has joined with --node-rank {join.node_rank}"
        return ""

    def _leave(self, follower: _Follower, kind: CauseKind, how: str) -> None:
        if follower not in self._connected:
            return
        self._connected.remove(follower)
        if follower.node_rank is None or not self._started:
            follower.wire.close()
        if (node_rank := follower.node_rank) is None:
            return
        ranks = self._settings.ranks_of(node_rank)
        if self._started:
            # The connection stays open, so that a frozen node learns the cause when it resumes.
            self._leader.watchdog.lost(ranks[0], kind, f"its node {how}")
            self._leader.judge()
            return
        log.warning("node %d %s; waiting for it again", node_rank, how)
        del self._joined[node_rank]
        for rank in ranks:
            self._leader.watchdog.started(rank, None)
