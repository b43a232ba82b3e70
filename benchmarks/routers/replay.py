"""How well a PD router places prompts: time to first token on a public production trace.

The router is real; the engines are models. Each prefill engine serves one prompt at a time,
takes time in proportion to the tokens missing from its own LRU prefix cache, and publishes no
cache events. Decode sends the first token when its room is delivered. The engines' speed is set
so that they would be `--load` busy with no cache at all. The trace is played faster than life
and times are reported in the trace's own seconds. The row `pooled` is not a router: it is one
queue and one cache shared by all engines, a reference for what placement could reach.
"""

import argparse
import asyncio
import contextlib
import hashlib
import heapq
import json
import logging
import statistics
import time
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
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
from testing import peers

BLOCK_TOKENS, CHARS_PER_TOKEN = 512, 4
SECONDS_PER_OUTPUT_TOKEN = 0.02


@dataclass(frozen=True)
class Row:
    at: float
    tokens: int
    output: int
    blocks: list[int]

    def prompt(self) -> str:
        words = (hashlib.md5(b"%d" % block).hexdigest()[:15] + " " for block in self.blocks)
        text = "".join(word * (BLOCK_TOKENS * CHARS_PER_TOKEN // 16) for word in words)
        return text[: self.tokens * CHARS_PER_TOKEN]


class Cache:
    """An LRU prefix cache that evicts the tail of a prompt before its head."""

    def __init__(self, tokens: int) -> None:
        self.capacity = tokens // BLOCK_TOKENS
        self.blocks: OrderedDict[int, None] = OrderedDict()

    def missing_tokens(self, row: Row) -> int:
        known = (n for n, block in enumerate(row.blocks) if block not in self.blocks)
        hits = next(known, len(row.blocks))
        for block in reversed(row.blocks):
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        while len(self.blocks) > self.capacity:
            self.blocks.popitem(last=False)
        return max(1, row.tokens - hits * BLOCK_TOKENS)


class Cluster:
    """The model engines behind one router, and what they computed."""

    def __init__(self, rows: list[Row], rate: float, speedup: float) -> None:
        self.rows, self.rate, self.speedup = rows, rate, speedup
        self.rooms: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self.computed: dict[int, int] = {}

    async def start(self, role: str, cache: Cache) -> web.AppRunner:
        free_at = 0.0

        async def handle(request: web.Request) -> web.StreamResponse:
            nonlocal free_at
            if request.path != "/v1/completions":
                body = description(request.path, role)
                status = 404 if body is None else 200
                return web.Response(body=body, status=status, content_type="application/json")
            ask = json.loads(await request.read())
            index, room = int(ask["user"]), self.rooms[ask["bootstrap_room"]]
            if index < 0:
                return await self.stream(request, 0)
            if role == "decode":
                await room.wait()
                return await self.stream(request, self.rows[index].output)
            self.computed[index] = cache.missing_tokens(self.rows[index])
            work = self.computed[index] / self.rate / self.speedup
            free_at = max(free_at, time.monotonic()) + work
            await asyncio.sleep(free_at - time.monotonic())
            room.set()
            return await self.stream(request, 0)

        app = web.Application(client_max_size=2**24)
        app.router.add_route("*", "/{path:.*}", handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    async def stream(self, request: web.Request, output: int) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            await response.write(b"data: %s\n\n" % completion(" tok", None))
            await asyncio.sleep(output * SECONDS_PER_OUTPUT_TOKEN / self.speedup)
            last = completion(" tok", "length", usage=USAGE)
            await response.write(b"data: %s\n\ndata: [DONE]\n\n" % last)
        return response


async def first_token(http: aiohttp.ClientSession, url: str, index: int, prompt: str) -> float:
    body = {"model": MODEL, "prompt": prompt, "stream": True, "user": str(index)}
    start = time.monotonic()
    async with http.post(url + "/v1/completions", json=body) as response:
        first = await response.content.readuntil(b" tok")
        waited = time.monotonic() - start
        if response.status != 200 or b"[DONE]" not in await response.read():
            raise RuntimeError(f"wrong answer ({response.status}): {first[:200]!r}")
    return waited


def summary(rows: list[Row], waits: list[float], computed: int) -> dict[str, float]:
    return {
        "mean TTFT s": statistics.fmean(waits),
        "p50 TTFT s": statistics.median(waits),
        "p99 TTFT s": statistics.quantiles(waits, n=100)[-1],
        "cache hit %": 100 * (1 - computed / sum(row.tokens for row in rows)),
    }


def pooled(rows: list[Row], rate: float, options: argparse.Namespace) -> dict[str, float]:
    cache, free_at = Cache(options.cache_tokens * options.prefills), [0.0] * options.prefills
    waits, computed = [], 0
    for row in rows:
        computed += (missing := cache.missing_tokens(row))
        done = max(free_at[0], row.at) + missing / rate
        heapq.heapreplace(free_at, done)
        waits.append(done - row.at)
    return summary(rows, waits, computed)


async def replay(
    command: str, rows: list[Row], rate: float, options: argparse.Namespace
) -> dict[str, float]:
    speedup = rows[-1].at / options.seconds
    cluster = Cluster(rows, rate, speedup)
    roles = ["prefill"] * options.prefills + ["decode"] * 4
    runners = [await cluster.start(role, Cache(options.cache_tokens)) for role in roles]
    ports = [runner.addresses[0][1] for runner in runners]
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    with router(command, ports[: options.prefills], ports[options.prefills :]) as (url, _):
        async with aiohttp.ClientSession(connector=connector) as http:
            for _ in range(150):
                with contextlib.suppress(aiohttp.ClientError, RuntimeError):
                    await first_token(http, url, -1, "ready?")
                    break
                await asyncio.sleep(0.2)
            await asyncio.sleep(2)
            start, asks = time.monotonic(), []
            for index, row in enumerate(rows):
                await asyncio.sleep(start + row.at / speedup - time.monotonic())
                asks.append(asyncio.create_task(first_token(http, url, index, row.prompt())))
            waits = [wait * speedup for wait in await asyncio.gather(*asks)]
    for runner in runners:
        await runner.cleanup()
    if len(cluster.computed) != len(rows):
        raise RuntimeError("requests skipped the prefill engines")
    return summary(rows, waits, sum(cluster.computed.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path, help="a trace in Mooncake's JSON Lines format")
    peers.add_router_flag(parser)
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=40, help="wall time for each router")
    parser.add_argument("--prefills", type=int, default=8)
    parser.add_argument("--cache-tokens", type=int, default=1_000_000, help="for each engine")
    parser.add_argument("--load", type=float, default=0.9)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    logging.getLogger("aiohttp.server").disabled = True  # peers probe every engine for gRPC
    lines = options.trace.read_text().splitlines()[options.skip :][: options.requests]
    records = [json.loads(line) for line in lines]
    zero = records[0]["timestamp"]
    rows = [
        Row((r["timestamp"] - zero) / 1000, r["input_length"], r["output_length"], r["hash_ids"])
        for r in records
    ]
    rate = sum(row.tokens for row in rows) / rows[-1].at / options.prefills / options.load
    results = {"pooled": pooled(rows, rate, options)}
    for name, command in peers.chosen(options).items():
        results[name] = uvloop.run(replay(command, rows, rate, options))
    if options.json:
        print(json.dumps(results))
    else:
        print_table(with_ratios(results, peers.OURS))


if __name__ == "__main__":
    main()
