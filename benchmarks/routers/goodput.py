"""How many requests a PD router gets served on time, when engines batch and things go wrong.

The router is real; the engines are models that speak SGLang's dialect. A prefill runs batches of
up to 8,192 uncached tokens, first come first served, and each batch has a fixed cost, so one that
is fed a prompt at a time loses capacity. A decode's step grows with its open streams. Traces are
played faster than life, and times are reported in the trace's own seconds.

A request is on time if its first token takes at most 1 s plus 1.5 times what its whole prompt
needs on an idle, healthy engine, and its later tokens take at most 50 ms each. An error is late.

    busy       Mooncake's conversations, at a load that only the caches make bearable.
    short      Azure's short prompts, at a load that only batching makes bearable.
    flood      One tenant dumps two large jobs beside another's steady traffic. The figures are the
               steady tenant's, but for the errors, which are everyone's.
    straggler  A quarter of the way in, one prefill and one decode become 6 times slower, and stay
               green.
    swing      The load swings between long prompts and long answers. pdgate's balancer is compared
               with fixed splits, and with a fleet that is told each phase's best (see swing.py).

The exit status is 1 if pdgate misses a target. Those against SMG apply to one router.
"""

import argparse
import asyncio
import contextlib
import csv
import json
import logging
import math
import random
import sys
import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.routers import swing
from benchmarks.routers.harness import (
    print_table,
    router,
    with_ratios,
)
from benchmarks.routers.model_engines import (
    Decode,
    Engine,
    Fleet,
    Prefill,
    Scenario,
    ask,
    summary,
    until_it_serves,
)
from benchmarks.routers.replay import BLOCK_TOKENS, Row
from pdcore.serving import raise_file_limit
from testing import peers

PEER, SWING = "smg", "swing"
ON_TIME_TARGETS = {"busy": 1.7, "short": 1.03, "flood": 1.2, "straggler": 1.35}
"""The least multiple of the peer's requests on time."""
MOST_P99, MOST_FLOOD_MEAN = 1.3, 0.3
Rows = dict[str, dict[str, float]]


def conversations(options: argparse.Namespace, skip: int, count: int) -> list[Row]:
    lines = options.trace.read_text().splitlines()[skip:][:count]
    records = [json.loads(line) for line in lines]
    zero = records[0]["timestamp"]
    return [
        Row((r["timestamp"] - zero) / 1000, r["input_length"], r["output_length"], r["hash_ids"])
        for r in records
    ]


def short_prompts(path: Path, skip: int, count: int) -> list[Row]:
    """Played 10 times denser than recorded, as a fleet would see them."""
    with open(path, newline="") as file:
        records = list(csv.reader(file))[1:][skip:][:count]
    times = [datetime.fromisoformat(stamp[:26]).timestamp() for stamp, _, _ in records]
    return [
        Row(
            (times[n] - times[0]) / 10,
            int(size),
            int(output),
            [n * 100 + block for block in range(math.ceil(int(size) / BLOCK_TOKENS))],
        )
        for n, (_, size, output) in enumerate(records)
    ]


def scenario(name: str, options: argparse.Namespace) -> Scenario:
    def rate(rows: list[Row], load: float) -> float:
        tokens = sum(row.tokens for row in rows)
        return tokens / rows[-1].at / options.prefills / (load * options.load_factor)

    if name == "short":
        rows = short_prompts(options.short_trace, options.skip, 2 * options.requests)
        return Scenario(rows, rate(rows, 0.8))
    rows = conversations(options, options.skip, options.requests)
    if name == "busy":
        return Scenario(rows, rate(rows, 1.1))
    if name == "straggler":
        return Scenario(rows, rate(rows, 0.8), slow_from=rows[-1].at / 4)
    job = conversations(options, options.skip + options.requests, options.requests * 4 // 5)
    job = [replace(row, at=rows[-1].at * (0.1, 0.5)[n % 2]) for n, row in enumerate(job)]
    mixed = sorted(
        [(row, False) for row in rows] + [(row, True) for row in job], key=lambda p: p[0].at
    )
    flooding = frozenset(index for index, (_, floods) in enumerate(mixed) if floods)
    return Scenario([row for row, _ in mixed], rate(rows, 0.35), flooding)


async def play(command: str, case: Scenario, options: argparse.Namespace) -> dict[str, float]:
    fleet = Fleet(case, case.rows[-1].at / options.seconds)
    engines: list[Engine] = [
        Prefill(fleet, n == 0, options.cache_tokens) for n in range(options.prefills)
    ]
    engines += [Decode(fleet, n == 0) for n in range(options.decodes)]
    runners = [await engine.start() for engine in engines]
    ports = [runner.addresses[0][1] for runner in runners]
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    prefills, decodes = ports[: options.prefills], ports[options.prefills :]
    with contextlib.ExitStack() as stack:
        urls = [
            stack.enter_context(router(command, prefills, decodes))[0]
            for _ in range(options.replicas)
        ]
        async with aiohttp.ClientSession(connector=connector) as http:
            await asyncio.gather(*(until_it_serves(http, url) for url in urls))
            await asyncio.sleep(2)
            fleet.started, asks, dice = time.monotonic(), [], random.Random(0)
            for index, row in enumerate(case.rows):
                await asyncio.sleep(fleet.started + row.at / fleet.speedup - time.monotonic())
                tenant = "batch" if index in case.flooding else "steady"
                asks.append(asyncio.create_task(ask(http, dice.choice(urls), index, row, tenant)))
            outcomes = await asyncio.gather(*asks)
    for runner in runners:
        await runner.cleanup()
    return summary(case, outcomes, fleet.speedup)


def misses(name: str, ours: dict[str, float], peer: dict[str, float]) -> list[str]:
    """The targets of a scenario that were missed, in words."""
    least = ON_TIME_TARGETS[name]
    held = {
        "no error": not ours["errors"],
        f"at least {least} times as many on time": ours["on time %"] >= least * peer["on time %"],
        f"a p99 of at most {MOST_P99} times": ours["p99 TTFT s"] <= MOST_P99 * peer["p99 TTFT s"],
    }
    if name == "flood":
        most = MOST_FLOOD_MEAN * peer["mean TTFT s"]
        held[f"a mean of at most {MOST_FLOOD_MEAN} times"] = ours["mean TTFT s"] <= most
    return [f"{name} missed its target of {target}" for target, holds in held.items() if not holds]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="+", choices=[*ON_TIME_TARGETS, SWING])
    parser.add_argument(
        "--trace", type=Path, help="Mooncake's conversations, for busy, flood and straggler"
    )
    parser.add_argument("--short-trace", type=Path, help="Azure's conversations of 2023, for short")
    peers.add_router_flag(parser, default=(peers.OURS, PEER))
    parser.add_argument("--replicas", type=int, default=1, help="routers that share the fleet")
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=40, help="wall time for each run")
    parser.add_argument("--prefills", type=int, default=8)
    parser.add_argument("--decodes", type=int, default=4)
    parser.add_argument("--cache-tokens", type=int, default=1_000_000, help="for each prefill")
    parser.add_argument("--load-factor", type=float, default=1.0)
    swing.add_flags(parser)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    for name in options.scenarios:
        flag, path = (
            ("--short-trace", options.short_trace)
            if name == "short"
            else ("--trace", options.trace)
        )
        if path is None and name != SWING:
            parser.error(f"{name} needs {flag}")
    return options


def against_peers(name: str, options: argparse.Namespace) -> tuple[Rows, list[str]]:
    commands = peers.chosen(options)
    if commands.get(PEER) and not any(
        given.startswith(PEER + "=") for given in options.router or ()
    ):
        commands[PEER] += " --policy cache_aware"
    case = scenario(name, options)
    rows = {label: uvloop.run(play(command, case, options)) for label, command in commands.items()}
    is_judged = options.replicas == 1 and rows.keys() >= {peers.OURS, PEER}
    missed = misses(name, rows[peers.OURS], rows[PEER]) if is_judged else []
    return rows if options.json else with_ratios(rows, peers.OURS), missed


def main() -> int:
    options = parse_options()
    logging.getLogger("aiohttp.server").disabled = True  # peers probe every engine for gRPC
    raise_file_limit()
    results, missed = {}, []
    for name in options.scenarios:
        rows, more = swing.compare(options) if name == SWING else against_peers(name, options)
        labelled = {f"{name} {label}": row for label, row in rows.items()}
        if not options.json:
            print_table(labelled)
        results, missed = results | labelled, missed + more
    if options.json:
        print(json.dumps(results))
    for miss in missed:
        print(miss, file=sys.stderr)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
