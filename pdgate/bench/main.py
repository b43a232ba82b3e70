"""Run the load with a progress bar, and print the report."""

import asyncio
import dataclasses
import json
import sys
import time
from typing import Any

from pdcore.logs import printable
from pdcore.serving import stop_signal
from pdgate.bench.load import Load
from pdgate.bench.report import as_table, summarize
from pdgate.bench.settings import BenchSettings
from pdgate.bench.workload import make_workload

_BAR_WIDTH = 24
_TERMINAL_INTERVAL_S, _LOG_INTERVAL_S = 0.2, 10.0


async def run(settings: BenchSettings) -> int:
    """Exits with 0 if every request completed, 1 if any failed, and 130 if it was interrupted."""
    workload = make_workload(settings)
    as_json = settings.output_format == "json"
    if settings.dry_run:
        facts = workload.describe()
        table = "\n".join(f"{name:<24}{value:>16,}" for name, value in facts.items())
        print(json.dumps(facts, indent=2) if as_json else table)
        return 0

    load = Load(settings, workload)
    whole = await _send(load, len(workload.requests))
    report = summarize(load.outcomes, settings.slo_ttft, settings.slo_tpot)
    head: dict[str, Any] = {"url": settings.url, "model": load.model, "seed": settings.seed}
    if as_json:
        head |= {"most_open": load.most_open, "interrupted": not whole}
        print(json.dumps(head | dataclasses.asdict(report), indent=2))
    else:
        title = "{model} at {url}, seed {seed}".format_map(head)
        title += f", at most {load.most_open:,} open" + ("" if whole else ", interrupted")
        print(printable(title), as_table(report), sep="\n\n")
    return int(report.failed > 0) if whole else 130


async def _send(load: Load, total: int) -> bool:
    """Returns whether it ran to its end."""
    terminal, started = sys.stderr.isatty(), time.monotonic()
    interval = _TERMINAL_INTERVAL_S if terminal else _LOG_INTERVAL_S
    sending = asyncio.create_task(load.send())
    stopping = asyncio.create_task(stop_signal().wait())
    stopping.add_done_callback(lambda _: sending.cancel())
    while not sending.done():
        await asyncio.wait([sending], timeout=interval)
        if load.outcomes or load.open:
            line = progress(load, total, time.monotonic() - started)
            print(
                f"\r{line}\x1b[K" if terminal else line + "\n", end="", file=sys.stderr, flush=True
            )
    stopping.cancel()
    if terminal:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    if sending.cancelled():
        return False
    sending.result()
    return True


def progress(load: Load, total: int, seconds: float) -> str:
    ended = len(load.outcomes)
    bar = "#" * (_BAR_WIDTH * ended // total)
    counts = f"{ended:,}/{total:,}, {load.open:,} open, {load.failed:,} failed"
    return f"[{bar:<{_BAR_WIDTH}}] {counts}, {seconds:.0f} s"
