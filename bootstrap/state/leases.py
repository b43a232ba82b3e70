"""The health of a native worker under one boot id, judged by its heartbeats."""

import math

from bootstrap.records import STOPPED, Heartbeat, Node, RankState, RankStatus, Worker, WorkerState
from bootstrap.state.probe_results import ProbeResult
from pdcore.errors import Cause, Incident

LEASE_S = 2.0
"""A leader that is silent for this long is suspect, and is probed."""
PROBE_S = 2.5
"""A suspect leader that does not answer its probe within this time is dead."""
POLL_S = 0.5
"""How often a worker that sends no heartbeats is asked for one."""
STRAGGLE_S = 3.0
"""Heartbeats that a killed worker had sent may still arrive for this long."""
_TIMER_SLACK_S = 0.05


def all_ranks(tp_size: int, pp_size: int, nnodes: int) -> tuple[RankStatus, ...]:
    """Every rank of a layout, as missing. Nodes hold equal runs of ranks."""
    size = tp_size * pp_size
    return tuple(
        RankStatus(
            rank=rank,
            node_rank=rank * nnodes // size,
            tp_rank=rank % tp_size,
            pp_rank=rank // tp_size,
            state="missing",
        )
        for rank in range(size)
    )


def waiting_for(ranks: tuple[RankStatus, ...]) -> str:
    """Names the ranks that are not ready; empty if all are."""
    late = [f"rank {r.rank} on node {r.node_rank} ({r.state})" for r in ranks if r.state != "ready"]
    more = f" and {len(late) - 16} more" if len(late) > 16 else ""
    return f"waiting for {', '.join(late[:16])}{more}" if late else ""


def _ranks(beat: Heartbeat) -> tuple[RankStatus, ...]:
    shape, told = beat.worker, {rank.rank: rank for rank in beat.ranks}
    if list(told) == list(range(shape.tp_size * shape.pp_size)):
        return tuple(told.values())
    blank = all_ranks(shape.tp_size, shape.pp_size, shape.nnodes)
    return tuple(told.get(rank.rank, rank) for rank in blank)


def _state(beat: Heartbeat, ranks: tuple[RankStatus, ...]) -> tuple[WorkerState, str]:
    if beat.state == "failed":
        return "dead", str(beat.incident.cause) if beat.incident else beat.reason or "failed"
    if beat.node_rank:
        return "starting", "waiting for its leader, node 0"
    if beat.state == "stopped":
        return "dead", STOPPED
    if beat.state == "draining":
        return "draining", beat.reason
    waiting = waiting_for(ranks)
    if beat.state == "starting":
        return "starting", beat.reason or waiting
    return ("starting", waiting) if waiting else ("ready", "")


def worker_of(beat: Heartbeat, worker_id: str, nodes: tuple[Node, ...] = ()) -> Worker:
    """The worker record that one heartbeat describes."""
    identity, ranks = beat.worker, _ranks(beat)
    state, reason = _state(beat, ranks)
    return Worker(
        id=worker_id,
        url=identity.url,
        role=identity.role,
        state=state,
        reason=reason,
        model=identity.model,
        dialect="native",
        boot_id=identity.boot_id,
        bootstrap_port=identity.bootstrap_port,
        fingerprint=identity.fingerprint,
        kv_format=identity.kv_format,
        template_fingerprint=identity.template_fingerprint,
        tp_size=identity.tp_size,
        pp_size=identity.pp_size,
        nnodes=identity.nnodes,
        page_size=identity.page_size,
        max_model_len=identity.max_model_len,
        nodes=nodes,
        ranks=ranks,
        links=beat.links,
        load=beat.load,
        cache_epoch=beat.cache_epoch,
        incident=beat.incident,
        engine_version=identity.version,
        served_names=(identity.model,),
        auto_role=identity.auto_role,
        can_change_role=identity.can_change_role,
        next_role=beat.next_role,
        role_changes=beat.role_changes,
        role_reason=beat.role_reason,
        balancer=beat.balancer,
        metadata={
            "engine": "pdgate",
            "version": identity.version,
            "model_path": identity.model_path,
        },
    )


def ended_by(worker: Worker, incident: Incident, *, unheard: bool = False) -> Worker:
    """The record after an incident. Only the ranks of the first cause are marked as failed."""
    cause = incident.cause

    def state_of(rank: RankStatus) -> RankState:
        if cause.rank is None:
            at_fault = cause.node_rank in (None, rank.node_rank)
        else:
            at_fault = rank.rank == cause.rank
        return "failed" if at_fault else "stopped"

    ranks = tuple(rank.model_copy(update={"state": state_of(rank)}) for rank in worker.ranks)
    changes = {"state": "dead", "reason": str(cause), "incident": incident, "ranks": ranks}
    return worker.model_copy(update=changes | {"unheard": unheard})


def stopped(worker: Worker, reason: str) -> Worker:
    """The record of a worker that has ended with no incident."""
    ranks = tuple(rank.model_copy(update={"state": "stopped"}) for rank in worker.ranks)
    return worker.model_copy(update={"state": "dead", "reason": reason, "ranks": ranks})


def unheard_cause(result: ProbeResult, node_rank: int | None = 0) -> Cause:
    """The cause of a death that only a probe saw."""
    error = result.reason[:1900]
    if result.verdict == "silent":
        error += "; either it is down, or the network path from the registry to it is cut"
        return Cause(kind="silent", node_rank=node_rank, error=error)
    return Cause(kind="unreachable", node_rank=node_rank, error=error)


class Lease:
    """The leader's heartbeats cover every rank. A follower's add its address, or a failure."""

    def __init__(self, told: Worker, now: float) -> None:
        self.told = told
        """The record that the worker itself last reported."""
        self.heard = now
        self.pushed = False
        """Whether its heartbeats are reaching us, so that it need not be asked for them."""
        self.ended = False
        """It has said that it stopped or failed, and nothing undoes that."""
        self.lost: Incident | None = None
        """Why a probe found it dead. A later heartbeat clears this."""
        self._sequences: dict[int, int] = {}
        self._leader_has_blamed = False
        self._may_straggle = False
        self._straggles_until = -math.inf

    @classmethod
    def assumed(cls, worker: Worker, heard: float) -> "Lease":
        """Start a lease from a registry's record."""
        if worker.state == "suspect":
            worker = worker.model_copy(update={"state": "ready", "reason": "", "unheard": False})
        lease = cls(worker, heard)
        if worker.state == "dead":
            lease.ended, lease.lost = not worker.unheard, worker.incident
        return lease

    @property
    def alive(self) -> bool:
        return not (self.ended or self.lost)

    def renew(self, beat: Heartbeat, now: float, *, pushed: bool) -> None:
        last = self._sequences.get(beat.node_rank, -1)
        if beat.state == "failed":  # A failure is final, so its sequence number does not matter.
            self._note_node(beat)
            self.fail(beat.incident, beat.reason, by_leader=beat.node_rank == 0)
        if self.ended or (pushed and beat.sequence <= last):
            return
        if beat.node_rank == 0:
            straggles = pushed and (self._may_straggle or now < self._straggles_until)
            self._may_straggle = False
            if straggles and beat.state != "stopped":
                return
            self.pushed = pushed or (self.pushed and not self.expired(now))
            self.heard, self.lost, self._straggles_until = now, None, -math.inf
        if beat.sequence < last:
            return
        self._sequences[beat.node_rank] = beat.sequence
        self._note_node(beat)
        if beat.node_rank == 0:
            self.told = worker_of(beat, self.told.id, self.told.nodes)
            if beat.state == "stopped":
                self.ended, self.told = True, stopped(self.told, self.told.reason)

    def _note_node(self, beat: Heartbeat) -> None:
        nodes = self.told.nodes
        if all(node.node_rank != beat.node_rank for node in nodes):
            node = Node(node_rank=beat.node_rank, url=beat.node_url)
            nodes = tuple(sorted([*nodes, node], key=lambda node: node.node_rank))
            self.told = self.told.model_copy(update={"nodes": nodes})

    def fail(self, incident: Incident | None, reason: str = "", *, by_leader: bool) -> None:
        """Record a failure. The leader's first incident wins, since clients are given that one.

        A follower's incident is used until the leader's arrives. It is kept if it found the leader
        frozen, because a leader that thaws sees only that its followers have left. A later report
        of the same cause can add consequences.
        """
        first, self.ended = self.told.incident, True
        if incident is None:
            if first is None:
                self.told = stopped(self.told, reason or "failed")
            return
        was_frozen = first is not None and first.cause.kind == "silent"
        overrules = first is None or (by_leader and not (self._leader_has_blamed or was_frozen))
        adds = (
            first is not None
            and incident.cause == first.cause
            and len(incident.consequences) > len(first.consequences)
        )
        self._leader_has_blamed |= by_leader
        if overrules or adds:
            self.told = ended_by(self.told, incident)

    def miss(self, result: ProbeResult, started: float, now: float, wall: float) -> None:
        """A probe failed. A refusal means death at once; other failures, after long silence."""
        if not self.alive or self.heard > started:
            return
        if result.verdict != "refused" and self.patience(now) > _TIMER_SLACK_S:
            return
        if self.told.state == "draining" and result.verdict == "refused":
            self.ended = True  # It left as planned, and its last heartbeat was lost.
            self.told = stopped(self.told, STOPPED)
            return
        if result.verdict == "refused":
            # Heartbeats may have been in flight when it was killed. The next one is ignored, and
            # so is any that comes soon.
            self._may_straggle, self._straggles_until = True, now + STRAGGLE_S
        cause = unheard_cause(result)
        self.lost = Incident(worker=self.told.url, boot_id=self.told.boot_id, at=wall, cause=cause)

    def expired(self, now: float) -> bool:
        return now >= self.heard + LEASE_S

    def patience(self, now: float) -> float:
        """How much longer it may stay silent."""
        return self.heard + LEASE_S + PROBE_S - now

    def worker(self, now: float) -> Worker:
        if self.ended:
            return self.told
        if self.lost:
            return ended_by(self.told, self.lost, unheard=True)
        if self.pushed and self.told.state == "ready" and self.expired(now):
            late = {"state": "suspect", "reason": "its heartbeat is late", "unheard": True}
            return self.told.model_copy(update=late)
        return self.told
