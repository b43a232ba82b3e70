"""Run the load with a progress bar, and print the report."""

import asyncio
import dataclasses
import json
import shutil
import sys
import time
from typing import Any

from tabulate import tabulate
from tqdm import tqdm

from pdcore.logs import printable
from pdcore.serving import stop_signal
from pdgate.bench.load import Load
from pdgate.bench.report import as_table, summarize
from pdgate.bench.settings import BenchSettings
from pdgate.bench.workload import make_workload

_LINE = "[{bar:24}] {n:,}/{total:,}{postfix}, {elapsed_s:.0f} s"
_REDRAW_S, _LOG_INTERVAL_S = 0.2, 10.0


async def run(settings: BenchSettings) -> int:
    """Exits with 0 if every request completed, 1 if any failed, and 130 if it was interrupted."""
    workload = make_workload(settings)
    as_json = settings.output_format == "json"
    if settings.dry_run:
        facts = workload.describe()
        cells = [(name, f"{value:,}") for name, value in facts.items()]
        table = tabulate(cells, tablefmt="plain", colalign=("left", "right"), disable_numparse=True)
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
    """Run the load and show its progress. Returns False if it was interrupted."""
    terminal, started = sys.stderr.isatty(), time.monotonic()
    sending = asyncio.create_task(load.send())
    stopping = asyncio.create_task(stop_signal().wait())
    stopping.add_done_callback(lambda _: sending.cancel())
    columns, rows = shutil.get_terminal_size()  # tqdm draws nothing on a terminal of unknown size.
    # A terminal gets a bar that is redrawn, and a log gets a line now and then.
    with tqdm(total=total, leave=False, disable=not terminal, ncols=columns - 1, nrows=rows) as bar:
        while not sending.done():
            await asyncio.wait([sending], timeout=_REDRAW_S if terminal else _LOG_INTERVAL_S)
            if terminal:
                bar.update(len(load.outcomes) - bar.n)
                bar.set_postfix_str(_counts(load))
            elif load.outcomes or load.open:
                print(progress(load, total, time.monotonic() - started), file=sys.stderr)
    stopping.cancel()
    if sending.cancelled():
        return False
    sending.result()
    return True


def progress(load: Load, total: int, seconds: float) -> str:
    """One line of progress, for a log."""
    return tqdm.format_meter(
        len(load.outcomes), total, seconds, ascii=" #", bar_format=_LINE, postfix=_counts(load)
    )


def _counts(load: Load) -> str:
    return f"{load.open:,} open, {load.failed:,} failed"
