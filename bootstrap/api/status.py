"""`GET /status`: whether the cluster can serve, and what is wrong. The page and the CLI show it."""

import time
from collections.abc import Mapping, Sequence

from bootstrap.records import LinkState, Record, Worker
from bootstrap.state.serving import NO_EXCLUSIONS, Exclusions, ModelStatus, models_of
from pdcore import VERSION
from pdcore.errors import Incident

MAX_INCIDENTS = 20
_ROLE_ORDER = {"prefill": 0, "decode": 1, "both": 2}


class Link(Record):
    """A KV link, with its ends as URLs."""

    prefill: str
    decode: str
    state: LinkState
    epoch: int
    reason: str


class Status(Record):
    """The reply of `GET /status`."""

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
    excluded: Exclusions = NO_EXCLUSIONS,
) -> Status:
    models = models_of(workers.values(), excluded)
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
