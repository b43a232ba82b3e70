"""`GET /status`: whether the cluster can serve, and what is wrong. The page and the CLI show it."""

import time
from collections.abc import Iterable, Mapping, Sequence

from bootstrap.records import LinkState, Record, Worker
from pdcore import VERSION
from pdcore.errors import Incident

MAX_INCIDENTS = 20
_ROLE_ORDER = {"prefill": 0, "decode": 1, "both": 2}


class ModelStatus(Record):
    name: str
    serving: bool
    note: str = ""
    """Why it is not served, or how it is served short of a full pair."""


class Link(Record):
    prefill: str
    decode: str
    state: LinkState
    epoch: int
    reason: str


class Status(Record):
    version: str
    at: float
    serving: bool
    """Every model that has a worker can be served, and there is one."""
    settled: bool
    models: tuple[ModelStatus, ...]
    problems: tuple[str, ...]
    workers: tuple[Worker, ...]
    links: tuple[Link, ...]
    incidents: tuple[Incident, ...]


def status_of(
    workers: Mapping[str, Worker],
    incidents: Sequence[Incident],
    problems: Sequence[str],
    settled: bool,
) -> Status:
    models = models_of(workers.values())
    return Status(
        version=VERSION,
        at=time.time(),
        serving=bool(models) and all(model.serving for model in models),
        settled=settled,
        models=models,
        problems=tuple(problems),
        workers=tuple(
            sorted(workers.values(), key=lambda w: (w.model, _ROLE_ORDER[w.role], w.url))
        ),
        links=links_of(workers),
        incidents=tuple(incidents[:MAX_INCIDENTS]),
    )


def links_of(workers: Mapping[str, Worker], *, with_up: bool = True) -> tuple[Link, ...]:
    """A link to a dead worker is broken as a matter of course, and would hide the cause."""
    links = []
    for decode in workers.values():
        for link in decode.links if decode.state != "dead" else ():
            prefill = workers.get(link.peer_id)
            gone = prefill.state == "dead" if prefill else bool(link.peer_id)
            shown = with_up if link.state == "up" else not gone
            if shown:
                ends = {"prefill": prefill.url if prefill else link.peer, "decode": decode.url}
                links.append(Link(**ends, state=link.state, epoch=link.epoch, reason=link.reason))
    return tuple(sorted(links, key=lambda link: (link.prefill, link.decode)))


def models_of(workers: Iterable[Worker]) -> tuple[ModelStatus, ...]:
    by_model: dict[str, list[Worker]] = {}
    for worker in workers:
        planned_end = worker.state == "dead" and worker.incident is None
        if worker.model and worker.node_rank == 0 and not planned_end:
            by_model.setdefault(worker.model, []).extend([worker] if worker.routable else [])
    return tuple(_model(name, ready) for name, ready in sorted(by_model.items()))


def _model(name: str, ready: list[Worker]) -> ModelStatus:
    prefills = [worker for worker in ready if worker.role == "prefill"]
    decodes = [worker for worker in ready if worker.role == "decode"]
    kinds = [{(w.dialect, w.kv_format): w for w in side}.values() for side in (prefills, decodes)]
    pairs = any(prefill.pairs_with(decode) for prefill in kinds[0] for decode in kinds[1])
    if pairs or any(worker.role == "both" for worker in ready):
        return ModelStatus(name=name, serving=True)
    if prefills and decodes:
        prefill, decode = (f"{w.url} has {_kind(w)}" for w in (prefills[0], decodes[0]))
        note = f"no prefill and decode can exchange KV: {prefill}, but {decode}"
    else:
        note = f"no {'decode' if prefills else 'prefill' if decodes else 'worker'} is ready"
    if any(decode.capabilities.prefills_for_itself for decode in decodes):
        return ModelStatus(name=name, serving=True, note=f"{note}; decodes prefill for themselves")
    return ModelStatus(name=name, serving=False, note=note)


def _kind(worker: Worker) -> str:
    return f"dialect {worker.dialect}" + (worker.kv_format and f" with {worker.kv_format}")
