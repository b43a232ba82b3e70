"""The engines that `goodput.py` models, a client of them, and how its requests are judged."""

import asyncio
import contextlib
import json
import math
import statistics
import time
from collections import defaultdict, deque
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from benchmarks.routers.harness import MODEL, USAGE, completion, description
from benchmarks.routers.replay import Cache, Row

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
