"""A router's view of the workers: a registry's records, or its own probes where those may be wrong.

No I/O; the time is an argument.
"""

from collections.abc import Iterable

from pydantic import SecretStr

from bootstrap.records import Changes, Worker
from bootstrap.specs import Listing, WorkerSpec
from bootstrap.state.roster import OnChange, Roster
from bootstrap.state.table import Table


class View:
    """Merges a registry's records with those of `own`, whose `on_change` must call `refresh`."""

    def __init__(self, own: Table, on_change: OnChange) -> None:
        self.workers = Roster(on_change)
        self.trusting = False
        """Whether a settled registry is answering."""
        self._own = own
        self._told: dict[str, Worker] = {}
        self._checked: set[str] = set()
        """Workers that the router probes itself, though a registry told it of them."""
        self._orphans: set[str] = set()
        """Workers that the router probes itself because the registry has stopped listing them."""
        self._heard: dict[str, Worker] = {}
        """What the registry that we follow has said, settled or not."""
        self._boot_aliases: dict[str, tuple[str, str]] = {}
        """By worker id: the registry's boot id for an engine, and the one shown in its place."""

    def lose_registry(self, now: float) -> None:
        """Keep the workers that are known, and probe them from the router."""
        self.trusting = False
        self._check_all(self._told, now)

    def apply(self, changes: Changes, now: float) -> None:
        fresh = {worker.id: _with_key(worker, changes) for worker in changes.workers}
        if changes.whole:
            self._heard = {}
        self._heard |= fresh
        for worker_id in changes.removed:
            self._heard.pop(worker_id, None)
        if not changes.settled:
            self._told |= {key: new for key, new in fresh.items() if key not in self.workers}
            self.lose_registry(now)
        elif changes.whole or not self.trusting:
            self.trusting, fresh = True, self._heard
            self._orphans |= self._told.keys() - fresh.keys()
            self._check_all(self._orphans, now)
        for worker_id in changes.removed:
            self._remove(worker_id, now)
        if changes.settled:
            for worker in fresh.values():
                self._take(worker, now)
            self._review_orphans(now)

    def drop(self, worker_id: str, now: float) -> None:
        self._told.pop(worker_id, None)
        self._boot_aliases.pop(worker_id, None)
        self._orphans.discard(worker_id)
        self._release(worker_id, now)

    def refresh(self, worker_id: str) -> None:
        """Show a worker's best record: our own if we probe it, else the registry's."""
        told, own = self._told.get(worker_id), self._own.workers.get(worker_id)
        worker = own if told is None or (own and worker_id in self._checked) else told
        self.workers.show(worker_id, worker)

    def _take(self, worker: Worker, now: float) -> None:
        self._orphans.discard(worker.id)
        shown = self.workers.get(worker.id)
        worker = self._with_steady_boot_id(worker, shown)
        if worker.unheard and worker.id not in self._checked:
            # The fault may lie between the worker and the registry.
            same_start = shown is not None and shown.boot_id == worker.boot_id
            self._check(shown if shown and same_start else worker, now, doubted=True)
        self._told[worker.id] = worker
        if worker.unheard or _is_earlier_start(worker, shown):
            self.refresh(worker.id)
        else:
            self._release(worker.id, now)

    def _with_steady_boot_id(self, worker: Worker, shown: Worker | None) -> Worker:
        """Keep an engine's boot id when the router moves from one registry to another.

        The two may have probed different pods behind one URL. The router probed the engine itself
        in between, so it would have seen a real restart.
        """
        probed_here = worker.id in self._checked and not worker.capabilities.sends_heartbeats
        if probed_here and shown and shown.routable and shown.boot_id:
            self._boot_aliases[worker.id] = worker.boot_id, shown.boot_id
        theirs, ours = self._boot_aliases.get(worker.id, ("", ""))
        if worker.boot_id != theirs or theirs == ours:
            self._boot_aliases.pop(worker.id, None)
            return worker
        return worker.model_copy(update={"boot_id": ours})

    def _remove(self, worker_id: str, now: float) -> None:
        told = self._told.get(worker_id)
        if told and told.unheard and worker_id in self._checked:
            self._orphans.add(worker_id)  # The registry may only have failed to reach it.
        else:
            self.drop(worker_id, now)

    def _review_orphans(self, now: float) -> None:
        """A registry may have lost listings, so keep those whose model and role it lacks."""
        if not self._orphans:
            return
        served = {(w.model, w.role) for w in self._heard.values() if w.routable}
        for worker_id in sorted(self._orphans):
            worker = self.workers.get(worker_id)
            if worker is None or not worker.routable or (worker.model, worker.role) in served:
                self.drop(worker_id, now)

    def kept(self) -> list[Worker]:
        """Workers that get traffic though the registry does not list them."""
        return [self.workers[key] for key in sorted(self._orphans) if key in self.workers]

    def _check_all(self, ids: Iterable[str], now: float) -> None:
        for worker_id in [key for key in ids if key not in self._checked]:
            if (worker := self._told[worker_id]).state != "misconfigured":
                self._check(worker, now, doubted=False)

    def _check(self, worker: Worker, now: float, *, doubted: bool) -> None:
        self._checked.add(worker.id)
        spec = self.spec_of(worker)
        listing = Listing(spec, "starting", worker.reason) if worker.held else Listing(spec)
        self._own.adopt(listing, worker, now, doubted=doubted)
        self.refresh(worker.id)

    def spec_of(self, worker: Worker) -> WorkerSpec:
        """A listing that would lead to this record."""
        leader = self._told.get(worker.leader)
        reports_itself = worker.capabilities.sends_heartbeats
        return WorkerSpec(
            url=worker.url,
            worker_type=None if reports_itself or worker.role == "both" else worker.role,
            bootstrap_port=worker.listed_bootstrap_port,
            dialect=None if reports_itself else worker.dialect,
            model_id=worker.model,
            api_key=worker.api_key,
            leader=leader.url if leader else None,
            node_rank=worker.node_rank or None,
            generates=None if worker.generates else False,
        )

    def _release(self, worker_id: str, now: float) -> None:
        if worker_id in self._checked:
            self._checked.discard(worker_id)
            self._own.delist(worker_id, "router", now)
        self.refresh(worker_id)


def _is_earlier_start(told: Worker, shown: Worker | None) -> bool:
    """A registry that was cut off may have missed a restart. Only native boot ids are ordered."""
    is_native = told.capabilities.sends_heartbeats
    return is_native and shown is not None and "" < told.boot_id < shown.boot_id


def _with_key(worker: Worker, changes: Changes) -> Worker:
    key = changes.keys.get(worker.id)
    return worker.model_copy(update={"api_key": SecretStr(key)}) if key else worker
