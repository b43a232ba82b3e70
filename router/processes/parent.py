"""The parent's edge processes: it starts them, tells them what it knows, and replaces lost ones."""

import asyncio
import contextlib
import logging
import math
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from bootstrap.records import Load, Worker
from pdcore.accepting import REST_S
from pdcore.config.fields import secret_fields
from pdcore.config.keyring import values_of
from pdcore.connections import shed
from pdcore.errors import OWN_LIMITS, ApiError, FatalError, describe
from pdcore.processes import describe_exit
from pdcore.tasks import AwakeClock, Tasks
from router.processes import messages as m
from router.processes.channel import receive_socket
from router.processes.child import Child
from router.processes.dealer import Dealer
from router.processes.edge import settings_for_edges
from router.processes.lost import report_lost
from router.processes.metrics import ProcessMetrics
from router.processes.requests import EdgeRequests, Shared
from router.processes.tunnel import TunnelEnd
from router.settings import RouterSettings
from router.tenants.sections import Sections

log = logging.getLogger(__name__)

PING_EVERY_S, SHORTEST_ROUND_S = 0.5, 0.005
COUNTS_EVERY_S = 1.0
"""An edge that dies takes with it what it has counted in at most this time."""
LAGGING_S = 1.0
"""An edge that leaves a ping unanswered for this long gets no new connections."""
FROZEN_S, START_S, STOP_S = 10.0, 120.0, 5.0
"""An edge is killed if it takes this long to answer a ping, to start, or to stop."""
RESTART_EVERY_S = 1.0
CATCH_UP_S = 3 * LAGGING_S
"""The deadline of `catch_up`. It allows for the round of pings under way, and for the next."""


@dataclass(frozen=True, slots=True)
class Hooks:
    """What the edges need from the rest of the parent."""

    overview: Callable[[], m.Overview]
    on_path: Callable[[str, bool], None]
    on_traffic: Callable[[bytes], None]


class EdgeProcesses:
    """Passes changes of workers and keys on to the edges, which run inside `running`."""

    _dealer: Dealer
    _server: web.Server

    def __init__(self, settings: RouterSettings, shared: Shared, hooks: Hooks, tasks: Tasks):
        self._settings, self._shared, self._hooks, self._tasks = settings, shared, hooks, tasks
        self._children: list[Child] = []
        self.metrics = ProcessMetrics(self._children)
        self._requests: dict[Child, EdgeRequests] = {}  # of the edges that are not lost
        self._started_at: dict[int, float] = {}
        # What each edge has been told, and a new one must be.
        self._sections, self._overview = Sections(), hooks.overview()
        self._workers: dict[str, m.WorkerChanged] = {}
        # A round pings every edge. Whoever wants one while another runs shares the next.
        self._round_wanted, self._round_done = asyncio.Event(), asyncio.Event()
        self._wants_traffic = False
        self._counts_due, self._clock = -math.inf, AwakeClock(longest_gap=2 * LAGGING_S)

    # What the edges are told.

    def configure(self, sections: Sections) -> None:
        self._sections = sections
        self._broadcast(self._configuration())

    def worker_changed(self, worker_id: str, worker: Worker | None) -> None:
        if worker is None:
            self._workers.pop(worker_id, None)
            self._broadcast(m.WorkerChanged(worker_id, None))
        else:
            # The rest changes with every heartbeat, and only placement reads it.
            steady = {"load": Load(total_tokens=worker.load.total_tokens), "ranks": (), "links": ()}
            key = worker.api_key.get_secret_value() if worker.api_key else ""
            message = m.WorkerChanged(worker_id, worker.model_copy(update=steady), key)
            if message != self._workers.get(worker_id):
                self._workers[worker_id] = message
                self._broadcast(message)
        self.share_overview()

    def share_overview(self) -> None:
        if (overview := self._hooks.overview()) != self._overview:
            self._overview = overview
            self._broadcast(overview)

    def cut_short(self, error: ApiError) -> None:
        self._broadcast(m.CutShort(m.Error.of(error)))

    def _configuration(self) -> m.Configure:
        settings = self._settings
        secrets = {
            name: values_of(getattr(settings, name)) for name in secret_fields(type(settings))
        }
        return m.Configure(secrets, self._sections)

    def _broadcast(self, message: m.Message) -> None:
        """It is sent at once, so that it comes before any request that a client makes next."""
        for child in self._requests:
            child.channel.send(message)
            child.channel.flush()

    # Waiting for the edges.

    async def catch_up(self) -> None:
        """Return once all that the edges have said so far is handled, apart from lagging ones."""
        self._round_wanted.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CATCH_UP_S):
                await self._round_done.wait()

    async def collect(self, with_traffic: bool = False) -> None:
        """Like `catch_up`, but the edges also send what they have counted."""
        self._counts_due = -math.inf
        self._wants_traffic |= with_traffic
        await self.catch_up()

    def middleware(self) -> Middleware:
        """Updates the edges before each of the parent's replies, so that the two never disagree."""

        @web.middleware
        async def in_step(request: web.Request, handler: Handler) -> web.StreamResponse:
            self.share_overview()
            return await handler(request)

        return in_step

    # Running them.

    @contextlib.asynccontextmanager
    async def running(
        self, server: web.Server, listener: socket.socket
    ) -> AsyncIterator[asyncio.Task[None]]:
        """Raises FatalError. Gives the task that watches the edges, which ends only by a fault."""
        self._server, self._dealer = server, Dealer(listener, self._children)
        try:
            for number in range(self._settings.processes):
                await self._start(number)
            await self._all_started()
            watch = self._tasks.start(self._watch(), "watching the edge processes")
            try:
                yield watch
            finally:
                watch.cancel()
        finally:
            await self._stop()

    async def _start(self, number: int) -> None:
        self._started_at[number] = self._clock()
        try:
            child = Child(number, settings_for_edges(self._settings), self._lose)
        except OSError as error:
            raise FatalError(f"cannot start an edge process: {describe(error)}") from None
        self._children[number : number + 1] = [child]
        requests = EdgeRequests(
            self._shared,
            child.channel.send,
            self.catch_up,
            self._tasks,
            self._settings.request_timeout_secs,
        )
        self._requests[child] = requests
        child.handlers |= requests.handlers | {
            m.Pong: partial(self._pong, child),
            m.PathChanged: partial(self._path_changed, child),
            m.Connections: partial(_count_connections, child),
            m.TrafficSummary: lambda message: self._hooks.on_traffic(message.data),
        }
        for message in (self._configuration(), *self._workers.values(), self._overview):
            child.channel.send(message)
        self._ping(child, wants_counts=False, wants_traffic=False)
        self._watch_tunnels(child)
        await child.connect()

    async def _all_started(self) -> None:
        for child in self._children:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(child.pong.wait(), START_S)
            if not child.is_serving:
                raise FatalError(f"edge process {child.number} did not start; see the log")

    async def _watch(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(PING_EVERY_S):
                    await self._round_wanted.wait()
            self._round_wanted.clear()
            done, self._round_done = self._round_done, asyncio.Event()
            await self._round()
            done.set()
            self.share_overview()
            for child in self._children:
                await self._check(child)
            await asyncio.sleep(SHORTEST_ROUND_S)

    async def _round(self) -> None:
        if wants_counts := self._clock() >= self._counts_due:
            self._counts_due = self._clock() + COUNTS_EVERY_S
        wants_traffic, self._wants_traffic = self._wants_traffic, False
        pinged = [child for child in self._requests if child.pinged_at is None]
        for child in pinged:
            self._ping(child, wants_counts, wants_traffic)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAGGING_S):
                for child in pinged:
                    await child.pong.wait()
        for child in pinged:
            child.is_lagging = not child.pong.is_set()
        for child in pinged:
            if child.is_lagging:
                self._dealer.deal(child.take_back())

    def _ping(self, child: Child, wants_counts: bool, wants_traffic: bool) -> None:
        child.pinged_at = self._clock()
        child.pong.clear()
        child.channel.send(m.Ping(wants_counts, wants_traffic, self._dealer.spare(child)))

    def _pong(self, child: Child, message: m.Pong) -> None:
        child.has_answered, child.is_lagging, child.pinged_at = True, False, None
        child.pong.set()
        self.metrics.dropped_lines += message.dropped_lines
        for model, counts in message.counts.items():
            self._shared.tallies.tally(model).add(counts)

    async def _check(self, child: Child) -> None:
        now, name = self._clock(), f"edge process {child.number}"
        if not child.is_lost:
            limit_s = FROZEN_S if child.has_answered else START_S
            if child.pinged_at is not None and now - child.pinged_at > limit_s:
                log.error("%s has not answered for %g s, and is killed", name, limit_s)
                child.process.kill()
                child.channel.close()
        elif (status := child.process.poll()) is None:
            child.process.kill()
        elif now - self._started_at[child.number] >= RESTART_EVERY_S and not self._is_draining:
            log.warning("%s %s, and is started again", name, describe_exit(status))
            try:
                await self._start(child.number)
                self.metrics.restarts += 1
            except FatalError as error:
                log.error("%s", error)

    @property
    def _is_draining(self) -> bool:
        return self._overview.draining

    def _lose(self, child: Child) -> None:
        """The edge's channel has closed, so nothing that it holds would ever be given back."""
        if (requests := self._requests.pop(child, None)) is None:
            return
        child.is_lost = True
        child.pong.set()
        lost = requests.abandon()
        for worker_id in child.cut_paths:
            self._hooks.on_path(worker_id, True)
        asyncio.get_running_loop().remove_reader(child.sockets)
        self._dealer.deal(child.take_back())
        child.close_sockets()
        if lost:
            report_lost(lost, child.number, self._hooks.on_traffic)

    async def _stop(self) -> None:
        """An edge ends when its channel closes."""
        for child in list(self._requests):
            child.channel.close()
            self._lose(child)
        self._dealer.close()
        deadline = self._clock() + STOP_S
        try:
            while self._clock() < deadline and any(
                c.process.poll() is None for c in self._children
            ):
                await asyncio.sleep(0.02)
        finally:
            for child in self._children:
                child.process.kill()
                child.process.wait(STOP_S)

    # What the edges say.

    def _path_changed(self, child: Child, message: m.PathChanged) -> None:
        """A worker is avoided for as long as any edge cannot reach it."""
        worker_id = message.worker_id
        (child.cut_paths.discard if message.is_reachable else child.cut_paths.add)(worker_id)
        self._hooks.on_path(worker_id, not any(worker_id in c.cut_paths for c in self._requests))

    def _watch_tunnels(self, child: Child) -> None:
        if not child.is_lost:
            asyncio.get_running_loop().add_reader(child.sockets, self._take_tunnels, child)

    def _take_tunnels(self, child: Child) -> None:
        loop = asyncio.get_running_loop()
        try:
            while True:
                end, note = receive_socket(child.sockets)
                protocol = partial(TunnelEnd, self._server, note)
                self._tasks.start(loop.connect_accepted_socket(protocol, end), "a new tunnel")
        except OSError as error:  # usually BlockingIOError, since no socket is left
            if error.errno in OWN_LIMITS:
                shed(self._server)
                loop.remove_reader(child.sockets)
                loop.call_later(REST_S, self._watch_tunnels, child)


def _count_connections(child: Child, message: m.Connections) -> None:
    child.connections += message.change
