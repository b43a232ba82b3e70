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

The exit status is 1 if pdgate misses a target against SMG. Targets apply to one router.
"""

import argparse
import asyncio
import contextlib
import csv
import json
import logging
import math
import random
import statistics
import sys
import time
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

from benchmarks.routers.harness import (
    MODEL,
    USAGE,
    completion,
    description,
    print_table,
    router,
    with_ratios,
)
from benchmarks.routers.replay import BLOCK_TOKENS, Cache, Row
from pdcore.serving import raise_file_limit
from testing import peers

PEER = "smg"
ON_TIME_TARGETS = {"busy": 1.7, "short": 1.03, "flood": 1.2, "straggler": 1.35}
"""The least multiple of the peer's requests on time."""
MOST_P99, MOST_FLOOD_MEAN = 1.3, 0.3
BATCH_TOKENS = 8192
BATCH_COST_TOKENS = 384
STEP_S, TOKENS_PER_EVENT, SLOWDOWN = 0.02, 16, 6
TOKEN_LIMIT_S = 0.05
TENANT_HEADERS = ("x-smg-tenant-id", "x-llm-d-inference-fairness-id")


@dataclass(frozen=True)
class Scenario:
    rows: list[Row]
    rate: float
    """A healthy prefill's tokens a second."""
    flooding: frozenset[int] = frozenset()
    slow_from: float = math.inf


@dataclass(frozen=True)
class Outcome:
    first_token_s: float
    token_s: float
    failed: bool = False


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


class Fleet:
    """What the model engines share: the clock, and the rooms in which legs meet."""

    def __init__(self, case: Scenario, speedup: float) -> None:
        self.case, self.speedup, self.started = case, speedup, math.inf
        self.rooms: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)

    def seconds(self, trace_seconds: float, straggles: bool) -> float:
        slow = straggles and (time.monotonic() - self.started) * self.speedup > self.case.slow_from
        return trace_seconds * (SLOWDOWN if slow else 1) / self.speedup


class Engine:
    role = ""

    def __init__(self, fleet: Fleet, straggles: bool) -> None:
        self.fleet, self.straggles = fleet, straggles

    async def start(self) -> web.AppRunner:
        app = web.Application(client_max_size=2**24)
        app.router.add_route("*", "/{path:.*}", self.handle)
        runner = web.AppRunner(
            app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True
        )
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
        return runner

    async def handle(self, request: web.Request) -> web.StreamResponse:
        if request.path != "/v1/completions":
            body = description(request.path, self.role)
            status = 404 if body is None else 200
            return web.Response(body=body, status=status, content_type="application/json")
        ask = json.loads(await request.read())
        index = int(ask["user"])
        row = self.fleet.case.rows[index] if index >= 0 else Row(0, 1, 0, [])
        await self.first_token(row, self.fleet.rooms[ask["bootstrap_room"]])
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            await response.write(b"data: %s\n\n" % completion(" tok", None))
            await self.later_tokens(row, response)
            last = completion(" tok", "length", usage=USAGE)
            await response.write(b"data: %s\n\ndata: [DONE]\n\n" % last)
        return response

    async def first_token(self, row: Row, room: asyncio.Event) -> None:
        await room.wait()

    async def later_tokens(self, row: Row, response: web.StreamResponse) -> None:
        pass


class Prefill(Engine):
    role = "prefill"

    def __init__(self, fleet: Fleet, straggles: bool, cache_tokens: int) -> None:
        super().__init__(fleet, straggles)
        self.cache, self.queue = Cache(cache_tokens), deque()
        self.running: asyncio.Task[None] | None = None

    async def first_token(self, row: Row, room: asyncio.Event) -> None:
        self.queue.append(entry := [self.cache.missing_tokens(row), room])
        if self.running is None or self.running.done():
            self.running = asyncio.create_task(self.run_batches())
        try:
            await room.wait()
        finally:
            entry[0] = 0  # a leg that was closed is computed no further

    async def run_batches(self) -> None:
        due = time.monotonic()
        while self.queue:
            left, finished = BATCH_TOKENS, []
            while self.queue and left:
                taken = min(left, self.queue[0][0])
                left, self.queue[0][0] = left - taken, self.queue[0][0] - taken
                if not self.queue[0][0]:
                    finished.append(self.queue.popleft()[1])
            tokens = BATCH_COST_TOKENS + BATCH_TOKENS - left
            due += self.fleet.seconds(tokens / self.fleet.case.rate, self.straggles)
            await asyncio.sleep(due - time.monotonic())
            for room in finished:
                room.set()


class Decode(Engine):
    role, streams = "decode", 0

    async def later_tokens(self, row: Row, response: web.StreamResponse) -> None:
        due = time.monotonic()
        self.streams += 1
        try:
            for _ in range(row.output // TOKENS_PER_EVENT):
                step = STEP_S * (1 + self.streams / 256)
                due += self.fleet.seconds(TOKENS_PER_EVENT * step, self.straggles)
                await asyncio.sleep(due - time.monotonic())
                await response.write(b"data: %s\n\n" % completion(" tok", None))
        finally:
            self.streams -= 1


async def ask(http: aiohttp.ClientSession, url: str, index: int, row: Row, tenant: str) -> Outcome:
    body = {"model": MODEL, "prompt": row.prompt() or "ready?", "stream": True, "user": str(index)}
    body["max_tokens"] = max(1, row.output)
    headers, start = dict.fromkeys(TENANT_HEADERS, tenant), time.monotonic()
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with http.post(url + "/v1/completions", json=body, headers=headers) as response:
            await response.content.readuntil(b" tok")
            first = time.monotonic()
            rest = await response.read()
            if response.status == 200 and b'"length"' in rest and b'"error"' not in rest:
                return Outcome(first - start, (time.monotonic() - first) / max(row.output, 64))
    return Outcome(time.monotonic() - start, 0, failed=True)


def summary(case: Scenario, outcomes: list[Outcome], speedup: float) -> dict[str, float]:
    judged = [
        pair
        for n, pair in enumerate(zip(case.rows, outcomes, strict=True))
        if n not in case.flooding
    ]
    waits = [outcome.first_token_s * speedup for _, outcome in judged]
    on_time = sum(
        not outcome.failed
        and outcome.first_token_s * speedup <= 1 + 1.5 * row.tokens / case.rate
        and outcome.token_s * speedup <= TOKEN_LIMIT_S
        for row, outcome in judged
    )
    return {
        "on time %": 100 * on_time / len(judged),
        "mean TTFT s": statistics.fmean(waits),
        "p99 TTFT s": statistics.quantiles(waits, n=100)[-1],
        "errors": sum(outcome.failed for outcome in outcomes),
    }


async def until_it_serves(http: aiohttp.ClientSession, url: str) -> None:
    async with asyncio.timeout(60):
        while (await ask(http, url, -1, Row(0, 1, 0, []), "steady")).failed:
            await asyncio.sleep(0.2)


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
    parser.add_argument("scenarios", nargs="+", choices=list(ON_TIME_TARGETS))
    parser.add_argument("--trace", type=Path, help="Mooncake's conversations, for all but short")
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
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    for name in options.scenarios:
        flag, path = (
            ("--short-trace", options.short_trace)
            if name == "short"
            else ("--trace", options.trace)
        )
        if path is None:
            parser.error(f"{name} needs {flag}")
    return options


def main() -> int:
    options = parse_options()
    logging.getLogger("aiohttp.server").disabled = True  # peers probe every engine for gRPC
    raise_file_limit()
    commands = peers.chosen(options)
    if commands.get(PEER) and not any(
        given.startswith(PEER + "=") for given in options.router or ()
    ):
        commands[PEER] += " --policy cache_aware"
    results, missed = {}, []
    for name in options.scenarios:
        case = scenario(name, options)
        rows = {
            label: uvloop.run(play(command, case, options)) for label, command in commands.items()
        }
        if options.replicas == 1 and rows.keys() >= {peers.OURS, PEER}:
            missed += misses(name, rows[peers.OURS], rows[PEER])
        shown = rows if options.json else with_ratios(rows, peers.OURS)
        results |= {f"{name} {label}": row for label, row in shown.items()}
    if options.json:
        print(json.dumps(results))
    else:
        print_table(results)
    for miss in missed:
        print(miss, file=sys.stderr)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
