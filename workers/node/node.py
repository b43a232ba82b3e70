"""What a leader and a follower share: ranks, heartbeats, health, and one way to end."""

import asyncio
import itertools
import logging
import math
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator

from bootstrap.records import Heartbeat, NodeState, RankStatus
from pdcore.addresses import Endpoint
from pdcore.errors import ApiError, Cause, FatalError, Incident, describe
from pdcore.tasks import AwakeClock, Tasks
from workers.messages import Report
from workers.node.model import Model
from workers.node.network.heartbeats import ThreadedHeartbeats
from workers.node.network.hosts import advertised_host, rank_host
from workers.node.processes.ranks import LocalRanks
from workers.settings import WorkerSettings

log = logging.getLogger(__name__)

TICK_S = 0.1


class Node(ABC):
    """One `pdgate worker` process."""

    def __init__(self, settings: WorkerSettings) -> None:
        self.settings = settings
        host = advertised_host(settings)
        self.url = Endpoint(host, settings.port, "https" if settings.ssl_certfile else "http").url
        self.rank_host = rank_host(settings, host)
        self.clock = AwakeClock()
        self.tasks = Tasks(on_error=self.crashed)
        self.ranks = LocalRanks(settings, self, self.tasks)
        self.sequence: Iterator[int] = itertools.count(1)
        self.heartbeats = ThreadedHeartbeats(settings, self.heartbeat, self.sequence, self.drain)
        self.state: NodeState = "starting"
        self.incident: Incident | None = None
        self.polled_at = -math.inf
        """When `/server_info` was last read, as a registry does if it gets no heartbeats."""
        self._ended = asyncio.Event()
        self._refusal: FatalError | None = None

    @abstractmethod
    async def start(self) -> None:
        """Join the other nodes and load the model. Raises FatalError if that fails."""

    @abstractmethod
    def tick(self, now: float) -> None: ...

    @abstractmethod
    def reported(self, rank: int, report: Report) -> None: ...

    @abstractmethod
    def lost(self, rank: int, error: str, last_words: str) -> None: ...

    @abstractmethod
    def heartbeat(self) -> Heartbeat | None: ...

    @abstractmethod
    def rank_statuses(self) -> tuple[RankStatus, ...]: ...

    @abstractmethod
    def reason(self) -> str:
        """Say why the node is not ready."""

    @abstractmethod
    def age(self) -> float:
        """Return the seconds since the quietest rank, or a follower's leader, was heard."""

    @abstractmethod
    def drain(self) -> None: ...

    @abstractmethod
    def fail(self, cause: Cause) -> None: ...

    @abstractmethod
    async def wind_down(self) -> None:
        """Do what must be done after the node has ended and before its ranks are killed."""

    async def run(self) -> None:
        """Run until the node has drained or failed. Raises FatalError if it cannot start."""
        async with self.heartbeats, self.tasks:
            try:
                starting = self.tasks.start(self._start(), "start")
                self.tasks.start(self._keep_ticking(), "tick")
                await self._ended.wait()
                starting.cancel()
                await self.wind_down()
            finally:
                await self.ranks.end()
                await self.heartbeats.flush()
        if self._refusal:
            raise self._refusal

    async def _start(self) -> None:
        try:
            await self.start()
        except FatalError as error:
            self.refuse(error)

    async def open_model(self) -> Model:
        """Check the flags against the model, and only then start the ranks."""
        model = await Model.open(self.settings)
        await self.ranks.start()
        return model

    async def _keep_ticking(self) -> None:
        while True:
            self.tick(self.clock())
            await asyncio.sleep(TICK_S)

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    def enter(self, state: NodeState) -> None:
        """Change state. `stopped` and `failed` are final."""
        if self.ended or state == self.state:
            return
        self.state = state
        self.heartbeats.wake()
        if state in ("stopped", "failed"):
            self._ended.set()

    def refuse(self, error: FatalError) -> None:
        """End because of a mistake in the set-up. It is reported as an incident too."""
        if not self.ended:
            self._refusal = error
            self.fail(self.own_cause(str(error), "start-up"))

    def crashed(self, error: BaseException) -> None:
        """End after a bug in this process, which could otherwise look healthy and do nothing."""
        words = "".join(traceback.format_exception(error))
        self.fail(self.own_cause(describe(error), "the node process", words))

    def own_cause(self, error: str, phase: str, last_words: str = "") -> Cause:
        return Cause(
            kind="exception",
            node_rank=self.settings.node_rank,
            phase=phase,
            error=error[:2000],
            last_words=last_words[-4000:],
        )

    def incident_of(self, cause: Cause) -> Incident:
        beat = self.heartbeat()
        worker, boot_id = (beat.worker.url, beat.worker.boot_id) if beat else (self.url, "")
        return Incident(worker=worker, boot_id=boot_id, at=time.time(), cause=cause)

    def require(self, *states: NodeState) -> None:
        """Raises ApiError (503) with the reason, unless the node is in one of `states`."""
        if self.state not in states:
            code = "draining" if self.state in ("draining", "stopped") else "not_ready"
            message = f"{self.url} is {self.state}" + (self.reason() and f": {self.reason()}")
            raise ApiError(503, code, message, incident=self.incident)
