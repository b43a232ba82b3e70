"""The table of workers: every decision of the registry. No I/O; the time is an argument.

Feed it heartbeats and listings, call `tick` about ten times a second, run the probes that it
returns and `report` each. `now` must not advance while the caller is stalled.
"""

import math
from collections.abc import Callable, Iterable

from bootstrap.records import HEARTBEAT_INTERVAL_S, Heartbeat, HeartbeatReply, Worker, wall_time
from bootstrap.specs import Listing, Source, WorkerSpec
from bootstrap.state.entries import Entry, RoleSwitch, wrong_role
from bootstrap.state.groups import Groups, UrlAliases
from bootstrap.state.incidents import Incidents
from bootstrap.state.leases import LEASE_S, POLL_S, PROBE_S, Lease, worker_of
from bootstrap.state.lost_models import LostModels
from bootstrap.state.probe_health import ProbeHealth
from bootstrap.state.probe_results import Probe, ProbeResult
from bootstrap.state.roster import OnChange, Roster
from bootstrap.state.rules import ProbeRules
from bootstrap.state.schedule import MIN_GAP_S, Schedule
from pdcore.addresses import Endpoint
from pdcore.errors import ApiError, Cause, Incident

FORGET_STOPPED_S = 10.0
"""How long a worker that left as planned stays listed."""
RELAXED_FROM = 200
"""With more addresses than this, leaders send half the heartbeats and followers a quarter."""


def not_found(worker_id: str) -> ApiError:
    return ApiError(404, "worker_not_found", f"no worker has the id or URL {worker_id[:200]!r}")


class Table:
    """Holds an entry for each address, and publishes its record in `workers`."""

    def __init__(
        self, rules: ProbeRules, on_change: OnChange, wall: Callable[[], float] = wall_time
    ) -> None:
        self.workers = Roster(on_change)
        self.incidents = Incidents()
        self.lost = LostModels()
        self.unprobed: set[str] = set()
        """Listed addresses whose first probe has not ended."""
        self._rules, self._wall = rules, wall
        self._entries: dict[str, Entry] = {}
        self._schedule = Schedule()
        self._aliases = UrlAliases(self._entries)
        self._groups = Groups(lambda url: self._aliases.find(Endpoint.parse(url).worker_id))
        self._regroup = False
        self._forget_at: dict[str, float] = {}

    def heartbeat(self, beat: Heartbeat, now: float) -> HeartbeatReply:
        """Raises ApiError if it comes from an earlier start, or a worker that was removed."""
        entry = self._entry(beat.worker.id, beat.worker.url, now)
        lease = entry.lease
        if lease and beat.worker.boot_id < lease.told.boot_id:
            # Either it was delayed, or the worker's clock was set back. A probe will tell.
            self._schedule.hurry(entry.id, now)
            if beat.incident and beat.node_rank == 0:
                self.incidents.record(beat.incident, native=True)
            message = f"{entry.url} has started again since boot {beat.worker.boot_id}"
            raise ApiError(409, "stale_boot", message)
        entry.registered = True
        lease = self._renew(entry, beat, now, pushed=True)
        if beat.node_rank == 0 and lease.pushed and lease.alive:
            self._schedule.plan(entry.id, lease.heard + LEASE_S)
        self._publish(entry, now)
        if entry.deleted:
            message = "an operator has removed this worker: restart it, or POST it to /workers"
            raise ApiError(409, "worker_removed", message)
        slower = 1 if len(self._entries) <= RELAXED_FROM else 4 if beat.node_rank else 2
        return HeartbeatReply(drain=entry.draining, interval=HEARTBEAT_INTERVAL_S * slower)

    def enlist(self, listing: Listing, source: Source, now: float) -> str:
        """List a worker, or change its listing. A POST also undoes a drain or a removal."""
        spec = listing.spec
        entry = self._entry(spec.id, spec.url, now)
        before = entry.spec if entry.listings else None
        entry.listings[source] = listing
        if source == "hand":
            entry.deleted = entry.draining = False
        if entry.spec != before:
            self.identify_again(entry.id, now)
            self._regroup = True
        if entry.lease is None and before is None:
            self.unprobed.add(entry.id)
        self._publish(entry, now)
        return entry.id

    def delist(self, worker_id: str, source: Source, now: float) -> None:
        entry = self._entries.get(worker_id)
        if entry is None or entry.listings.pop(source, None) is None:
            return
        if entry.listings or entry.registered:
            self._publish(entry, now)
        else:
            self._forget(entry, now)

    def reconcile(self, listings: Iterable[Listing], source: Source, now: float) -> None:
        """Make these the only workers that this source lists."""
        wanted = {listing.spec.id: listing for listing in listings}
        for worker_id in self.listed_by(source).keys() - wanted.keys():
            self.delist(worker_id, source, now)
        for worker_id, listing in wanted.items():
            entry = self._entries.get(worker_id)
            if entry is None or entry.listings.get(source) != listing:
                self.enlist(listing, source, now)

    def listed_by(self, source: Source) -> dict[str, Listing]:
        entries = self._entries.values()
        return {entry.id: entry.listings[source] for entry in entries if source in entry.listings}

    def spec_of(self, worker_id: str) -> WorkerSpec:
        return self._require(worker_id).spec

    def drained(self) -> set[str]:
        """The third-party workers that an operator has drained. Only the registry knows this."""
        return {entry.id for entry in self._entries.values() if entry.draining and not entry.lease}

    def adopt(self, listing: Listing, worker: Worker, now: float, *, doubted: bool) -> None:
        """Start probing a worker from a registry's record of it. A following router does this."""
        known = worker.id in self._entries
        entry = self._entry(worker.id, worker.url, now)
        entry.listings["router"] = listing
        if not known and worker.capabilities.sends_heartbeats and worker.node_rank == 0:
            entry.lease = Lease.assumed(worker, now - LEASE_S if doubted else now)
            entry.draining = worker.state == "draining"
        elif not known:
            entry.health.assume(worker, doubted=doubted)
            entry.incident, entry.draining = worker.incident, worker.state == "draining"
        self._regroup = True
        self._schedule.hurry(entry.id, now)
        self._publish(entry, now)

    def removable(self, worker_id: str) -> list[str]:
        """The ids that `remove` would take away. Raises ApiError if it would refuse."""
        if self.lost.holds(worker_id) and worker_id not in self.workers:
            return []
        entry = self._require(worker_id)
        if "kubernetes" in entry.listings:
            message = f"Kubernetes would list {entry.url} again: drain it, or delete its pod"
            raise ApiError(409, "worker_discovered", message)
        return [each.id for each in (entry, *self._aliases.of(entry))]

    def remove(self, worker_id: str, now: float) -> None:
        entries = [self._entries[key] for key in self.removable(worker_id)]
        self.lost.retire(worker_id)
        if not entries:
            return
        entry, *aliases = entries
        for alias in aliases:
            self._forget(alias, now)
        if entry.registered:
            entry.listings.clear()
            entry.deleted = True
            self._publish(entry, now)
        else:
            self._forget(entry, now)

    def drainable(self, worker_id: str) -> Worker:
        """The worker that `drain` would act on. Raises ApiError if it would refuse."""
        entry = self._require(worker_id)
        if entry.is_follower:
            whom = f"its leader, {entry.leader.url}" if entry.leader else "its leader"
            raise ApiError(409, "worker_is_follower", f"{entry.url} is a follower: drain {whom}")
        return self.workers[entry.id]

    def drain(self, worker_id: str, now: float) -> None:
        """Keep new work from the worker until it restarts."""
        entry = self._entries[self.drainable(worker_id).id]
        entry.draining = True
        if entry.lease:
            self._schedule.hurry(entry.id, now)
        self._publish(entry, now)

    def switch_of(self, worker_id: str) -> RoleSwitch | None:
        return entry.switch if (entry := self._entries.get(worker_id)) else None

    def set_switch(self, worker_id: str, switch: RoleSwitch | None, now: float) -> None:
        self._entries[worker_id].switch = switch
        self._publish(self._entries[worker_id], now)

    def identify_again(self, worker_id: str, now: float) -> None:
        """Find out what is at this address, and ignore any probe of it that is under way."""
        if entry := self._entries.get(worker_id):
            self._schedule.forget(worker_id)
            self._schedule.hurry(worker_id, now)
            entry.health.relist()

    def suspect(self, worker_id: str, now: float, incident: Incident | None = None) -> None:
        """A request failed on the worker, so probe it soon. Its own incident ends it at once."""
        if (entry := self._entries.get(worker_id)) is None:
            return
        lease = entry.lease
        if lease and incident and incident.boot_id == lease.told.boot_id:
            lease.fail(incident, by_leader=True)
            self._publish(entry, now)
        if lease is None or lease.alive or entry.listings:
            self._schedule.hurry(worker_id, now)

    def resolve(self, worker_id: str) -> str:
        """The id under which a worker is shown, given any that it has."""
        return self._aliases.resolve(worker_id)

    def tick(self, now: float) -> list[Probe]:
        for worker_id in [key for key, at in self._forget_at.items() if at <= now]:
            worker = self.workers.get(worker_id)
            self._forget(self._entries[worker_id], now)
            if worker:
                self.lost.forgotten(worker, self.workers.values())
        if self._regroup:
            self._regroup = False
            touched = self._groups.regroup(self._entries.values())
            for entry in sorted(touched, key=lambda entry: entry.id):
                self._publish(entry, now)
        return [self._probe(self._entries[key], now) for key in self._schedule.due(now)]

    def report(self, probe: Probe, result: ProbeResult, now: float) -> None:
        if not self._schedule.finish(probe):
            return
        entry = self._entries[probe.worker_id]
        if result.heartbeat:
            self._polled(entry, result.heartbeat, probe, now)
        elif result.verdict == "void" or entry.excuses(result):
            pass
        elif entry.lease and (entry.lease.alive or not (result.described and entry.listings)):
            entry.lease.miss(result, probe.started, now, self._wall())
        else:
            self._check(entry, result, now)
        self.unprobed.discard(entry.id)
        self._schedule.plan(entry.id, max(self._next_probe(entry, probe), now + MIN_GAP_S))
        self._publish(entry, now)

    def _entry(self, worker_id: str, url: str, now: float) -> Entry:
        if (entry := self._entries.get(worker_id)) is None:
            if len(self._entries) >= self._rules.max_workers:
                message = f"the registry holds its limit of {self._rules.max_workers} workers"
                raise ApiError(503, "registry_full", message)
            entry = self._entries[worker_id] = Entry(worker_id, url, self._rules, now)
        return entry

    def _require(self, worker_id: str) -> Entry:
        entry = self._entries.get(self.resolve(worker_id))
        if entry is None or entry.id not in self.workers:
            raise not_found(worker_id)
        return entry

    def _forget(self, entry: Entry, now: float) -> None:
        del self._entries[entry.id]
        self._schedule.forget(entry.id)
        self._forget_at.pop(entry.id, None)
        self.unprobed.discard(entry.id)
        self._aliases.forget(entry)
        self._regroup = True
        for follower in entry.followers.values():
            follower.leader = None  # Its probe may report before the next regroup.
        self.workers.show(entry.id, None)
        for alias in self._aliases.of(entry):
            self._publish(alias, now)

    def _probe(self, entry: Entry, now: float) -> Probe:
        if lease := entry.lease:
            self._publish(entry, now)  # Its lease may just have expired.
            probe = Probe(
                entry.id,
                entry.spec,
                now,
                timeout=max(lease.patience(now), PROBE_S),
                native=lease.alive,
                drain=entry.draining and lease.alive and lease.told.state != "draining",
            )
        else:
            health = entry.health
            probe = Probe(
                entry.id,
                entry.spec,
                now,
                timeout=self._rules.check_timeout,
                known=health.described if health.up else None,
                refresh=health.wants_refresh(now),
                last_answer=health.last_answer,
            )
        self._schedule.start(probe)
        return probe

    def _next_probe(self, entry: Entry, last: Probe) -> float:
        if (lease := entry.lease) is None:
            return last.started + entry.health.interval()
        if lease.alive and lease.pushed:
            return lease.heard + LEASE_S
        if lease.alive:
            return last.started + POLL_S * min(3.0, max(1.0, len(self._entries) / RELAXED_FROM))
        if lease.ended and not entry.listings:
            return math.inf
        return last.started + self._rules.retry_interval

    def _renew(self, entry: Entry, beat: Heartbeat, now: float, *, pushed: bool) -> Lease:
        old = entry.lease
        if old is None or old.told.boot_id != beat.worker.boot_id:
            if old and old.worker(now).routable:
                cause = Cause(kind="exit", error="it started again without having said why")
                vanished = Incident(
                    worker=old.told.url, boot_id=old.told.boot_id, at=self._wall(), cause=cause
                )
                self.incidents.record(vanished, native=True, inferred=True)
            entry.lease = Lease(worker_of(beat, entry.id), now)
            entry.health, entry.incident = ProbeHealth(self._rules, now), None
            entry.deleted, entry.draining = False, entry.draining and old is None
            self.unprobed.discard(entry.id)
            self._schedule.plan(entry.id, now + LEASE_S)
            self._regroup = True
        assert entry.lease
        entry.lease.renew(beat, now, pushed=pushed)
        return entry.lease

    def _polled(self, entry: Entry, beat: Heartbeat, probe: Probe, now: float) -> None:
        lease = entry.lease
        other_start = lease is not None and lease.told.boot_id != beat.worker.boot_id
        if lease and other_start and lease.heard > probe.started:
            return  # A heartbeat from a later start arrived during the probe.
        if beat.node_rank == 0 and (entry.listings or beat.worker.id == entry.id):
            if beat.worker.id != entry.id:
                self._aliases.add(entry, beat.worker.id)
            self._renew(entry, beat, now, pushed=False)
        elif lease and (lease.alive or not entry.listings):
            stranger = ProbeResult("refused", "another node answers at its address")
            lease.miss(stranger, probe.started, now, self._wall())
        else:
            self._check(
                entry, ProbeResult("follower", described=entry.as_native_follower(beat)), now
            )

    def _check(self, entry: Entry, result: ProbeResult, now: float) -> None:
        entry.lease, entry.registered = None, False
        health, spec, described = entry.health, entry.spec, result.described
        has_fixed_role = described and described.node_rank == 0 and not described.can_change_role
        if described and has_fixed_role and spec.worker_type not in (None, described.role):
            result = ProbeResult("misconfigured", wrong_role(spec, described), described=described)
        before, was_up = health.described, health.up
        leaving = entry.draining or any(each.hold == "draining" for each in entry.listings.values())
        if health.take(result, now, leaving=leaving):
            entry.draining = False
        self._regroup |= health.described != before or (entry.is_follower and was_up != health.up)
        leader = entry.leader
        if leader and health.up:
            leader.health.lost_followers.discard(entry.id)
        if was_up and health.state == "dead" and health.cause:
            if leader:
                self._lose_follower(leader, entry, health.cause, now)
            elif not (before and before.capabilities.sends_heartbeats):
                self._blame(entry, health.cause)
        elif health.cause is None:
            entry.incident = None

    def _lose_follower(self, leader: Entry, follower: Entry, cause: Cause, now: float) -> None:
        """A third-party leader dies with its follower. A native one reports that itself."""
        if leader.lease or not leader.health.up:
            return
        rank = next(rank for rank, entry in leader.followers.items() if entry is follower)
        error = f"its follower at {follower.url} is gone: {cause.error}"[:2000]
        leader.health.lost_followers.add(follower.id)
        if leader.worker(now).state == "draining":
            leader.health.die(None)
        else:
            cause = Cause(kind=cause.kind, node_rank=rank, error=error)
            # A silence may be the fault of the registry's own network, so routers must check it.
            leader.health.die(cause, unheard=cause.kind == "silent")
            self._blame(leader, cause)
        self._publish(leader, now)

    def _blame(self, entry: Entry, cause: Cause) -> None:
        boot_id = entry.health.described.boot_id if entry.health.described else ""
        entry.incident = Incident(worker=entry.url, boot_id=boot_id, at=self._wall(), cause=cause)
        self.incidents.record(entry.incident, native=False)

    def _publish(self, entry: Entry, now: float) -> None:
        worker = entry.worker(now)
        if worker.state == "dead" and not entry.listings:
            stay = self._rules.forget_dead
            stay = stay if worker.incident else min(stay, FORGET_STOPPED_S)
            self._forget_at.setdefault(entry.id, now + stay)
        else:
            self._forget_at.pop(entry.id, None)
        if entry.deleted or self._aliases.twin(entry):
            self.workers.show(entry.id, None)
            return
        if entry.lease and worker.incident:
            self.incidents.record(worker.incident, native=True, inferred=worker.unheard)
        if worker.url != entry.url:
            worker = worker.model_copy(update={"url": entry.url})
        if self._aliases:
            worker = self._aliases.with_shown_peers(worker)
            for alias in self._aliases.of(entry):
                if self._aliases.twin(alias):
                    self.workers.show(alias.id, None)
        self.lost.listed(worker)
        self.workers.show(entry.id, worker)
