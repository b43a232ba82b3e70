"""A node's Prometheus metrics. An error in here is logged, and fails no request."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import ParamSpec, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bootstrap.records import LinkState, NodeState, Role
from pdcore.logs import DroppedLines
from workers.engine.sequence import Sequence
from workers.handoff.state import Phase
from workers.node.leader import Leader
from workers.node.node import Node
from workers.planner import Engine
from workers.roles import Roles

log = logging.getLogger(__name__)

P = ParamSpec("P")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_OUTCOMES = (
    *("finished", "cancelled", "aborted", "overloaded", "draining", "not_ready", "request_timeout"),
    *("worker_crashed", "link_broken", "peer_left", "room_expired", "link_idle"),
    *("resume_too_long", "other"),
)
"""A peer's error code is outside input, so the label takes only these."""


def _logging_errors(method: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(method)
    def guarded(*arguments: P.args, **options: P.kwargs) -> None:
        try:
            method(*arguments, **options)
        except Exception:
            log.exception("could not update the metrics")

    return guarded


class Metrics(Collector):
    """Reads the engine's own counts at each scrape, so that most metrics cost a step nothing."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.registry = registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        registry.register(DroppedLines())
        ProcessCollector(registry=registry)
        if node.settings.reloader:
            registry.register(node.settings.reloader)
        self._requests = Counter(
            "pdgate_engine_requests",
            "Sequences, by how they ended.",
            ["outcome"],
            registry=registry,
        )
        for outcome in _OUTCOMES:
            self._requests.labels(outcome)
        seconds = functools.partial(Histogram, buckets=_SECONDS, registry=registry)
        self._queued = seconds("pdgate_engine_queue_seconds", "From arrival to holding pages.")
        self._handoff = seconds(
            "pdgate_kv_handoff_seconds", "At a prefill, from the first token to the commit."
        )

    @_logging_errors
    def refused(self, code: str) -> None:
        self._count(code)

    @_logging_errors
    def ended(self, sequence: Sequence, outcome: str, now: float) -> None:
        self._count(outcome)
        if sequence.admitted_at is not None:
            self._queued.observe(sequence.admitted_at - sequence.arrived_at)
        if sequence.sampled_at is not None and outcome == "finished":
            self._handoff.observe(now - sequence.sampled_at)

    def _count(self, outcome: str) -> None:
        self._requests.labels(outcome if outcome in _OUTCOMES else "other").inc()

    def collect(self) -> Iterator[Metric]:
        try:
            yield from _of_node(self._node)
            if isinstance(node := self._node, Leader) and node.decider:
                yield from _of_engine(node.decider.engine)
                yield from _of_roles(node.decider.roles)
                yield from _of_handoff(node.decider.engine)
                yield from _of_links(node.decider.engine)
        except Exception:
            log.exception("could not collect the metrics")


def _by(label: str, name: str, text: str, values: dict[str, int]) -> Metric:
    family = GaugeMetricFamily(name, text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _of_node(node: Node) -> Iterator[Metric]:
    states = {state: int(state == node.state) for state in get_args(NodeState)}
    yield _by("state", "pdgate_node_state", "1 for the state that this node is in.", states)
    own = node.settings.ranks_of(node.settings.node_rank)
    ready = {rank.rank for rank in node.rank_statuses() if rank.state == "ready"}
    ranks = {str(rank): int(rank in ready) for rank in own}
    yield _by("rank", "pdgate_node_rank_ready", "1 for each ready rank of this node.", ranks)
    accepted = {url: int(node.heartbeats.accepted_by(url)) for url in node.settings.registry}
    text = "1 for each registry that accepted this node's last heartbeat."
    yield _by("registry", "pdgate_node_registered", text, accepted)


def _of_engine(engine: Engine) -> Iterator[Metric]:
    load, pool, counts = engine.load(), engine.scheduler.pool, engine.scheduler.counts
    for name, value, text in (
        ("kv_pages", pool.size, "Pages in the KV pool."),
        ("kv_pages_in_use", pool.in_use, "Pages held by requests."),
        ("kv_pages_cached", pool.cached, "Pages in the prefix cache, held or not."),
        ("engine_running", load.running, "Sequences that hold pages."),
        ("engine_waiting", load.waiting, "Sequences that hold none."),
    ):
        yield GaugeMetricFamily(f"pdgate_{name}", text, value)
    for name, value, text in (
        ("plans", engine.plans_sent, "Plans sent to the ranks."),
        ("prefill_tokens", counts["prefill_tokens"], "Prompt tokens computed here."),
        ("cached_tokens", counts["cached_tokens"], "Prompt tokens found in the prefix cache."),
        ("generated_tokens", counts["generated_tokens"], "Tokens sampled here."),
        ("preemptions", counts["preemptions"], "Sequences that had to give up their pages."),
    ):
        yield CounterMetricFamily(f"pdgate_engine_{name}", text, value)


def _of_roles(roles: Roles) -> Iterator[Metric]:
    values = {role: int(role == roles.current) for role in get_args(Role)}
    yield _by("role", "pdgate_engine_role", "1 for the role that the worker has.", values)
    yield CounterMetricFamily("pdgate_engine_role_changes", "Changes of role begun.", roles.changes)


def _of_handoff(engine: Engine) -> Iterator[Metric]:
    counts = engine.end.counts if engine.end else {}
    for name, text in (
        ("handoff_bytes", "KV and fixed states sent or received."),
        ("handoff_tokens", "Tokens whose KV was moved."),
        ("handoffs", "Rooms committed."),
        ("links_built", "Links that came up."),
        ("links_broken", "Links that ended after a greeting."),
        ("links_stalled", "Links that this end found stalled."),
    ):
        yield CounterMetricFamily(f"pdgate_kv_{name}", text, counts.get(name, 0))
    rooms = len(engine.end.rooms.open) if engine.end else 0
    yield GaugeMetricFamily("pdgate_kv_rooms", "Open rooms.", rooms)
    links = engine.end.states() if engine.end else []
    states = {state: links.count(state) for state in get_args(LinkState)}
    yield _by("state", "pdgate_kv_links", "Links, by state. Only a decode has broken ones.", states)


def _of_links(engine: Engine) -> Iterator[Metric]:
    text = "For each link that is up, the best rate among its recent transfers."
    name = "pdgate_kv_link_bytes_per_second"
    family = GaugeMetricFamily(name, text, labels=["peer", "transport"])
    links = engine.end.links.values() if engine.end else ()
    # A peer that has restarted may have two links for a moment, and the later one counts.
    for peer, meter in {link.name: link.meter for link in links if link.phase is Phase.UP}.items():
        family.add_metric([peer, meter.transport or "unknown"], meter.bytes_per_second)
    yield family
