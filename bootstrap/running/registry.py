"""A running registry: the table with its clock, probes, discovery and state file."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import NamedTuple, Self

from bootstrap.calls import Caller
from bootstrap.probing.probes import run_probe
from bootstrap.records import Demand, Heartbeat, HeartbeatReply, RoleRequest, Worker
from bootstrap.roles.reports import Balance
from bootstrap.running.feed import Feed
from bootstrap.running.roles import RoleController
from bootstrap.running.state_file import StateFile
from bootstrap.settings import TableSettings
from bootstrap.specs import Listing, WorkerSpec
from bootstrap.state.leases import LEASE_S
from bootstrap.state.probe_results import Probe, ProbeResult
from bootstrap.state.roster import OnChange
from bootstrap.state.table import Table
from pdcore.errors import ApiError, Incident, describe
from pdcore.tasks import AwakeClock, Tasks

log = logging.getLogger(__name__)

TICK_S = 0.1
SETTLE_S = LEASE_S + 1.0
"""Long enough for every live node to have sent a heartbeat."""
LONGEST_SETTLE_S = 30.0
"""The longest wait for the first probes. The wait for Kubernetes has no limit."""
STALL_S = 0.25


class _Saved(NamedTuple):
    """The part of the table that the state file keeps."""

    specs: dict[str, WorkerSpec]
    drained: set[str]


class Registry:
    """Runs a table in real time. Use it in `async with`.

    `demand` gives the figures of the router that embeds it. With None, no balancer runs.
    """

    def __init__(
        self,
        settings: TableSettings,
        on_change: OnChange,
        demand: Callable[[], Demand] | None = dict,
    ) -> None:
        self.clock = AwakeClock()
        self.table = Table(settings.probe_rules(), self._changed, time.time)
        self.feed = Feed(lambda: self.table)
        self.started = time.time()
        self.settled = False
        self.heartbeats = self.refused_heartbeats = 0
        self.verdicts: Counter[str] = Counter()
        self.discovery_problem = ""
        self._settings, self._on_change = settings, on_change
        self._state_file = StateFile(settings.state_file) if settings.state_file else None
        self._in_file: _Saved | None = None
        """What the state file holds. None after a write that failed, or may still finish."""
        self._changing = asyncio.Lock()
        self._awaits_discovery = settings.service_discovery
        self._caller, self._tasks = Caller(settings.worker_tls), Tasks()
        self.roles = RoleController(settings, self.table, self.clock, self._caller, self._tasks)
        self._demand = demand

    async def __aenter__(self) -> Self:
        settings, now = self._settings, self.clock()
        if settings.worker_ca_file:
            settings.worker_tls()  # This reports a bad file at the start.
        for spec in settings.listed_workers():
            self.table.enlist(Listing(spec), "flag", now)
        if self._state_file:
            state = self._state_file.load()
            for spec in state.workers:
                self.table.enlist(Listing(spec), "hand", now)
            for worker_id in state.drained & self.table.workers.keys():
                with contextlib.suppress(ApiError):
                    self.table.drain(worker_id, now)
            self._in_file = _Saved({spec.id: spec for spec in state.workers}, set(state.drained))
            self._tasks.start(self._keep_file_current(), "keeping the state file current")
        if settings.service_discovery:
            # The Kubernetes library is large and optional, so it is imported only when needed.
            from bootstrap.discovery.kubernetes import connect

            discovery = await connect(settings)
            self._tasks.start(discovery.run(self._discovered, self._discovery_failed), "discovery")
        await self._caller.__aenter__()
        self._tasks.start(self._keep_ticking(), "the registry's clock")
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._tasks.close()
        await self._caller.__aexit__()

    @property
    def workers(self) -> Mapping[str, Worker]:
        return self.table.workers

    @property
    def lost(self) -> Sequence[Worker]:
        return self.table.lost.workers()

    @property
    def balance(self) -> Balance | None:
        return self.roles.balance

    def incidents(self) -> Sequence[Incident]:
        return self.table.incidents.newest_first()

    def problems(self) -> list[str]:
        return [self.discovery_problem] if self.discovery_problem else []

    def resolve(self, worker_id: str) -> str:
        return self.table.resolve(worker_id)

    def spec_of(self, worker: Worker) -> WorkerSpec:
        return self.table.spec_of(worker.id)

    async def heartbeat(self, beat: Heartbeat) -> HeartbeatReply:
        self.heartbeats += 1
        reply, balancer = self.table.heartbeat(beat, self.clock()), self.roles.balancer
        if beat.worker.can_change_role and balancer.rules.acts:
            return reply.model_copy(update={"balancer": balancer.own_id})
        return reply

    async def set_role(self, worker: Worker, request: RoleRequest) -> None:
        await self.roles.change(worker, request)

    def suspect(self, worker_id: str, incident: Incident | None = None) -> None:
        self.table.suspect(worker_id, self.clock(), incident)

    async def enlist(self, spec: WorkerSpec) -> list[str]:
        async with self._saved(add=spec, undrain=spec.id):
            self.table.enlist(Listing(spec), "hand", self.clock())
        return []

    async def update(self, worker: Worker, changes: WorkerSpec) -> list[str]:
        return await self.enlist(self.spec_of(worker).updated(changes))

    async def remove(self, worker_id: str) -> list[str]:
        ids = self.table.removable(worker_id)
        async with self._saved(remove=ids):
            self.table.remove(worker_id, self.clock())
        return []

    async def drain(self, worker_id: str) -> list[str]:
        worker = self.table.drainable(worker_id)
        needs_saving = not worker.capabilities.sends_heartbeats and worker.id in self._lasting()
        async with self._saved(drain=worker.id if needs_saving else None):
            self.table.drain(worker_id, self.clock())
        return []

    @contextlib.asynccontextmanager
    async def _saved(
        self,
        add: WorkerSpec | None = None,
        remove: Sequence[str] = (),
        drain: str | None = None,
        undrain: str | None = None,
    ) -> AsyncIterator[None]:
        """A change is written before it is made, so that none that was accepted can be lost.

        One that leaves the file as it is needs no disk, and does not wait for other writes.
        """

        def changed(now: _Saved) -> _Saved:
            specs = {key: spec for key, spec in now.specs.items() if key not in remove}
            drained = now.drained - {*remove, undrain} | ({drain} if drain else set())
            return _Saved(specs | ({add.id: add} if add else {}), drained)

        if self._state_file is None or changed(now := self._to_save()) == now:
            yield
            return
        async with self._changing:
            await self._write(changed(self._to_save()))
            yield

    def _lasting(self) -> set[str]:
        """The workers that will be listed as soon as the registry starts again."""
        return self.table.listed_by("hand").keys() | self.table.listed_by("flag").keys()

    def _to_save(self) -> _Saved:
        specs = {key: each.spec for key, each in self.table.listed_by("hand").items()}
        return _Saved(specs, self.table.drained() & self._lasting())

    async def _write(self, saved: _Saved) -> None:
        assert self._state_file
        self._in_file = None
        await self._state_file.save(list(saved.specs.values()), saved.drained)
        self._in_file = saved

    async def _keep_file_current(self) -> None:
        """The file must lose a drain that its engine's restart has ended, and a change that was
        written but then refused. Otherwise the registry's next start would bring them back."""
        while True:
            await asyncio.sleep(10 * TICK_S)
            async with self._changing:
                if (saved := self._to_save()) != self._in_file:
                    with contextlib.suppress(ApiError):  # The next round tries again.
                        await self._write(saved)

    def _changed(self, worker_id: str, worker: Worker | None) -> None:
        self.feed.note(worker_id, worker)
        self.roles.note(worker_id, worker)
        self._on_change(worker_id, worker)

    def _discovered(self, listings: Sequence[Listing]) -> None:
        self.table.reconcile(listings, "kubernetes", self.clock())
        self._awaits_discovery, self.discovery_problem = False, ""

    def _discovery_failed(self, problem: str) -> None:
        self.discovery_problem = f"pods cannot be listed, so the last list stands: {problem}"

    async def _keep_ticking(self) -> None:
        started = self.clock()
        while True:
            try:
                now = self.clock()
                for probe in self.table.tick(now):
                    self._tasks.start(self._probe(probe), f"probe of {probe.spec.url}")
                self._settle(now - started)
            except Exception:  # If this loop ended, no worker's state would change again.
                log.exception("the registry's tick failed")
            await asyncio.sleep(TICK_S)

    def _settle(self, age: float) -> None:
        if self.settled or self._awaits_discovery or age < SETTLE_S:
            return
        if not self.table.unprobed or age >= LONGEST_SETTLE_S:
            self.settled = True
            self.feed.wake()
            if self._demand:  # Until now, a role that seemed lost may only have been unknown.
                self._tasks.start(self.roles.keep_balancing(self._demand), "the balancer")

    async def _probe(self, probe: Probe) -> None:
        slept = time.monotonic() - self.clock()
        try:
            result = await run_probe(probe, self._settings, self._caller)
        except Exception as error:
            log.exception("the probe of %s failed", probe.spec.url)
            result = ProbeResult("void", describe(error))
        now = self.clock()
        if time.monotonic() - now - slept > STALL_S and result.verdict in ("silent", "failing"):
            result = ProbeResult("void", "the registry was stalled, and may have missed the answer")
        self.verdicts[result.verdict] += 1
        self.table.report(probe, result, now)
