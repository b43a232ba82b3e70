"""Holds a history to the promises. The fourth is checked by the ranks, as they read KV."""

from collections import Counter

from pdcore.errors import ApiError
from testing.simulation.ranks import reference
from testing.simulation.world import Broken
from workers.handoff.state import Phase

ROUTED_AFTER_S = {"kill": 1.0, "raise": 1.0, "freeze": 5.0, "freeze-node": 5.0, "kill-node": 1.0}
"""How long the router may go on choosing a worker after each fault."""


def is_routed(cluster, worker):
    """Whether the router would send this worker requests for the role that it has now."""
    record = cluster.router.fleet.worker(worker.id)
    is_current = record and (record.boot_id, record.role) == (worker.identity.boot_id, worker.role)
    return bool(is_current and record.routable)


def require(holds, promise, how):
    if not holds:
        raise Broken(promise, how)


def pages_are_conserved(scheduler, who="the scheduler"):
    pool = scheduler.pool
    held = Counter(page for sequence in scheduler.live for page in sequence.pages)
    require(
        held == Counter({p: n for p, n in enumerate(pool._holders) if n}), 5, f"{who} miscounts"
    )
    everywhere = sorted([*held, *pool._free, *pool._evictable])
    require(everywhere == list(range(pool.size)), 5, f"{who} has lost or doubled a page")


class Checker:
    def __init__(self, cluster):
        self._cluster, self._world = cluster, cluster.world

    def booked(self, booking):
        """Promise 3."""
        cluster = self._cluster
        for target in filter(None, (booking.prefill, booking.decode)):
            for fault in cluster.faults if not cluster.registry_faulted else ():
                struck = fault.worker.identity
                if (struck.url, struck.boot_id) == (target.worker.url, target.worker.boot_id):
                    late = self._world.now - self._seen_from(fault) > self._limit(fault)
                    require(not late, 3, f"{target} got traffic long after {fault}")

    def let_go(self, request):
        """Promise 5: a request whose client has left is sent to no worker."""
        require(not request.ends, 5, f"{request.name} was placed after it had ended")

    def offered(self):
        """Promise 1. On NCCL, two transfers at once can deadlock, though few histories show it."""
        for worker in self._cluster.current.values():
            if worker.serial and worker.alive and worker.role == "prefill":
                links = worker.engine.end.links.values()
                sending = sum(bool(link.offer) and link.phase is Phase.UP for link in links)
                require(sending <= 1, 1, f"{worker} has {sending} transfers at once")

    def blamed(self, attempt, failure):
        """Promise 6: a failure counts against the worker that it names, and never an innocent."""
        workers = {leg.url: role for role, leg in attempt.legs.items()}
        is_cut_off = attempt.request.sent and not self._cluster.faults
        require(not is_cut_off, 2, f"{attempt.request.name} lost its stream to: {failure}")
        if (incident := failure.error.incident) and incident.worker in workers:
            guilty = workers[incident.worker]
            require(failure.owner == guilty, 6, f"the {failure.owner} was blamed for {incident}")
        if failure.blames and (leg := attempt.legs.get(failure.owner)):
            struck = {fault.worker.url for fault in self._cluster.faults}
            require(leg.url in struck, 6, f"{leg.url} had no fault, and was blamed for: {failure}")

    def _seen_from(self, fault):
        """A frozen node's last heartbeat may still be on its way, and the silence starts then."""
        heard_at = self._cluster.registry.heard_at.get(fault.worker.url, 0)
        return max(fault.at, heard_at) if fault.kind == "freeze-node" else fault.at

    def _limit(self, fault):
        worker = fault.worker
        others = [other for other in self._cluster.faults if other.worker is worker]
        if len(others) > 1 or (fault.kind == "freeze-node" and not worker.frozen):
            return float("inf")
        if fault.kind == "hang":
            timeouts = (
                worker.settings.watchdog_timeout + worker.serial * worker.settings.link_timeout
            )
            return timeouts + 3
        return ROUTED_AFTER_S.get(fault.kind, float("inf"))

    def cancelled_a_second_ago(self, request):
        """Promise 5. A frozen process frees nothing, and a cut link tells nobody."""
        for worker in self._cluster.current.values():
            if worker.alive and not any(f.kind == "freeze-node" for f in self._cluster.faults):
                names = [sequence.job.rid for sequence in worker.engine.scheduler.live]
                require(request.name not in names, 5, f"{worker} still holds {request.name}")
                pages_are_conserved(worker.engine.scheduler, worker)

    def at_the_end(self):
        self._every_request_ended_rightly()
        self._nothing_is_held()
        self._the_first_cause_is_told()
        for worker in self._cluster.current.values():
            record = self._cluster.router.fleet.worker(worker.id)
            routed = is_routed(self._cluster, worker)
            healthy = worker.alive and worker.state == "ready"
            require(
                routed == healthy, 3, f"{worker} is {worker.state}, and shown as {record.state}"
            )

    def _every_request_ended_rightly(self):
        cluster = self._cluster
        spares = int(all(change.left_a_spare for change in cluster.changes))
        was_blind = any(change.blinded_the_router for change in cluster.changes)
        for request in cluster.router.requests:
            name, answer = request.name, reference(request.prompt, request.max_tokens)
            require(len(request.ends) == 1, 1, f"{name} ended {len(request.ends)} times")
            [end] = request.ends
            require(request.sent == answer[: len(request.sent)], 2, f"{name} got wrong tokens")
            require(end != "finished" or request.sent == answer, 1, f"{name} was cut short")
            if len(cluster.faults) <= spares and not (was_blind and request.found_no_worker):
                require(not isinstance(end, ApiError), 2, f"{name} was lost despite a spare: {end}")
            if not cluster.faults:
                moves = [f for f in request.failures if not self._is_refusal_of_old_role(f)]
                promise = 7 if cluster.registry_faulted else 1
                require(not moves, promise, f"{name} moved for nothing: {moves}")

    def _is_refusal_of_old_role(self, failure):
        return bool(self._cluster.changes) and failure.error.code == "draining"

    def _nothing_is_held(self):
        for worker in self._cluster.current.values():
            if worker.alive:
                engine = worker.engine
                pages_are_conserved(engine.scheduler, worker)
                held = (
                    engine.scheduler.pool.in_use or engine.scheduler.live or engine.end.rooms.open
                )
                require(not held, 5, f"{worker} still holds pages, sequences or rooms")
                links = set(worker.connections).union(*(rank.links for rank in worker.ranks))
                require(not links & worker.links_of_old_roles, 5, f"{worker} kept an old link")
        require(not self._cluster.router.scheduler.waiting, 5, "the scheduler still holds requests")
        for [target] in self._cluster.router.fleet.targets.values():
            require(
                not (target.bookings or target.queued or target.held or target.in_line),
                5,
                f"{target} is still booked",
            )

    def _the_first_cause_is_told(self):
        """Promise 6."""
        cluster, told = self._cluster, {}
        for worker in cluster.started:
            guilty = [f.rank for f in cluster.faults if f.worker is worker and f.rank is not None]
            if incident := worker.incident:
                require(incident.cause.rank in guilty, 6, f"an innocent was blamed: {incident}")
                told[incident.worker, incident.boot_id] = incident.cause
            require(not (guilty and worker.alive), 3, f"{worker} lives on without rank {guilty}")
        errors = [f.error for request in cluster.router.requests for f in request.failures]
        for incident in (error.incident for error in errors if error.incident):
            self._names_a_fault(incident)
        for incident in cluster.registry.table.incidents.newest_first():
            self._names_a_fault(incident)
            cause = told.get((incident.worker, incident.boot_id), incident.cause)
            agrees = cause == incident.cause or cluster.registry_faulted
            require(agrees, 6, f"the registry says {incident}, and the worker {cause}")

    def _names_a_fault(self, incident):
        struck = {(f.worker.url, f.worker.identity.boot_id) for f in self._cluster.faults}
        require((incident.worker, incident.boot_id) in struck, 6, f"nothing caused {incident}")
