"""A cluster's status as lines of text, with faults first. Text from workers stays text."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from tabulate import tabulate

from bootstrap.api.status import LinkSummary, Status
from bootstrap.records import CHANGING, STOPPED, Worker
from pdcore.errors import Incident
from pdcore.logs import printable

MAX_INCIDENTS = 5
MAX_CHANGES = 5
MAX_NAMES = 5
LAST_LINES = 6
_COLUMNS = ("ID", "WORKER", "ROLE", "STATE", "MODEL", "LAYOUT", "RUNNING", "WAITING", "KV")
_COLOURS = {"good": "32", "warning": "33", "bad": "1;31", "faint": "2", "plain": "0"}
_TONES = {"ready": "plain", STOPPED: "faint", "dead": "bad", "misconfigured": "bad"}

Line = tuple[str, str]
"""A tone, and the text."""


def render(status: Status, *, colour: bool) -> list[str]:
    sections = [part(status) for part in (_verdict, _workers, _roles, _links, _incidents)]
    lines: list[str] = []
    for section in filter(None, map(list, sections)):
        for tone, text in section:
            text = printable(text).rstrip()
            lines.append(f"\x1b[{_COLOURS[tone]}m{text}\x1b[0m" if colour else text)
        lines.append("")
    return lines[:-1]


def _verdict(status: Status) -> Iterator[Line]:
    states = Counter(worker.shown_state for worker in status.workers if worker.node_rank == 0)
    counts = ", ".join(f"{count} {state}" for state, count in sorted(states.items()))
    has_warnings = status.sidelined or status.slow
    all_well = states.keys() <= {"ready", "draining", CHANGING, STOPPED} and not has_warnings
    tone = "bad" if not status.serving else "good" if all_well else "warning"
    verdict = "SERVING" if status.serving else "NOT SERVING"
    yield tone, f"{verdict}: {counts or 'no worker is listed'}"
    if not status.settled:
        yield "warning", "The registry has just started, and may not know every worker yet."
    names: dict[tuple[bool, str], list[str]] = {}  # A model's adapters mostly share its note.
    for model in status.models:
        if model.note:
            names.setdefault((model.serving, model.note), []).append(model.name)
    for (serving, note), group in sorted(names.items()):
        more = f" and {len(group) - MAX_NAMES} more" if len(group) > MAX_NAMES else ""
        yield "warning" if serving else "bad", f"{', '.join(group[:MAX_NAMES])}{more}: {note}"
    for problem in status.problems:
        yield "warning", problem


def _workers(status: Status) -> Iterator[Line]:
    # A follower whose leader is known is shown as a node of that worker.
    workers = [worker for worker in status.workers if not worker.leader]
    if not workers:
        return
    avoided = {*status.sidelined, *status.slow}
    workers.sort(
        key=lambda w: (
            w.incident is None,
            w.shown_state == STOPPED,
            w.state == "ready" and w.id not in avoided,
        )
    )
    cells = [[printable(cell) for cell in _row(worker)] for worker in workers]
    title, *rows = tabulate([_COLUMNS, *cells], tablefmt="plain", disable_numparse=True).split("\n")
    yield "faint", title
    for worker, row in zip(workers, rows, strict=True):
        tone = "warning" if worker.id in avoided else _TONES.get(worker.shown_state, "warning")
        yield tone, row
        if worker.reason not in ("", worker.shown_state):
            yield "warning" if tone == "plain" else tone, f"    {worker.reason}"
        yield from _nodes(worker)


def _row(worker: Worker) -> tuple[str, ...]:
    load, layout = worker.load, f"tp{worker.tp_size} pp{worker.pp_size}"
    layout += f" dp{worker.dp_size}" if worker.dp_size > 1 else ""
    figures = ("-", "-", "-")
    if load.total_tokens and worker.state != "dead":
        used = f"{load.used_tokens / load.total_tokens:.0%}"
        figures = (str(load.running), str(load.waiting), used)
    about = (worker.model or "-", f"{worker.dialect} {layout}" if worker.ranks else "-")
    role = f"{worker.role}{' (auto)' * worker.auto_role}" if worker.generates else "embed"
    return (worker.id, worker.url, role, worker.shown_state, *about, *figures)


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


def _roles(status: Status) -> Iterator[Line]:
    balance = status.balance
    if balance is None or not (balance.advice or balance.changes):
        return
    yield "plain", "Roles:"
    for advice in balance.advice:
        yield "warning" if advice.is_for_operator else "plain", f"    {advice.model}: {advice.text}"
    for change in balance.changes[:MAX_CHANGES]:
        tone = "bad" if change.problem else "faint"
        yield tone, f"    {_age(status.at - change.at)} ago, {change}"


def _links(status: Status) -> Iterator[Line]:
    states = Counter(link.state for link in status.links)
    if states:
        yield "plain", "Links: " + ", ".join(f"{n} {state}" for state, n in sorted(states.items()))
    for link in status.links:
        if link.state != "up" or len(status.links) <= 16:
            tone = {"up": "faint", "broken": "bad"}.get(link.state, "warning")
            why = link.reason and f": {link.reason}"
            yield tone, f"    {link.prefill} -> {link.decode} {_condition(link)}{why}"


def _condition(link: LinkSummary) -> str:
    if link.state != "up":
        return link.state
    size, unit = (1e9, "GB") if link.bytes_per_second >= 1e9 else (1e6, "MB")
    rate = f"{link.bytes_per_second / size:.1f} {unit}/s" if link.bytes_per_second > 0 else ""
    return ", ".join(filter(None, (link.state, link.transport, rate)))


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
