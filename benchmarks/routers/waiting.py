"""A router's CPU for a request while 10,000 requests wait, against SMG's with none waiting.

The engines are those of `overhead`, but a prefill here takes time, in batches of a few prompts. So
a router that binds late holds nearly every request. Each client sends its next request when its
last has ended, which keeps their number steady. The peer would pass all of them on, with two
connections each, so it is measured with few clients, which is its best case.
The exit status is 1 unless pdgate held most of the requests and still used less CPU for each.
"""

import argparse
import asyncio
import os
import re
import sys
import time
from collections import defaultdict
from typing import ClassVar

import aiohttp
import uvloop

from benchmarks.routers.harness import print_table, with_ratios
from benchmarks.routers.overhead import Engine, group_usage, running
from pdcore.serving import raise_file_limit
from testing import peers

PEER, FEW = "smg", 32
BATCH, BATCH_S = 8, 0.02
ROOM = re.compile(rb'"bootstrap_room":\s*(\d+)')


class PacedEngine(Engine):
    """A prefill answers BATCH prompts every BATCH_S, and a decode answers after its prefill."""

    queues: ClassVar = defaultdict(list)
    rooms: ClassVar = {}
    """The leg of each room that was ready first."""

    def data_received(self, data):
        if found := ROOM.search(self.buffer + data):
            self.room = found[1]
        super().data_received(data)

    def generate(self, stream):
        if self.role == "decode":
            self.meet()
            return
        queue = self.queues[self.transport.get_extra_info("sockname")]
        queue.append(self)
        if len(queue) == 1:
            asyncio.get_running_loop().call_later(BATCH_S, self.end_batch, queue)

    def meet(self):
        if (other := self.rooms.pop(self.room, None)) is None:
            self.rooms[self.room] = self
            return
        for leg in sorted((self, other), key=lambda leg: leg.role == "decode"):
            if not leg.transport.is_closing():
                Engine.generate(leg, stream=False)

    def end_batch(self, queue):
        for engine in queue[:BATCH]:
            engine.meet()
        del queue[:BATCH]
        if queue:
            asyncio.get_running_loop().call_later(BATCH_S, self.end_batch, queue)


async def held_requests(load):
    async with load.http.get(load.root + "/metrics") as response:
        found = re.search(r"^pdgate_router_requests_held\S* (\S+)", await response.text(), re.M)
    return float(found[1]) if found else 0.0


async def cost(load, clients, seconds):
    """Measured once every client has connected, so that it leaves out the cost of accepting."""
    started = 0

    async def client():
        nonlocal started
        while True:
            started += 1
            await load.ask(1024)

    async with asyncio.TaskGroup() as group:
        tasks = []
        while len(tasks) < clients:
            tasks += [group.create_task(client()) for _ in range(min(200, clients - len(tasks)))]
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)
        cpu_s, count, began = group_usage(load.group)[0], started, time.monotonic()
        await asyncio.sleep(seconds)
        cpu_s, count = group_usage(load.group)[0] - cpu_s, started - count
        row = {"us/request": cpu_s / count * 1e6, "requests/s": count / (time.monotonic() - began)}
        row |= {"held": await held_requests(load), "RSS MiB": load.rss_mib()}
        for task in tasks:
            task.cancel()
    return row


async def measure(options):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[-1]})
    rows = {}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        async with running(peers.command(PEER), cores[0], http, engine=PacedEngine) as load:
            rows[f"{PEER}, {FEW}"] = await cost(load, FEW, options.seconds)
        async with running(peers.command(peers.OURS), cores[0], http, engine=PacedEngine) as load:
            rows[f"{FEW} clients"] = await cost(load, FEW, options.seconds)
            rows["waiting"] = await cost(load, options.clients, options.seconds)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=10_200)
    parser.add_argument("--seconds", type=float, default=10, help="for each measurement")
    options = parser.parse_args()
    raise_file_limit()
    rows = uvloop.run(measure(options))
    print_table(with_ratios(rows, "waiting"))
    ours, peer = rows["waiting"], rows[f"{PEER}, {FEW}"]
    return int(ours["held"] < 0.9 * options.clients or ours["us/request"] >= peer["us/request"])


if __name__ == "__main__":
    sys.exit(main())
