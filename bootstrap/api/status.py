"""`GET /status`: whether the cluster can serve, and what is wrong. The page and the CLI show it."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence

from bootstrap.records import LinkState, Record, Worker
from bootstrap.roles.reports import Balance
from bootstrap.state.serving import NO_EXCLUSIONS, Exclusions, ModelStatus, models_of, sidelined
from pdcore import VERSION
from pdcore.errors import Incident

MAX_INCIDENTS = 20
MAX_LINK_WARNINGS = 5
_ROLE_ORDER = {"prefill": 0, "decode": 1, "both": 2}


class LinkSummary(Record):
    """A KV link, with its ends as URLs."""

    prefill: str
    decode: str
    state: LinkState
    epoch: int
    reason: str
    transport: str = ""
    bytes_per_second: int = 0
    warning: str = ""


class Status(Record):
    """The reply of `GET /status`."""

    version: str
    at: float
    serving: bool
    """There is a model, and every model can be served."""
    settled: bool
    models: tuple[ModelStatus, ...]
    problems: tuple[str, ...]
    workers: tuple[Worker, ...]
    links: tuple[LinkSummary, ...]
    incidents: tuple[Incident, ...]
    sidelined: tuple[str, ...] = ()
    """The ids of workers that are ready but get no traffic. Each one's `reason` says why."""
    started: float = 0.0
    """When the registry started. It knows of no earlier incident."""
    slow: tuple[str, ...] = ()
    """The ids of workers that this router avoids as slow. Each one's `reason` says how slow."""
    balance: Balance | None = None
    """Advice on roles, and the latest changes. None if the registry gives none."""


def status_of(
    workers: Mapping[str, Worker],
    incidents: Sequence[Incident],
    problems: Sequence[str],
    settled: bool,
    excluded: Exclusions = NO_EXCLUSIONS,
    lost: Sequence[Worker] = (),
    started: float = 0.0,
    balance: Balance | None = None,
) -> Status:
    """`lost` holds the forgotten last workers of models that crashed."""
    models = models_of([*workers.values(), *lost], excluded)
    unserved = {model.name for model in models if not model.serving}
    hints = [
        f"{worker.model} has lost its last worker; to retire it, DELETE /workers/{worker.id}"
        for worker in lost
        if worker.model in unserved
    ]
    warnings = sidelined(workers.values(), excluded)
    shown = with_warnings(workers, {**excluded.slow, **warnings}).values()
    links = links_of(workers)
    return Status(
        version=VERSION,
        at=time.time(),
        serving=bool(models) and not unserved,
        settled=settled,
        models=models,
        problems=(*problems, *hints, *_link_warnings(links)),
        workers=tuple(sorted(shown, key=lambda w: (w.model, _ROLE_ORDER[w.role], w.url))),
        links=links,
        incidents=tuple(incidents[:MAX_INCIDENTS]),
        sidelined=tuple(warnings),
        started=started,
        slow=tuple(worker_id for worker_id in excluded.slow if worker_id in workers),
        balance=balance,
    )


def _link_warnings(links: Sequence[LinkSummary]) -> Iterator[str]:
    """Many links share one warning, so each warning is shown once."""
    by_warning: dict[str, list[LinkSummary]] = {}
    for link in links:
        if link.warning and link.state == "up":
            by_warning.setdefault(link.warning, []).append(link)
    for warning, (first, *rest) in itertools.islice(by_warning.items(), MAX_LINK_WARNINGS):
        more = f" and {len(rest)} more" if rest else ""
        yield f"the link {first.prefill} -> {first.decode}{more}: {warning}"


def with_warnings(workers: Mapping[str, Worker], warnings: Mapping[str, str]) -> dict[str, Worker]:
    """The records, with each warning put first in its worker's reason."""
    shown = dict(workers)
    for worker_id, warning in warnings.items():
        if worker_id not in workers:
            continue
        reason = "; ".join(filter(None, (warning, workers[worker_id].reason)))
        shown[worker_id] = workers[worker_id].model_copy(update={"reason": reason})
    return shown


def links_of(workers: Mapping[str, Worker], *, with_up: bool = True) -> tuple[LinkSummary, ...]:
    """A broken link to a prefill that is not ready is no fault of its own, and is left out."""
    links = []
    for decode in workers.values():
        for link in decode.links if decode.state != "dead" else ():
            prefill = workers.get(link.peer_id)
            gone = not prefill.routable if prefill else bool(link.peer_id)
            shown = with_up if link.state == "up" else not gone
            if shown:
                ends = {"prefill": prefill.url if prefill else link.peer, "decode": decode.url}
                links.append(LinkSummary(**ends, **link.model_dump(exclude={"peer", "peer_id"})))
    return tuple(sorted(links, key=lambda link: (link.prefill, link.decode)))
