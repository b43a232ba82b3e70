"""What `--processes` costs, how much of that falls on the parent, and the rates that it allows.

The first table uses the workloads of `overhead`, with all of a router's processes on one core. The
parent is the only part that more cores do not multiply, so the second table derives ceilings from
its share. The third is measured, with every core free for the router, the engines and the load.
"""

import argparse
import asyncio
import contextlib
import json
import operator
import os
import re
import statistics
import time
from collections import defaultdict
from pathlib import Path

import psutil
import uvloop

from benchmarks.routers import overhead
from benchmarks.routers.harness import MODEL, print_table
from benchmarks.routers.overhead import Engine, group_usage, running, session
from testing import peers

ONE, SEVERAL = "1 process", "2 processes"
SHORT, LONG = 10, overhead.STREAM_TOKENS
"""The tokens of the streams whose start and end are measured, and of those whose tokens are."""
WINDOW_S = 2.0
ANSWER_TOKENS = 300
"""The length of the answers that the ceilings assume."""
FLOOD_TOKENS, FLOOD_CLIENTS = 1000, 64
CHUNK_HEAD = re.compile(rb"\r\n[0-9a-fA-F]+\r\n")


class Counted(Engine):
    tokens = 0

    def tick(self, left):
        Counted.tokens += 1
        super().tick(left)


def on_core_us(pid):
    """A process's CPU time, which /proc's stat gives too coarsely."""
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1000


async def request_us(load, clients, each, tokens=0):
    """The CPU for a request in all of a router's processes, and in its first one."""
    before, overhead.STREAM_TOKENS = on_core_us(load.group), tokens or LONG
    whole = await load.cpu_us(clients, each, 1024, stream=bool(tokens))
    return whole, (on_core_us(load.group) - before) / (clients * each)


async def window(load, after_s):
    """The CPU of all processes and of the first, and the tokens relayed, in a stretch of time."""
    pids = [load.group, *(child.pid for child in psutil.Process(load.group).children())]
    await asyncio.sleep(after_s)
    before, tokens = list(map(on_core_us, pids)), Counted.tokens
    await asyncio.sleep(WINDOW_S)
    used = list(map(operator.sub, map(on_core_us, pids), before))
    return sum(used), used[0], Counted.tokens - tokens


async def costs(load):
    """Mid-stream, no stream begins or ends. The parent's part is taken then, less its idle cost."""
    request, stream = await request_us(load, 32, 60), await request_us(load, 200, 4, SHORT)
    (long, _), (whole_us, busy_us, tokens), (_, idle_us, _) = await asyncio.gather(
        request_us(load, 200, 1, LONG), window(load, 0.7), window(load, 3.5)
    )
    return {
        "us/request": request[0],
        "parent us/request": request[1],
        "us/stream": stream[0],
        "parent us/stream": stream[1],
        "us/token": long / LONG,
        "us/token mid-stream": whole_us / tokens,
        "parent us/token": (busy_us - idle_us) / tokens,
    }


async def measure_costs(commands, rounds):
    cores, rows = sorted(os.sched_getaffinity(0)), defaultdict(list)
    os.sched_setaffinity(0, {cores[-1]})
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        http = await enter(session())
        loads = {
            name: await enter(running(commands[name], cores[0], http, engine=Counted))
            for name in (ONE, SEVERAL)
        }
        for _ in range(rounds):
            for name, load in loads.items():
                rows[name].append(await costs(load))
            one, several = rows[ONE][-1], rows[SEVERAL][-1]
            rows["ratio"].append({key: several[key] / one[key] for key in one})
    os.sched_setaffinity(0, cores)
    return {
        name: {key: statistics.median(row[key] for row in each) for key in each[0]}
        for name, each in rows.items()
    }


def ceilings(cost):
    """With one core for the parent, and an edge on each of the others."""
    per_token = (cost["us/token"] * LONG - cost["us/stream"]) / (LONG - SHORT)
    whole_stream = cost["us/stream"] + per_token * (ANSWER_TOKENS - SHORT)

    def rate(whole_us, parents_us, cores):
        return 1e6 / max(parents_us, (whole_us - parents_us) / (cores - 1))

    return {
        f"{cores} cores, derived": {
            "requests/s": rate(cost["us/request"], cost["parent us/request"], cores),
            "streams/s": (streams := rate(whole_stream, cost["parent us/stream"], cores)),
            "their tokens/s": streams * ANSWER_TOKENS,
        }
        for cores in (8, 32)
    }


class Flood(Engine):
    """A decode that writes an event to each of its streams in every turn of the loop."""

    def tick(self, left):
        if not self.transport.is_closing():
            self.transport.write(overhead.TOKEN if left > 1 else overhead.STREAM_END)
            if left > 1:
                asyncio.get_running_loop().call_soon(self.tick, left - 1)


async def ask_until(port, deadline, tokens):
    """A client that is much lighter than aiohttp's. Returns how many answers it got."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**22)
    answers, head = 0, "POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-type: application/json"
    while time.monotonic() < deadline:
        body = json.dumps({"model": MODEL, "prompt": os.urandom(512).hex(), "stream": tokens > 1})
        writer.write(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        headers = (await reader.readuntil(b"\r\n\r\n")).lower()
        length = headers.partition(b"content-length:")[2].partition(b"\r")[0]
        read = reader.readexactly(int(length)) if length else reader.readuntil(b"\r\n0\r\n\r\n")
        answer = await read  # a peer's chunks can end inside a token
        if answer.count(b" tok") != tokens and CHUNK_HEAD.sub(b"", answer).count(b" tok") != tokens:
            raise RuntimeError(f"wrong answer: {headers + answer[:200]!r}")
        answers += 1
        if b"connection: close" in headers:
            writer.close()
            reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**22)
    writer.close()
    return answers


async def highest_rates(command, seconds):
    rates, overhead.STREAM_TOKENS = {}, FLOOD_TOKENS
    async with session() as http, running(command, None, http, engine=Flood) as load:
        port = int(load.root.rpartition(":")[2])
        for unit, tokens in (("requests", 1), ("tokens", FLOOD_TOKENS)):
            began, (used, _) = time.monotonic(), group_usage(load.group)
            clients = (ask_until(port, began + seconds, tokens) for _ in range(FLOOD_CLIENTS))
            answers = sum(await asyncio.gather(*clients))
            took = time.monotonic() - began
            rates[f"{unit}/s"] = answers * tokens / took
            rates[f"cores for {unit}"] = (group_usage(load.group)[0] - used) / took
    return rates


async def measure(options):
    ours = peers.command(peers.OURS)
    commands = {ONE: ours, SEVERAL: f"{ours} --processes 2"} | peers.chosen(options)
    if options.rounds:
        table = await measure_costs(commands, options.rounds)
        print_table(table)
        print_table(ceilings(table[SEVERAL]))
    if options.seconds:
        print_table({n: await highest_rates(c, options.seconds) for n, c in commands.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    peers.add_router_flag(parser, default=tuple(peers.PEERS))
    parser.add_argument("--rounds", type=int, default=5, help="of the costs; 0 leaves them out")
    parser.add_argument("--seconds", type=float, default=3, help="for each rate; 0 for none")
    uvloop.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
