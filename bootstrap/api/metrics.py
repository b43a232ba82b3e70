"""The registry's metrics, read off the table at each scrape so that no stale label survives."""

import typing
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from prometheus_client import registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from bootstrap.api.status import links_of
from bootstrap.records import CHANGING, STOPPED, RankState, Role, Worker, WorkerState
from bootstrap.replication.following import Following
from bootstrap.roles.cohorts import SIDES
from bootstrap.roles.history import History
from bootstrap.roles.reports import Balance, ChangeOutcome
from bootstrap.running.registry import Registry
from bootstrap.state.probe_results import Verdict
from bootstrap.state.serving import Exclusions, models_of, unpaired
from pdcore.errors import CauseKind

Samples = Iterable[tuple[Sequence[str], float]]


def _gauge(name: str, text: str, labels: Sequence[str], samples: Samples) -> Metric:
    family = GaugeMetricFamily(f"pdgate_registry_{name}", text, labels=labels)
    for values, value in samples:
        family.add_metric(values, float(value))
    return family


def _counter(name: str, text: str, labels: Sequence[str], samples: Samples) -> Metric:
    family = CounterMetricFamily(f"pdgate_registry_{name}", text, labels=labels)
    for values, value in samples:
        family.add_metric(values, value)
    return family


class Collector(registry.Collector):
    """Gives Prometheus the `pdgate_registry_` series."""

    def __init__(
        self, source: Registry | Following, exclusions: Callable[[], Exclusions] = Exclusions
    ) -> None:
        self._source, self._exclusions = source, exclusions

    def collect(self) -> Iterator[Metric]:
        source = self._source
        own = source if isinstance(source, Registry) else source.own
        yield from _of_workers(source.workers)
        yield _of_models([*source.workers.values(), *source.lost], self._exclusions())
        yield from _of_ranks_and_links(source.workers)
        yield from _of_roles(source.balance, own.roles.history)
        yield _gauge("settled", "0 while workers may be unknown.", [], [([], source.settled)])
        if isinstance(source, Following):
            text = "1 while this router follows a settled registry."
            yield _gauge("connected", text, [], [([], source.connected)])
        text = "1 while Kubernetes cannot be asked for pods."
        yield _gauge("discovery_failing", text, [], [([], bool(own.discovery_problem))])
        yield _counter("heartbeats", "Heartbeats received.", [], [([], own.heartbeats)])
        text = "Heartbeats refused for a wrong or missing token."
        yield _counter("heartbeats_refused", text, [], [([], own.refused_heartbeats)])
        verdicts = [([each], own.verdicts[each]) for each in typing.get_args(Verdict)]
        yield _counter("probes", "Probes, by what they found.", ["verdict"], verdicts)
        counts = own.table.incidents.counts
        kinds = [([kind], counts[kind]) for kind in typing.get_args(CauseKind)]
        yield _counter("incidents", "Incidents recorded here, by kind.", ["kind"], kinds)
        latest = {incident.worker: incident for incident in reversed(source.incidents())}
        yield _gauge(
            "incident_timestamp_seconds",
            "When each worker's latest incident began.",
            ["worker", "kind", "rank", "node_rank"],
            (
                (
                    [url, each.cause.kind, _text(each.cause.rank), _text(each.cause.node_rank)],
                    each.at,
                )
                for url, each in latest.items()
            ),
        )


def _text(number: int | None) -> str:
    return "" if number is None else str(number)


def _of_workers(workers: Mapping[str, Worker]) -> Iterator[Metric]:
    counts = Counter((worker.role, worker.shown_state) for worker in workers.values())
    states = (*typing.get_args(WorkerState), STOPPED, CHANGING)
    pairs = [(role, state) for role in typing.get_args(Role) for state in states]
    yield _gauge("workers", "Listed workers.", ["role", "state"], ((p, counts[p]) for p in pairs))
    yield _gauge(
        "worker_state",
        "1 for the state that each worker is in.",
        ["worker", "role", "model", "state"],
        (([w.url, w.role, w.model, w.shown_state], 1) for w in workers.values()),
    )
    strays = (([w.url], 1) for w in workers.values() if w.node_rank != 0 and not w.leader)
    yield _gauge("stray_follower", "1 for a follower whose leader is unknown.", ["worker"], strays)
    alone = (([workers[key].url], 1) for key in unpaired(workers.values()))
    yield _gauge("worker_unpaired", "1 for a ready worker that fits no peer.", ["worker"], alone)


def _of_models(workers: Sequence[Worker], excluded: Exclusions) -> Metric:
    """Adapters get no series, since they come and go in large numbers."""
    names = {worker.model for worker in workers}
    served = (([m.name], m.serving) for m in models_of(workers, excluded) if m.name in names)
    return _gauge("model_serving", "1 if a model can be served.", ["model"], served)


def _of_roles(balance: Balance | None, history: History) -> Iterator[Metric]:
    """A model's cohorts are summed. A need that is not known for all of them has no series."""
    ready: Counter[tuple[str, str]] = Counter()
    queued: Counter[str] = Counter()
    needs: dict[tuple[str, str], list[float | None]] = {}
    for advice in balance.advice if balance else ():
        queued[advice.model] += advice.queued_tokens
        for role, need in zip(SIDES, (advice.prefill, advice.decode), strict=True):
            ready[advice.model, role] += need.ready
            needs.setdefault((advice.model, role), []).append(need.needed)
    needed = ((key, sum(filter(None, each))) for key, each in needs.items() if None not in each)
    labels = ["model", "role"]
    yield _gauge("workers_needed", "Workers that the load needs, with headroom.", labels, needed)
    yield _gauge("workers_ready", "Ready prefills and decodes.", labels, ready.items())
    text = "Prompt tokens that routers hold or prefills have yet to compute."
    yield _gauge("queued_prompt_tokens", text, ["model"], (([m], n) for m, n in queued.items()))
    outcomes: tuple[ChangeOutcome, ...] = ("done", "failed")
    changes = (([role, end], history.counts[role, end]) for role in SIDES for end in outcomes)
    text = "Changes of role that ended here, by the role that was asked for."
    yield _counter("role_changes", text, ["role", "outcome"], changes)


def _of_ranks_and_links(workers: Mapping[str, Worker]) -> Iterator[Metric]:
    """Healthy ones are only counted, since thousands of series would stall a router's streams."""
    ranks = Counter(rank.state for worker in workers.values() for rank in worker.ranks)
    counts = (([state], ranks[state]) for state in typing.get_args(RankState))
    yield _gauge("ranks", "Ranks of listed workers.", ["state"], counts)
    unready = (
        ([worker.url, str(rank.rank), str(rank.node_rank), rank.state], 1)
        for worker in workers.values()
        for rank in worker.ranks
        if rank.state != "ready"
    )
    labels = ["worker", "rank", "node_rank", "state"]
    yield _gauge("rank_state", "1 for each rank that is not ready.", labels, unready)
    live = (worker for worker in workers.values() if worker.state != "dead")
    up = sum(link.state == "up" for worker in live for link in worker.links)
    yield _gauge("links_up", "Links that are up.", [], [([], up)])
    down = {(each.prefill, each.decode, each.state) for each in links_of(workers, with_up=False)}
    labels = ["prefill", "decode", "state"]
    yield _gauge(
        "link_state", "1 for each link that is not up.", labels, ((key, 1) for key in down)
    )
