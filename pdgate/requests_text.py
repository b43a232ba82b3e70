"""Recent slow and failed requests as lines of text: a list of them, or one as a waterfall."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

from tabulate import tabulate

from pdcore.logs import printable
from router.traffic.records import Phase, Problem, RequestRecord

BAR_WIDTH = 30
_COLUMNS = ("ENDED", "ID", "MODEL", "TENANT", "OUTCOME", "FIRST TOKEN", "TOTAL", "MOSTLY")


def render_list(records: Sequence[RequestRecord]) -> list[str]:
    if not records:
        return ["No request has ended at this router in the last minutes."]
    return _table([_row(record) for record in records], _COLUMNS)


def render_request(record: RequestRecord) -> list[str]:
    facts = [
        ("request", record.id),
        ("trace", record.trace_id),
        ("route", record.route),
        ("model", record.model),
        ("tenant", record.tenant),
        ("ended", f"{datetime.fromtimestamp(record.ended_at):%F %T}, {_outcome(record)}"),
        ("error", record.failure.message if record.failure else ""),
        ("time", _times(record)),
        ("tokens", _tokens(record)),
    ]
    bars = [
        (phase.name, _seconds(phase.seconds), _bar(phase, record), phase.meaning)
        for phase in record.phases
        if phase.seconds >= min(0.001, record.seconds / 100)
    ]
    lines = [*_table([fact for fact in facts if fact[1]]), "", *_table(bars)]
    for number, attempt in enumerate(record.attempts, 1):
        workers = " -> ".join(dict.fromkeys((attempt.prefill, attempt.decode)))
        head = f"attempt {number}{', a resume' * attempt.resumes}, at {_seconds(attempt.start)}"
        lines += ["", printable(f"{head}: {workers}")]
        if attempt.failure:
            why = _problem(attempt.failure)
            lines.append(printable(f"  failed after {_seconds(attempt.seconds)}: {why}"))
    return lines


def _row(record: RequestRecord) -> tuple[str, ...]:
    spent: defaultdict[str, float] = defaultdict(float)
    for phase in record.phases:
        spent[phase.name] += phase.seconds
    return (
        f"{datetime.fromtimestamp(record.ended_at):%T}",
        record.id,
        record.model,
        record.tenant,
        _outcome(record),
        "" if record.first_token is None else _seconds(record.first_token),
        _seconds(record.seconds),
        max(spent, key=spent.__getitem__, default=""),
    )


def _outcome(record: RequestRecord) -> str:
    if record.failure:
        return f"{record.status} {record.failure.code}"
    if any(attempt.resumes for attempt in record.attempts):
        return "resumed"
    return "retried" if len(record.attempts) > 1 else "slow" if record.is_slow else "ok"


def _problem(problem: Problem) -> str:
    return f"{problem.code} ({problem.owner}) {problem.message}".rstrip()


def _times(record: RequestRecord) -> str:
    first = record.first_token
    return _seconds(record.seconds) + (f", first token at {_seconds(first)}" if first else "")


def _tokens(record: RequestRecord) -> str:
    prompt = f"{record.prompt_tokens} in ({record.cached_tokens} cached), "
    return prompt * bool(record.prompt_tokens) + f"{record.completion_tokens} out"


def _seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def _bar(phase: Phase, record: RequestRecord) -> str:
    scale = BAR_WIDTH / (record.seconds or 1)
    start = min(round(phase.start * scale), BAR_WIDTH - 1)
    end = min(max(round((phase.start + phase.seconds) * scale), start + 1), BAR_WIDTH)
    return "." * start + "#" * (end - start) + "." * (BAR_WIDTH - end)


def _table(rows: Sequence[Sequence[str]], columns: Sequence[str] = ()) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    return tabulate(cells, columns, "plain", disable_numparse=True).splitlines()
