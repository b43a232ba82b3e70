"""What a PD router costs: CPU per request and per streamed token, and added latency.

Each router gets `--pd-disaggregation --prefill URL PORT --decode URL` for two prefill and
two decode engines that answer at once in SGLang's dialect. Routers run on one core, the
engines and the load on another. Routers take turns at each workload, and a ratio is the median
over the rounds, since a shared machine's speed drifts.
Every answer is checked, so a router cannot look cheap by dropping work.
"""

import argparse
import asyncio
import contextlib
import json
import operator
import os
import random
import statistics
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import ClassVar

import aiohttp
import uvloop

from benchmarks.routers.harness import (
    MODEL,
    USAGE,
    completion,
    description,
    print_table,
    router,
)
from testing import peers

TOKEN_GAP_S = 0.02
STREAMS, STREAM_TOKENS = 200, 150


def reply(body: bytes, status: bytes = b"200 OK") -> bytes:
    head = b"HTTP/1.1 %s\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % (status, len(body)) + body


def event(data: bytes) -> bytes:
    return b"%x\r\ndata: %s\n\n\r\n" % (len(data) + 8, data)


UNARY = reply(completion(" tok", "length", usage=USAGE))
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
TOKEN = event(completion(" tok", None))
STREAM_END = event(completion(" tok", "length")) + event(b"[DONE]") + b"0\r\n\r\n"


class Engine(asyncio.Protocol):
    """One connection to an engine that costs next to nothing."""

    served: ClassVar = {"prefill": 0, "decode": 0}
    at_once: ClassVar = 1
    """Events in one write: several under speculation, or for a router that has fallen behind."""
    parked: ClassVar[list["Engine"] | None] = None
    """While this is a list, a new stream stops after its first token and is put on it."""

    def __init__(self, role: str) -> None:
        self.role, self.buffer = role, b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport: asyncio.Transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        head, found, body = self.buffer.partition(b"\r\n\r\n")
        if not found:
            return
        length = head.lower().partition(b"content-length:")[2].split(b"\r", 1)[0]
        if len(body) < int(length or 0):
            return
        self.buffer = b""
        method, path = head.split(b" ", 2)[:2]
        if method == b"POST" and path == b"/v1/completions" and b"bootstrap_room" in body:
            self.generate(b'"stream":true' in body.replace(b'": ', b'":'))
        elif (answer := description(path.decode(), self.role)) is not None:
            self.transport.write(reply(answer))
        else:
            self.transport.write(reply(b"{}", b"404 Not Found"))

    def generate(self, stream: bool) -> None:
        self.served[self.role] += 1
        if not stream:
            self.transport.write(UNARY)
        elif self.role == "prefill":
            self.transport.write(STREAM_HEAD + STREAM_END)
        elif self.parked is not None:
            self.transport.write(STREAM_HEAD + TOKEN)
            self.parked.append(self)
        else:
            self.transport.write(STREAM_HEAD)
            delay = random.random() * TOKEN_GAP_S
            asyncio.get_running_loop().call_later(delay, self.tick, STREAM_TOKENS)

    def finish_parked(self) -> None:
        self.transport.write(TOKEN * (STREAM_TOKENS - 2) + STREAM_END)

    def tick(self, left: int) -> None:
        if self.transport.is_closing():
            return
        count = min(left, self.at_once)
        self.transport.write(TOKEN * (count - 1) + (TOKEN if left > count else STREAM_END))
        if left > count:
            asyncio.get_running_loop().call_later(TOKEN_GAP_S, self.tick, left - count)


def group_usage(group: int) -> tuple[float, float]:
    """CPU seconds and resident MiB of every process in a process group."""
    ticks = pages = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = stat.read_text().rpartition(")")[2].split()
            if int(fields[2]) == group:
                ticks += int(fields[11]) + int(fields[12])
                pages += int(fields[21])
    return ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE") / 2**20


class Load:
    """The workloads, against one running router."""

    def __init__(self, http: aiohttp.ClientSession, url: str, group: int) -> None:
        self.http, self.group = http, group
        self.root, self.url = url, url + "/v1/completions"

    def rss_mib(self) -> float:
        return group_usage(self.group)[1]

    async def all_ready(self, count: int) -> None:
        async with asyncio.timeout(120):
            while True:
                async with self.http.get(self.root + "/readiness") as response:
                    if (await response.json()).get("healthy_workers") == count:
                        return
                await asyncio.sleep(0.5)

    async def ask(self, size: int, stream: bool = False) -> None:
        shared = f"tenant {random.randrange(16)} rules. ".ljust(size // 2, "x")
        prompt = shared + random.randbytes(size // 4).hex()
        body = {"model": MODEL, "prompt": prompt, "max_tokens": STREAM_TOKENS, "stream": stream}
        async with self.http.post(self.url, json=body) as response:
            answer = await response.read()
        if response.status != 200 or answer.count(b" tok") != (STREAM_TOKENS if stream else 1):
            raise RuntimeError(f"wrong answer ({response.status}): {answer[:200]!r}")

    async def cpu_us(self, clients: int, each: int, size: int, stream: bool = False) -> float:
        async def client() -> None:
            for _ in range(each):
                await self.ask(size, stream)

        prefills, (before, _) = Engine.served["prefill"], group_usage(self.group)
        await asyncio.gather(*(client() for _ in range(clients)))
        await asyncio.sleep(0.05)
        if Engine.served["prefill"] - prefills < 0.99 * clients * each:
            raise RuntimeError("requests skipped the prefill engines")
        return (group_usage(self.group)[0] - before) / (clients * each) * 1e6

    async def latency_us(self) -> float:
        times = []
        for _ in range(200):
            start = time.perf_counter()
            await self.ask(1024)
            times.append(time.perf_counter() - start)
        return statistics.median(times) * 1e6

    async def token_us(self, at_once: int = 1) -> float:
        Engine.at_once = at_once
        return await self.cpu_us(STREAMS, at_once, 1024, stream=True) / STREAM_TOKENS


WORKLOADS = {
    "us/request 1KB": lambda load: load.cpu_us(32, 60, 1024),
    "us/request 32KB": lambda load: load.cpu_us(32, 30, 32 * 1024),
    "us/token": Load.token_us,
    "us/token, 8 a read": lambda load: load.token_us(8),
    "p50 us, 1 client": Load.latency_us,
    "RSS MiB": lambda load: asyncio.to_thread(load.rss_mib),
}


def session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=60),
    )


@contextlib.asynccontextmanager
async def running(
    command: str,
    core: int | None,
    http: aiohttp.ClientSession,
    pairs: int = 2,
    engine: type[Engine] = Engine,
) -> AsyncIterator[Load]:
    loop, ports = asyncio.get_running_loop(), []
    for role in ["prefill"] * pairs + ["decode"] * pairs:
        server = await loop.create_server(lambda r=role: engine(r), "127.0.0.1", 0, backlog=1024)
        ports.append(server.sockets[0].getsockname()[1])
    with router(command, ports[:pairs], ports[pairs:], core) as (url, group):
        load = Load(http, url, group)
        for _ in range(150):
            with contextlib.suppress(aiohttp.ClientError, RuntimeError):
                await load.ask(64)
                break
            await asyncio.sleep(0.2)
        await asyncio.sleep(1)
        await load.cpu_us(32, 5, 1024)
        yield load


async def measure(routers: dict[str, str], rounds: int) -> dict[str, dict[str, float]]:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[-1]})
    samples = {name: {key: [] for key in WORKLOADS} for name in routers}
    async with contextlib.AsyncExitStack() as stack:
        http = await stack.enter_async_context(session())
        loads = {
            name: await stack.enter_async_context(running(command, cores[0], http))
            for name, command in routers.items()
        }
        for _ in range(rounds):
            for key, workload in WORKLOADS.items():
                for name, load in loads.items():
                    samples[name][key].append(await workload(load))
    for name in [name for name in routers if name != peers.OURS and peers.OURS in routers]:
        samples[f"{peers.OURS} / {name}"] = {
            key: list(map(operator.truediv, ours, samples[name][key]))
            for key, ours in samples[peers.OURS].items()
        }
    return {
        name: {key: statistics.median(values) for key, values in row.items()}
        for name, row in samples.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    peers.add_router_flag(parser)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = uvloop.run(measure(peers.chosen(options), options.rounds))
    if options.json:
        print(json.dumps(results))
    else:
        print_table(results)


if __name__ == "__main__":
    main()
