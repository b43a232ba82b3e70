"""Summarizes a run's outcomes, and formats the summary. It does no I/O."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass

from tabulate import tabulate

from pdcore.logs import printable
from pdgate.bench.stream import Outcome

_MAX_CAUSES = 32
_LATE_S = 0.1


@dataclass(frozen=True)
class Spread:
    """The distribution of a latency, in seconds."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass
class Failures:
    """The failures that had one cause."""

    count: int
    example: str


@dataclass(frozen=True)
class Report:
    """Latencies and token counts are of completed requests; a failed one adds only to the time."""

    requests: int
    completed: int
    failed: int
    short: int
    """Completed answers that had fewer tokens than were asked for."""
    duration_s: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    slo_ttft_s: float
    slo_tpot_s: float
    good: int
    goodput_per_s: float
    ttft_s: Spread | None
    itl_s: Spread | None
    tpot_s: Spread | None
    latency_s: Spread | None
    send_delay_s: Spread | None
    """How far the load generator itself fell behind its schedule."""
    failures: dict[str, Failures]


def summarize(outcomes: Sequence[Outcome], slo_ttft: float, slo_tpot: float) -> Report:
    done = [outcome for outcome in outcomes if outcome.failure is None]
    start = min((outcome.sent for outcome in outcomes), default=0.0)
    duration = max((outcome.ended for outcome in outcomes), default=0.0) - start
    per_second = 1 / duration if duration else 0.0
    prompt_tokens = sum(outcome.prompt_tokens for outcome in done)
    output_tokens = sum(outcome.output_tokens for outcome in done)
    good = sum(_ttft(o) <= slo_ttft and (_tpot(o) or 0) <= slo_tpot for o in done)
    return Report(
        requests=len(outcomes),
        completed=len(done),
        failed=len(outcomes) - len(done),
        short=sum(outcome.output_tokens < outcome.asked_tokens for outcome in done),
        duration_s=duration,
        prompt_tokens=prompt_tokens,
        cached_tokens=sum(outcome.cached_tokens for outcome in done),
        output_tokens=output_tokens,
        requests_per_s=len(done) * per_second,
        prompt_tokens_per_s=prompt_tokens * per_second,
        output_tokens_per_s=output_tokens * per_second,
        slo_ttft_s=slo_ttft,
        slo_tpot_s=slo_tpot,
        good=good,
        goodput_per_s=good * per_second,
        ttft_s=spread(map(_ttft, done)),
        itl_s=spread(gap for outcome in done for gap in outcome.gaps),
        tpot_s=spread(tpot for tpot in map(_tpot, done) if tpot is not None),
        latency_s=spread(outcome.ended - outcome.sent for outcome in done),
        send_delay_s=spread(outcome.late for outcome in outcomes),
        failures=_failures(outcomes),
    )


def _ttft(outcome: Outcome) -> float:
    """The time to the first token, or to the end for an answer with no tokens."""
    return (outcome.ended if outcome.first_token is None else outcome.first_token) - outcome.sent


def _tpot(outcome: Outcome) -> float | None:
    if outcome.first_token is None or outcome.output_tokens < 2:
        return None
    return (outcome.last_token - outcome.first_token) / (outcome.output_tokens - 1)


def spread(values: Iterable[float]) -> Spread | None:
    if not (ordered := sorted(values)):
        return None
    # `quantiles` needs two values, and its inclusive method interpolates as numpy does.
    cuts = statistics.quantiles(
        ordered * (2 if len(ordered) == 1 else 1), n=100, method="inclusive"
    )
    return Spread(statistics.fmean(ordered), cuts[49], cuts[89], cuts[98], ordered[-1])


def _failures(outcomes: Iterable[Outcome]) -> dict[str, Failures]:
    found: dict[str, Failures] = {}
    for cause, detail in filter(None, (outcome.failure for outcome in outcomes)):
        cause = cause if cause in found or len(found) < _MAX_CAUSES else "other"
        found.setdefault(cause, Failures(0, detail)).count += 1
    return dict(sorted(found.items(), key=lambda item: -item[1].count))


def as_table(report: Report) -> str:
    r = report
    slo = f"a first token in {r.slo_ttft_s:g} s, then {r.slo_tpot_s * 1000:g} ms a token"
    lines = [
        f"Requests    {r.completed:,} completed, {r.failed:,} failed, in {r.duration_s:,.1f} s",
        f"Tokens      {r.prompt_tokens:,} in ({r.cached_tokens:,} cached), {r.output_tokens:,} out",
        f"Throughput  {r.requests_per_s:,.2f} requests/s; tokens/s: "
        f"{r.prompt_tokens_per_s:,.1f} in, {r.output_tokens_per_s:,.1f} out",
        f"Goodput     {r.goodput_per_s:,.2f} requests/s; {r.good:,} of {r.requests:,} had {slo}",
    ]
    for section in (_latencies(r), _causes(r), _notes(r)):
        lines += ["", *section] if section else []
    return "\n".join(map(printable, lines))


def _latencies(report: Report) -> list[str]:
    rows = {
        "First token (TTFT)": report.ttft_s,
        "Between tokens (ITL)": report.itl_s,
        "Per token (TPOT)": report.tpot_s,
        "Whole request": report.latency_s,
    }
    cells = [
        [name, *(1000 * seconds for seconds in astuple(row))] for name, row in rows.items() if row
    ]
    head = ["Milliseconds", *Spread.__annotations__]
    return tabulate(cells, head, tablefmt="plain", floatfmt=",.1f").splitlines() if cells else []


def _causes(report: Report) -> list[str]:
    lines = [
        f"{failures.count:>8,}  {cause}" + (failures.example and f": {failures.example}")
        for cause, failures in report.failures.items()
    ]
    return ["Failures, each cause with its first message", *lines] if lines else []


def _notes(report: Report) -> list[str]:
    notes = []
    if report.short:
        notes.append(f"Note: {report.short:,} answers had fewer tokens than were asked for.")
    if report.send_delay_s and (delay := report.send_delay_s.p99) > _LATE_S:
        notes.append(f"Note: this tool fell behind; 1% of requests left over {delay:.2f} s late.")
    return notes
