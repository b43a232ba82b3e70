"""A cluster's status as lines of text, with faults first. Text from workers stays text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from bootstrap.api.status import Status
from bootstrap.records import Worker
from pdcore.errors import Incident
from pdcore.logs import printable

MAX_INCIDENTS = 5
LAST_LINES = 6
_COLOURS = {"good": "32", "warning": "33", "bad": "1;31", "faint": "2", "plain": "0"}
_TONES = {"ready": "good", "failed": "bad", "dead": "bad", "misconfigured": "bad"}

Line = tuple[str, str]
"""A tone, and the text."""


def render(status: Status, *, colour: bool) -> list[str]:
    sections = [_verdict(status), _workers(status), _links(status), _incidents(status)]
    lines: list[str] = []
    for section in filter(None, map(list, sections)):
        for tone, text in section:
            text = printable(text).rstrip()
            lines.append(f"\x1b[{_COLOURS[tone]}m{text}\x1b[0m" if colour else text)
        lines.append("")
    return lines[:-1]


def _verdict(status: Status) -> Iterator[Line]:
    states = Counter(worker.state for worker in status.workers if worker.node_rank == 0)
    counts = ", ".join(f"{count} {state}" for state, count in sorted(states.items()))
    verdict = "SERVING" if status.serving else "NOT SERVING"
    yield "good" if status.serving else "bad", f"{verdict}: {counts or 'no worker is listed'}"
    if not status.settled:
        yield "warning", "The registry has just started, and may not know every worker yet."
    for model in status.models:
        if model.note:
            yield "warning" if model.serving else "bad", f"{model.name}: {model.note}"
    for problem in status.problems:
        yield "warning", problem


def _workers(status: Status) -> Iterator[Line]:
    # A follower whose leader is known is shown as a node of that worker.
    workers = [worker for worker in status.workers if not worker.leader]
    workers.sort(key=lambda worker: (worker.incident is None, worker.state == "ready"))
    if not workers:
        return
    head = ("ID", "WORKER", "ROLE", "STATE", "MODEL", "LAYOUT", "RUNNING", "WAITING", "KV")
    title, *rows = _aligned([head, *map(_row, workers)])
    yield "faint", title
    for worker, row in zip(workers, rows, strict=True):
        tone = _TONES.get(worker.state, "warning")
        yield "plain" if tone == "good" else tone, row
        if worker.reason:
            yield "warning" if tone == "good" else tone, f"    {worker.reason}"
        yield from _nodes(worker)


def _row(worker: Worker) -> tuple[str, ...]:
    load, layout = worker.load, f"tp{worker.tp_size} pp{worker.pp_size}"
    layout += f" dp{worker.dp_size}" if worker.dp_size > 1 else ""
    figures = ("-", "-", "-")
    if load.total_tokens and worker.state != "dead":
        used = f"{load.used_tokens / load.total_tokens:.0%}"
        figures = (str(load.running), str(load.waiting), used)
    about = (worker.model or "-", f"{worker.dialect} {layout}" if worker.ranks else "-")
    return (worker.id, worker.url, worker.role, worker.state, *about, *figures)


def _nodes(worker: Worker) -> Iterator[Line]:
    urls = {node.node_rank: node.url for node in worker.nodes}
    for node_rank, members in groupby(worker.ranks, lambda rank: rank.node_rank):
        ranks = list(members)
        runs = []
        for state, run in groupby(ranks, lambda rank: rank.state):
            first, *rest = (rank.rank for rank in run)
            which = f"ranks {first}-{rest[-1]}" if rest else f"rank {first}"
            runs.append(f"{which} {state.upper() if state == 'failed' else state}")
        states = {rank.state for rank in ranks}
        tone = (
            "bad"
            if "failed" in states
            else "faint"
            if states <= {"ready", "stopped"}
            else "warning"
        )
        where = " ".join(filter(None, (f"node {node_rank}", urls.get(node_rank))))
        yield tone, f"    {where}: {', '.join(runs)}"


def _links(status: Status) -> Iterator[Line]:
    states = Counter(link.state for link in status.links)
    if states:
        yield "plain", "Links: " + ", ".join(f"{n} {state}" for state, n in sorted(states.items()))
    for link in status.links:
        if link.state != "up" or len(status.links) <= 16:
            tone = {"up": "faint", "broken": "bad"}.get(link.state, "warning")
            why = link.reason and f": {link.reason}"
            yield tone, f"    {link.prefill} -> {link.decode} {link.state}{why}"


def _incidents(status: Status) -> Iterator[Line]:
    if status.incidents:
        yield "plain", "Incidents, newest first:"
    for incident in status.incidents[:MAX_INCIDENTS]:
        yield from _incident(incident, status.at)


def _incident(incident: Incident, now: float) -> Iterator[Line]:
    yield "bad", f"    {_age(now - incident.at)} ago, {incident.cause.kind}: {incident}"
    for line in incident.cause.last_words.strip().splitlines()[-LAST_LINES:]:
        yield "faint", f"        | {line}"
    for consequence in incident.consequences[:3]:
        yield "faint", f"        then {consequence}"
    if more := len(incident.consequences[3:]):
        yield "faint", f"        and {more} more"


def _age(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(0.0, seconds):.0f} s"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)) for row in rows]
