"""What the registry knows about one address, and the worker record built from that."""

import typing
from dataclasses import dataclass
from typing import Any

from bootstrap.records import Dialect, Heartbeat, Node, Role, Worker
from bootstrap.specs import Listing, Source, WorkerSpec
from bootstrap.state.leases import Lease, all_ranks, ended_by, stopped
from bootstrap.state.probe_health import ProbeHealth
from bootstrap.state.probe_results import ProbeResult
from bootstrap.state.rules import ProbeRules
from pdcore.errors import Incident

_BY_PRECEDENCE: tuple[Source, ...] = typing.get_args(Source)


@dataclass(slots=True, eq=False)
class RoleSwitch:
    """Keeps traffic from a third-party worker until a probe finds it in this role."""

    role: Role
    reason: str
    is_called: bool = False
    """The engine has been told to switch, and may answer nothing else until it has."""


class Entry:
    """One address: who listed it, its health, and what an operator has asked of it."""

    def __init__(self, worker_id: str, url: str, rules: ProbeRules, now: float) -> None:
        self.id, self.url = worker_id, url
        self.listings: dict[Source, Listing] = {}
        self.lease: Lease | None = None
        """A native worker's state comes from its lease. Without one it comes from `health`."""
        self.health = ProbeHealth(rules, now)
        self.incident: Incident | None = None
        """The cause of death that probes found, with its time."""
        self.registered = False
        """It has sent heartbeats, so it needs no listing."""
        self.draining = False
        """A drain was requested for this boot id."""
        self.deleted = False
        """An operator has removed this boot id, so its heartbeats must not bring it back."""
        self.switch: RoleSwitch | None = None
        self.leader: Entry | None = None
        self.followers: dict[int, Entry] = {}
        """By node rank."""
        self.dialect_of_peers: Dialect | None = None

    @property
    def listing(self) -> Listing | None:
        if not self.listings:
            return None
        return next(self.listings[source] for source in _BY_PRECEDENCE if source in self.listings)

    @property
    def spec(self) -> WorkerSpec:
        return listing.spec if (listing := self.listing) else WorkerSpec(url=self.url)

    @property
    def is_follower(self) -> bool:
        if self.lease or not self.listings:
            return False
        described = self.health.described
        return described.node_rank != 0 if described else self.spec.leader is not None

    def worker(self, now: float) -> Worker:
        worker = self._native(self.lease, now) if self.lease else self._probed()
        if (listed := self.listing) and (port := listed.spec.bootstrap_port):
            worker = _with(worker, listed_bootstrap_port=port)
        if worker.state in ("dead", "misconfigured", "follower"):
            return worker
        if self.draining and worker.state != "draining":
            return _with(worker, state="draining", reason="asked to drain", unheard=False)
        for listing in self.listings.values():
            if listing.hold:
                return _held(worker, listing)
        if (switch := self.switch) and switch.role != worker.role:
            # Not "draining", which a router that probes by itself would take to be for good.
            reason = f"changing its role from {worker.role} to {switch.role}"
            worker = _with(worker, next_role=switch.role, role_reason=switch.reason)
            return _with(worker, state="starting", reason=reason)
        return worker

    def excuses(self, result: ProbeResult) -> bool:
        """Whether a failed probe shows nothing, since the engine is busy with its switch."""
        is_switching = self.switch is not None and self.switch.is_called
        return is_switching and result.verdict in ("silent", "failing") and not result.described

    def as_native_follower(self, beat: Heartbeat) -> Worker:
        """The record of this address, once a native follower has answered there."""
        return Worker(
            id=self.id,
            url=self.url,
            role=beat.worker.role,
            state="follower",
            dialect="native",
            node_rank=beat.node_rank,
            metadata={"engine": "pdgate", "leader_url": beat.worker.url},
        )

    def _native(self, lease: Lease, now: float) -> Worker:
        worker = lease.worker(now)
        if self.followers:
            worker = _with(worker, nodes=self._nodes(worker.nodes))
        if not self.listings:
            return worker
        spec = self.spec
        has_port = worker.role == "prefill" or not worker.can_change_role
        if has_port and spec.bootstrap_port not in (None, worker.bootstrap_port):
            worker = _with(worker, bootstrap_port=spec.bootstrap_port)
        has_chosen = worker.auto_role or worker.role_changes  # Its listing cannot know its role.
        if spec.worker_type in (None, worker.role) or worker.state == "dead" or has_chosen:
            return worker
        reason = wrong_role(spec, worker)
        if self.registered:  # Its heartbeats alone would list it, so this is only a warning.
            return _with(worker, reason=worker.reason or reason)
        return _with(worker, state="misconfigured", reason=reason)

    def _probed(self) -> Worker:
        health, spec = self.health, self.spec
        worker = health.described or Worker(
            id=self.id,
            url=self.url,
            role=spec.worker_type or "both",
            state="starting",
            model=spec.model_id,
        )
        worker = _with(worker, state=health.state, reason=health.reason, load=health.load)
        worker = _with(worker, api_key=spec.api_key)
        if self.is_follower:
            return self._as_follower(worker)
        if health.described:
            rank_state = "starting" if health.state == "starting" else "ready"
            blank = all_ranks(worker.tp_size, worker.pp_size, worker.nnodes)
            worker = _with(
                worker,
                ranks=tuple(rank.model_copy(update={"state": rank_state}) for rank in blank),
                nodes=self._nodes((Node(node_rank=0, url=self.url),)),
                dialect=self.dialect_of_peers or worker.dialect,
            )
        if health.state != "dead":
            return worker
        if self.incident:
            return ended_by(worker, self.incident, unheard=health.unheard)
        return stopped(worker, health.reason)

    def _as_follower(self, worker: Worker) -> Worker:
        state, reason = worker.state, worker.reason
        if self.health.described is None:  # A headless vLLM node, for example, opens no port.
            state, reason = "follower", f"cannot be watched ({reason})"
        if (leader := self.leader) is None:
            named = self.spec.leader or worker.metadata.get("leader_url")
            whose = (
                f"its leader, {named}, is not listed"
                if named
                else 'its leader is unknown: post it again with "leader"'
            )
            reason = "; ".join(filter(None, (reason, whose)))
            rank = worker.node_rank or self.spec.node_rank
            return _with(worker, state=state, reason=reason, node_rank=rank, incident=self.incident)
        rank = next(rank for rank, entry in leader.followers.items() if entry is self)
        reason = "; ".join(filter(None, (f"node {rank} of {leader.url}", reason)))
        led = leader.lease.told if leader.lease else leader.health.described
        role = led.role if led else worker.role
        return _with(
            worker, state=state, reason=reason, node_rank=rank, leader=leader.id, role=role
        )

    def _nodes(self, known: tuple[Node, ...]) -> tuple[Node, ...]:
        urls = {rank: entry.url for rank, entry in self.followers.items()}
        urls |= {node.node_rank: node.url for node in known}
        return tuple(Node(node_rank=rank, url=url) for rank, url in sorted(urls.items()))


def wrong_role(spec: WorkerSpec, worker: Worker) -> str:
    return f"it is listed as {spec.worker_type}, but runs as {worker.role}"


def _with(worker: Worker, **changes: Any) -> Worker:
    return worker.model_copy(update=changes)


def _held(worker: Worker, listing: Listing) -> Worker:
    reports_itself = worker.capabilities.sends_heartbeats
    if not worker.routable and listing.hold == "starting" and reports_itself:
        return worker  # Its own reason is more precise than the listing's.
    ranks = tuple(
        rank.model_copy(update={"state": "missing"})
        if rank.node_rank in listing.missing_nodes
        else rank
        for rank in worker.ranks
    )
    worker = _with(worker, state=listing.hold, reason=listing.reason, ranks=ranks, unheard=False)
    return _with(worker, held=listing.hold == "starting")
