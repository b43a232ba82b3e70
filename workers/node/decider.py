"""Runs the engine on the event loop, giving it the time and its links' sockets."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aiohttp import web

from pdcore.addresses import Endpoint
from pdcore.errors import ApiError
from workers.engine.scheduler import Scheduler
from workers.handoff import protocol
from workers.handoff.protocol import Hello
from workers.messages import Done, Order, Report
from workers.node.network.wire import Socket, Wire
from workers.node.node import Node
from workers.planner import Engine, needs_step
from workers.roles import Roles


class Decider:
    """Does the engine's I/O, as its `Wires`. An exception in the engine ends the worker."""

    def __init__(
        self, node: Node, me: Hello, scheduler: Scheduler, to_ranks: Callable[[Order], None]
    ) -> None:
        self._node, self._to_ranks = node, to_ranks
        self.engine = Engine(me, node.settings, scheduler, self)
        self.roles = Roles(self.engine, me.url)
        self._wires: dict[int, Wire] = {}
        self._next_step: asyncio.Handle | None = None
        self._resume: asyncio.TimerHandle | None = None

    @contextmanager
    def turn(self) -> Iterator[float]:
        """Wrap a call into the engine: yield the time, and schedule a step afterwards."""
        try:
            yield self._node.clock()
        except ApiError:
            raise
        except Exception as error:
            self._node.crashed(error)
        finally:
            if self._next_step is None:
                self._next_step = asyncio.get_running_loop().call_soon(self._step)

    def _step(self) -> None:
        for handle in (self._next_step, self._resume):
            if handle:
                handle.cancel()
        self._next_step = self._resume = None
        try:
            now = self._node.clock()
            if (resume_at := self.engine.step(now)) is not None:
                self._resume = asyncio.get_running_loop().call_later(resume_at - now, self._step)
        except Exception as error:
            self._node.crashed(error)

    def reported(self, rank: int, report: Report) -> None:
        if not needs_step(report):
            return
        with self.turn() as now:
            self.engine.reported(rank, report, now)
        if isinstance(report, Done):
            self._step()  # The next plan goes first, so ranks compute while replies are sent.

    # Wires

    def to_ranks(self, order: Order) -> None:
        self._to_ranks(order)

    def dial(self, link: int, host: str, port: int) -> None:
        wire = self._wires[link] = Wire()
        url = f"{Endpoint(host, port).url}/link?version={protocol.VERSION}"
        self._node.tasks.start(self._dial(link, wire, url), f"link {link}")

    def to_peer(self, link: int, data: bytes) -> None:
        self._wires[link].send(data)

    def hang_up(self, link: int) -> None:
        self._wires.pop(link).close()

    async def _dial(self, link: int, wire: Wire, url: str) -> None:
        settings = self._node.settings
        reason = await wire.dial(
            url, settings.cluster_token, settings.rank_timeout, lambda d: self._received(link, d)
        )
        self._closed(link, reason)

    async def serve_link(self, request: web.Request, socket: Socket) -> None:
        """Serve the prefill's end of a link until it closes."""
        if self.roles.current != "prefill":
            await socket.send_bytes(self.roles.farewell())
            return
        assert self.engine.end is not None
        link = self.engine.end.new_link(request.remote or "?", self._node.clock()).number
        wire = self._wires[link] = Wire()
        reason = "its connection closed"
        try:
            reason = await wire.serve(socket, lambda data: self._received(link, data))
        finally:
            self._closed(link, reason)

    def _received(self, link: int, data: bytes) -> None:
        assert self.engine.end is not None
        with self.turn() as now:
            self.engine.end.received(link, data, now)

    def _closed(self, link: int, reason: str) -> None:
        assert self.engine.end is not None
        with self.turn() as now:
            self.engine.end.closed(link, reason, now)
        self._node.heartbeats.wake()
