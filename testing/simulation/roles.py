"""Changes of role, asked for by an operator or by the registry's real balancer."""

from dataclasses import dataclass

from bootstrap.records import RoleRequest
from bootstrap.roles.balancer import Balancer, BalanceRules
from pdcore.errors import ApiError
from router.scheduler.demand import demand_of
from testing.simulation.checker import is_routed, require
from testing.simulation.router import host_of
from testing.simulation.world import BALANCE

RULES = BalanceRules(window=1.5)
"""The window is short enough for one burst to show as a need."""


@dataclass
class Change:
    role: str
    phase: str
    """As for a fault, or "balancer"."""
    left_a_spare: bool
    """Whether two decodes remained, so that the loss of one may still cost nothing."""
    blinded_the_router: bool
    """Whether it took the last decode that the router knew, after the registry had gone away."""


def steady(cluster, role):
    """The workers that have this role, and are neither ending nor leaving it."""
    ready = (w for w in cluster.current.values() if w.alive and w.state == "ready")
    return [worker for worker in ready if worker.role == role and not worker.roles.next]


def change(cluster, worker, wish, phase):
    """Raises ApiError if the worker refuses."""
    before = worker.roles.changes
    worker.change_role(wish)
    if worker.roles.changes > before:
        decodes, took_one = steady(cluster, "decode"), wish.role == "prefill"
        left_a_spare = not took_one or len(decodes) > 1
        is_blind = cluster.registry_faulted and not any(is_routed(cluster, w) for w in decodes)
        cluster.change_begun(Change(wish.role, phase, left_a_spare, took_one and is_blind))


def swap_by_hand(cluster, worker, phase):
    """An operator takes the last prefill, but not the last decode, without which nothing serves."""
    peers = steady(cluster, worker.role)
    if worker in peers and not worker.frozen and (worker.role == "prefill" or len(peers) > 1):
        wish = RoleRequest(role="decode" if worker.role == "prefill" else "prefill")
        change(cluster, worker, wish, phase)


def lacks_a_role(cluster):
    """Whether a role has no worker, although the other has one to spare that may be moved."""
    sides = [steady(cluster, role) for role in ("prefill", "decode")]
    fewer, more = sorted(sides, key=len)
    return not fewer and len(more) > 1 and any(worker.identity.auto_role for worker in more)


class Balancing:
    """Runs in the registry's process, and checks each change against what the registry knew."""

    def __init__(self, cluster, registry):
        self._cluster, self._registry, self._balancer = cluster, registry, Balancer(RULES)
        registry.every(RULES.step, self._step)

    def _step(self):
        router, workers = self._cluster.router, self._registry.table.workers
        held = router.scheduler.held(), router.scheduler.held_tokens()
        demand = demand_of(router.fleet, *held, router.world.now)
        changes = self._balancer.step(workers, [demand], self._registry.clock())
        require(len(changes) <= 1, BALANCE, f"{len(changes)} changes began at once")
        for each in changes:
            self._check(each.worker, workers.values())
            worker = self._cluster.current[host_of(each.worker.url)]
            worker.later(worker.world.latency(), self._deliver, worker, each)

    def _check(self, moved, workers):
        settings = self._cluster.current[host_of(moved.url)].settings
        require(settings.disaggregation_mode == "auto", BALANCE, f"{moved.url} is not auto")
        peers = [worker for worker in workers if worker.routable and worker.role == moved.role]
        require(len(peers) > 1, BALANCE, f"{moved.url} was the last {moved.role}")
        changing = [worker.url for worker in workers if worker.shown_state == "changing"]
        require(not changing, BALANCE, f"{moved.url} was moved while {changing} changed")

    def _deliver(self, worker, wanted):
        try:
            change(self._cluster, worker, wanted.request, "balancer")
        except ApiError:
            self._registry.later(worker.world.latency(), self._refused, wanted)

    def _refused(self, wanted):
        self._balancer.refused(wanted, self._registry.clock())
