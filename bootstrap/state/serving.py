"""Whether a model can be served, and if not, why.

The router's readiness, `/status`, the page and the metrics all ask `model_status`, so they agree.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field

from bootstrap.records import Record, Role, Worker

_MOST_NAMED = 4
_LONGEST_REASON = 300
_EXCLUDED = "this router cannot reach it"


@dataclass(frozen=True, slots=True)
class Exclusions:
    """The workers and links that a router cannot use, although the registry lists them as ready."""

    workers: Set[str] = frozenset()
    """Worker ids."""
    links: Set[tuple[str, str]] = frozenset()
    """Pairs of a prefill's id and a decode's id."""
    slow: Mapping[str, str] = field(default_factory=dict)
    """Workers that it avoids, though they still serve: by id, a sentence on how slow each is."""


NO_EXCLUSIONS = Exclusions()


class ModelStatus(Record):
    """Whether requests for one name can be served."""

    name: str
    serving: bool
    note: str = ""
    """Why the model is not served, or why it is served without a hand-off."""


def models_of(
    workers: Iterable[Worker], excluded: Exclusions = NO_EXCLUSIONS
) -> tuple[ModelStatus, ...]:
    """The status of every name that some worker lists, adapters and second names included."""
    by_name: dict[str, list[Worker]] = {}
    for worker in workers:
        for name in worker.names if worker.node_rank == 0 else ():
            by_name.setdefault(name, []).append(worker)
    return tuple(_judge(name, by_name[name], excluded) for name in sorted(by_name))


def model_status(
    name: str, workers: Iterable[Worker], excluded: Exclusions = NO_EXCLUSIONS
) -> ModelStatus:
    """`workers` may be in any state and of any model. Those that do not list `name` are skipped."""
    return _judge(name, [w for w in workers if w.node_rank == 0 and name in w.names], excluded)


def _judge(name: str, workers: list[Worker], excluded: Exclusions) -> ModelStatus:
    usable: dict[Role, list[Worker]] = {"prefill": [], "decode": [], "both": []}
    out: list[Worker] = []
    for worker in workers:
        is_usable = worker.routable and worker.id not in excluded.workers
        (usable[worker.role] if is_usable else out).append(worker)
    prefills, decodes = usable["prefill"], usable["decode"]
    pairs = _matching_pairs(prefills, decodes)
    if usable["both"] or any(_is_linked(*pair, excluded) for pair in pairs):
        return ModelStatus(name=name, serving=True)
    if prefills and decodes:
        note = _why_unpaired(prefills, decodes)
    else:
        lacking = "decode" if prefills else "prefill" if decodes else "worker"
        culprits = [worker for worker in out if not usable[worker.role]]
        unlisted = "" if lacking == "worker" else f" (no {lacking} worker is registered)"
        note = f"no {lacking} is ready{_why_out(culprits) or unlisted}"
    if any(decode.capabilities.prefills_for_itself for decode in decodes):
        return ModelStatus(name=name, serving=True, note=f"{note}; decodes prefill for themselves")
    return ModelStatus(name=name, serving=False, note=note)


def sidelined(workers: Collection[Worker], excluded: Exclusions = NO_EXCLUSIONS) -> dict[str, str]:
    """Workers that are ready but get no traffic. The result maps each one's id to the reason."""
    cut_off = (w.id for w in workers if w.routable and w.id in excluded.workers)
    return unpaired(workers) | dict.fromkeys(cut_off, _EXCLUDED)


def unpaired(workers: Iterable[Worker]) -> dict[str, str]:
    """Ready workers that match none of their model's ready workers of the other role.

    This happens during a rollout of new weights. The result maps each one's id to the reason.
    """
    ready = [w for w in workers if w.routable and w.node_rank == 0 and w.role != "both"]
    examples: dict[tuple[str, Role], dict[object, Worker]] = {}
    for worker in ready:
        examples.setdefault((worker.model, worker.role), {}).setdefault(worker.pairing_key, worker)
    reasons = {}
    for worker in ready:
        role: Role = "decode" if worker.role == "prefill" else "prefill"
        peers = list(examples.get((worker.model, role), {}).values())
        if peers and not any(map(worker.pairs_with, peers)):
            difference = f"it has {_kind(worker)}, but {peers[0].url} has {_kind(peers[0])}"
            reasons[worker.id] = f"no {role} can exchange KV with it: {difference}"
    return reasons


def _matching_pairs(
    prefills: list[Worker], decodes: list[Worker]
) -> Iterator[tuple[Worker, Worker]]:
    """Kinds are compared before workers, so a large fleet with no match costs little."""
    for some_prefills in _by_kind(prefills):
        for some_decodes in _by_kind(decodes):
            if some_prefills[0].pairs_with(some_decodes[0]):
                yield from ((p, d) for p in some_prefills for d in some_decodes)


def _by_kind(workers: list[Worker]) -> Iterable[list[Worker]]:
    kinds: dict[object, list[Worker]] = {}
    for worker in workers:
        kinds.setdefault(worker.pairing_key, []).append(worker)
    return kinds.values()


def _is_linked(prefill: Worker, decode: Worker, excluded: Exclusions) -> bool:
    return (prefill.id, decode.id) not in excluded.links


def _why_unpaired(prefills: list[Worker], decodes: list[Worker]) -> str:
    if pair := next(_matching_pairs(prefills, decodes), None):
        example = f"{pair[0].url} to {pair[1].url}"
        return f"every link from a prefill to a decode has failed, such as {example}"
    prefill, decode = (f"{w.url} has {_kind(w)}" for w in (prefills[0], decodes[0]))
    why = "since they differ in dialect or KV format"
    return f"no prefill and decode can exchange KV, {why}: {prefill}, but {decode}"


def _why_out(workers: list[Worker]) -> str:
    """Names a few of the workers that cannot be used, crashed ones first."""
    if not workers:
        return ""
    named = sorted(workers, key=lambda worker: (worker.incident is None, worker.url))[:_MOST_NAMED]
    more = f"; and {len(workers) - len(named)} more" if len(workers) > len(named) else ""
    return f" ({'; '.join(map(_condition, named))}{more})"


def _condition(worker: Worker) -> str:
    who = worker.url if worker.role == "both" else f"{worker.role} {worker.url}"
    if worker.routable:
        return f"{who} is ready, but {_EXCLUDED}"
    reason = "" if worker.reason == worker.shown_state else worker.reason[:_LONGEST_REASON]
    return f"{who} is {worker.shown_state}" + (reason and f": {reason}")


def _kind(worker: Worker) -> str:
    kv_format = worker.kv_format and f" with {worker.kv_format}"
    template = worker.template_fingerprint and f" and chat template {worker.template_fingerprint}"
    return f"dialect {worker.dialect}{kv_format}{template}"
