"""Whether a router's cost holds with many open streams, many workers and a long run.

It uses the engines and the load of `overhead`, and compares each case with the small one.
"""

import argparse
import asyncio
import os

import uvloop

from benchmarks.routers.harness import print_table
from benchmarks.routers.overhead import Engine, running, session
from pdcore.serving import raise_file_limit
from testing import peers

CLIENTS, EACH = 32, 300
LONG_RUN = 10


async def request_cost(load):
    return {"us/request": await load.cpu_us(CLIENTS, EACH, 1024), "RSS MiB": load.rss_mib()}


async def with_open_streams(load, count):
    """The streams have had a token, and then stay silent, so that only their number counts."""
    Engine.parked = []
    streams = []
    for _ in range(count):
        streams.append(asyncio.create_task(load.ask(1024, stream=True)))
        while len(streams) - len(Engine.parked) > 100:
            if done := next((stream for stream in streams if stream.done()), None):
                raise RuntimeError(f"a stream ended early: {done.exception()}")
            await asyncio.sleep(0.01)
    async with asyncio.timeout(30):
        while len(Engine.parked) < count:
            await asyncio.sleep(0.01)
    parked, Engine.parked = Engine.parked, None
    cost = await request_cost(load)
    for engine in parked:
        engine.finish_parked()
    await asyncio.gather(*streams)
    return cost


async def measure(command, options):
    cores = options.cores
    rows = {}
    async with session() as http:
        async with running(command, cores[0], http) as load:
            rows["small"] = await request_cost(load)
            for part in range(1, LONG_RUN + 1):
                cost = await request_cost(load)
                if part in (LONG_RUN // 2, LONG_RUN):
                    rows[f"{part}x longer"] = cost
        async with running(command, cores[0], http) as load:
            rows[f"{options.streams} streams"] = await with_open_streams(load, options.streams)
        async with running(command, cores[0], http, options.workers // 2) as load:
            await load.all_ready(options.workers)
            await request_cost(load)
            rows[f"{options.workers} workers"] = await request_cost(load)
    small = rows["small"]["us/request"]
    return {name: row | {"CPU / small": row["us/request"] / small} for name, row in rows.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    peers.add_router_flag(parser, default=[peers.OURS])
    parser.add_argument("--streams", type=int, default=5000)
    parser.add_argument("--workers", type=int, default=1000)
    options = parser.parse_args()
    raise_file_limit()
    options.cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {options.cores[-1]})
    for name, command in peers.chosen(options).items():
        print(name)
        print_table(uvloop.run(measure(command, options)))


if __name__ == "__main__":
    main()
