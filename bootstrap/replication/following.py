"""A router that follows standalone registries: one by long poll, and the next if that fails."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Self
from urllib.parse import urlencode

import msgspec

from bootstrap.calls import CallError
from bootstrap.records import Demand, Heartbeat, HeartbeatReply, RoleRequest, Suspicion, Worker
from bootstrap.replication.replicas import Replicas, accepted
from bootstrap.replication.reporting import DemandReporter
from bootstrap.replication.view import View
from bootstrap.roles.reports import Balance
from bootstrap.running.registry import Registry
from bootstrap.settings import DirectorySettings
from bootstrap.specs import WorkerSpec
from bootstrap.state.groups import ASSUMED
from bootstrap.state.roster import OnChange
from pdcore.errors import ApiError, Incident
from pdcore.tasks import Tasks

log = logging.getLogger(__name__)

RETRY_S = 0.2
UNSETTLED_S = 5.0
"""A registry that stays unsettled for this long, as without Kubernetes, is left for the next."""
SUSPICION_GAP_S = 0.2
SHOW_CHANGE_S = 1.0
"""How long the reply to a change waits for that change to come back in a poll."""


def _for_this_start(worker: Worker | None) -> str:
    """A query that makes a registry refuse a change that arrives after the worker's restart."""
    is_native = worker and worker.capabilities.sends_heartbeats
    return f"?{urlencode({'boot_id': worker.boot_id})}" if worker and is_native else ""


class Following:
    """Stands in for a `Registry` in a router that follows others. Use it in `async with`.

    `own` probes the workers in the router's flags, and those that no registry can vouch for.
    """

    def __init__(
        self, settings: DirectorySettings, on_change: OnChange, demand: Callable[[], Demand] = dict
    ) -> None:
        self.own = Registry(settings, lambda worker_id, _: self._view.refresh(worker_id), None)
        self.settled = False
        self.started = self.own.started
        self.lost: Sequence[Worker] = ()
        self._view: View = View(self.own.table, on_change)
        self._replicas = Replicas(settings)
        self._failures: dict[str, str] = {}
        self._incidents: Sequence[Incident] = ()
        self._suspected: dict[str, Incident | None] = {}
        self._polled = asyncio.Event()
        self._stack, self._tasks = contextlib.AsyncExitStack(), Tasks()
        self._reporter = DemandReporter(self._replicas, demand, self._tasks)

    async def __aenter__(self) -> Self:
        for part in (self.own, self._replicas, self._tasks):
            await self._stack.enter_async_context(part)
        self._tasks.start(self._keep_following(), "following the registry")
        self._tasks.start(self._reporter.keep_reporting(), "reporting the demand")
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    @property
    def workers(self) -> Mapping[str, Worker]:
        return self._view.workers

    @property
    def connected(self) -> bool:
        return self._view.trusting

    @property
    def balance(self) -> Balance | None:
        return self._reporter.balance

    def incidents(self) -> Sequence[Incident]:
        """The registry's, and those that only this router saw."""
        told = {(incident.worker, incident.boot_id) for incident in self._incidents}
        own = [each for each in self.own.incidents() if (each.worker, each.boot_id) not in told]
        return sorted([*self._incidents, *own], key=lambda incident: -incident.at)

    def problems(self) -> list[str]:
        problems = self.own.problems()
        if len(self._failures) == len(self._replicas.urls):
            why = "; ".join(f"{url}: {failure}" for url, failure in self._failures.items())
            problems.append(f"no registry answers, so the router probes by itself ({why})")
        if kept := [worker.url for worker in self._view.kept()]:
            problems.append(f"the registry has lost {', '.join(kept[:8])}: post them again")
        return problems

    def resolve(self, worker_id: str) -> str:
        return self.own.resolve(worker_id)

    def spec_of(self, worker: Worker) -> WorkerSpec:
        return self._view.spec_of(worker)

    async def heartbeat(self, beat: Heartbeat) -> HeartbeatReply:
        outcomes = await self._replicas.relay("PUT", "/ranks", beat.model_dump_json().encode())
        replies = [HeartbeatReply.model_validate(each.json()) for each in accepted(outcomes)]
        return HeartbeatReply(
            drain=any(reply.drain for reply in replies),
            interval=max(reply.interval for reply in replies),
            balancer=min((reply.balancer for reply in replies if reply.balancer), default=""),
        )

    def suspect(self, worker_id: str, incident: Incident | None = None) -> None:
        self.own.suspect(worker_id, incident)
        if worker_id not in self.workers:
            return
        if worker_id not in self._suspected:
            self._tasks.start(self._pass_on_suspicion(worker_id), "a suspicion")
        self._suspected[worker_id] = incident or self._suspected.get(worker_id)

    async def enlist(self, spec: WorkerSpec) -> list[str]:
        behind = await self._replicas.change(
            "POST", "/workers", msgspec.json.encode(spec.revealed())
        )
        await self._show_change(lambda: spec.id in self.workers)
        return behind

    async def update(self, worker: Worker, changes: WorkerSpec) -> list[str]:
        """Only the registries know which parts of a record were listed and which were detected."""
        given = changes.model_dump(mode="json", exclude_unset=True) | changes.revealed()
        if "bootstrap_port" in given and changes.bootstrap_port is None:
            given["bootstrap_port"] = "none"  # A null would count as left out.
        try:
            body = msgspec.json.encode(given)
            return await self._replicas.change("PUT", f"/workers/{worker.id}", body)
        except ApiError as error:
            if error.status != 404:
                raise
        # Only this router lists it, so the registries get the whole listing.
        flagged = self.own.table.listed_by("flag").get(worker.id)
        spec = flagged.spec if flagged else self.spec_of(worker)
        if not flagged and ASSUMED in worker.metadata:
            spec = spec.model_copy(update={"dialect": None})
        return await self.enlist(spec.updated(changes))

    async def remove(self, worker_id: str) -> list[str]:
        behind = await self._change("DELETE", worker_id, "")
        self._view.drop(worker_id, self.own.clock())
        if worker_id in self.own.workers:
            await self.own.remove(worker_id)
        return behind

    async def drain(self, worker_id: str) -> list[str]:
        behind = await self._change("POST", worker_id, "/drain")
        if worker_id in self.own.workers:
            await self.own.drain(worker_id)
        await self._show_change(lambda: not (w := self.workers.get(worker_id)) or not w.routable)
        return behind

    async def set_role(self, worker: Worker, request: RoleRequest) -> None:
        """This is not kept for a registry that misses it, since it could undo a later change."""
        if request.if_changes is None:  # This makes a native worker refuse a delayed copy too.
            request = request.model_copy(update={"if_changes": worker.role_changes})
        path = f"/workers/{worker.id}/role{_for_this_start(worker)}"
        body = request.model_dump_json().encode()
        try:
            accepted(await self._replicas.relay("POST", path, body))
        except ApiError as error:
            if error.status != 404 or worker.id not in self.own.workers:
                raise
            await self.own.set_role(worker, request)  # Only this router lists the worker.

    async def _change(self, method: str, worker_id: str, action: str) -> list[str]:
        """A drain, or a native worker's removal, must not be replayed once the worker restarts."""
        worker = self.workers.get(worker_id)
        is_for_one_boot = worker and (action or worker.capabilities.sends_heartbeats)
        boot_id = worker.boot_id if worker and is_for_one_boot else ""

        def restarted() -> bool:
            latest = self.workers.get(worker_id)
            return bool(boot_id and latest and latest.boot_id not in ("", boot_id))

        try:
            path = f"/workers/{worker_id}{action}{_for_this_start(worker)}"
            return await self._replicas.change(method, path, outdated=restarted)
        except ApiError as error:
            if error.status != 404 or worker_id not in self.own.workers:
                raise
            return []  # Only this router lists the worker.

    async def _show_change(self, shown: Callable[[], bool]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SHOW_CHANGE_S):
                while not shown():
                    self._polled.clear()
                    await self._polled.wait()

    async def _pass_on_suspicion(self, worker_id: str) -> None:
        """A burst of failures makes one call, and a second only if it brings an incident."""
        try:
            sent: object = object()
            while sent != (incident := self._suspected[worker_id]):
                body = Suspicion(incident=incident).model_dump_json().encode()
                await self._replicas.tell("POST", f"/workers/{worker_id}/check", body)
                await asyncio.sleep(SUSPICION_GAP_S)
                sent = incident
        finally:
            del self._suspected[worker_id]

    async def _keep_following(self) -> None:
        urls = self._replicas.urls
        for url in itertools.cycle(urls):
            try:
                await self._follow(url)
            except CallError as error:
                if url not in self._failures:
                    log.warning("registry %s cannot be followed: %s", url, error)
                self._failures[url] = str(error)
            except Exception:  # If this loop ended, the router's view would freeze.
                log.exception("following %s failed", url)
                self._failures[url] = "an internal error; see the log"
            self._view.lose_registry(self.own.clock())
            if len(self._failures) == len(urls):
                self.settled |= self.own.settled
                await asyncio.sleep(RETRY_S)

    async def _follow(self, url: str) -> None:
        cursor, patient_until = "", self.own.clock() + UNSETTLED_S
        while True:
            changes = await self._replicas.poll(url, cursor)
            if not cursor:
                log.info("following registry %s", url)
                self._failures.clear()
            if self._replicas.owes(url):  # Its list lacks a change that was made through us.
                changes = changes.model_copy(update={"settled": False})
            self._view.apply(changes, self.own.clock())
            if changes.incidents is not None:
                self._incidents = changes.incidents
            cursor, self.lost = changes.cursor, changes.lost
            self.settled |= changes.settled
            self.started = changes.started or self.own.started
            self._polled.set()
            if changes.settled or len(self._replicas.urls) == 1:
                patient_until = self.own.clock() + UNSETTLED_S
            elif self.own.clock() > patient_until:
                return
