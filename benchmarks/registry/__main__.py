"""Made-up workers send real heartbeats, each over its own connection, with a load that changes.

The yardstick is an aiohttp server that reads the same heartbeats and does nothing with them.
"""

import argparse
import asyncio
import collections
import contextlib
import io
import itertools
import json
import random
import statistics
import subprocess
import time

import aiohttp
import psutil
import uvloop

from bootstrap.records import Heartbeat, Identity, LinkStatus, Load, new_boot_id
from bootstrap.state.leases import all_ranks
from pdcore.processes import child_environment, python_command
from pdcore.serving import raise_file_limit
from testing.waiting import free_port, until

MARK = 987654321
"""Stands for the figures that change with each heartbeat."""


def heartbeat(number, port, ranks):
    """Nothing listens at its address, so a probe would find it dead."""
    url, role = f"http://127.0.0.1:{port}/{number}", ("prefill", "decode")[number % 2]
    names = {"version": "0", "model": "m", "model_path": "m"}
    beat = Heartbeat(
        worker=Identity(url=url, boot_id=new_boot_id(), role=role, tp_size=ranks, **names),
        node_rank=0,
        node_url=url,
        sequence=MARK,
        state="ready",
        ranks=[
            r.model_copy(update={"state": "ready", "plan": MARK}) for r in all_ranks(ranks, 1, 1)
        ],
        links=[LinkStatus(peer=f"peer-{n}:1", state="up") for n in range(8 * (number % 2))],
        load=Load(running=1, used_tokens=MARK, total_tokens=10**6),
    )
    return beat.worker.id, beat.model_dump_json().encode()


class Nodes(contextlib.AbstractAsyncContextManager):
    def __init__(self, port, beats):
        self.sent, self.longest, self._port = 0, 0.0, port
        self.tasks = {key: asyncio.create_task(self._beat(body)) for key, body in beats}

    async def _beat(self, template):
        await asyncio.sleep(random.random())
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        with contextlib.closing(writer):
            for sequence in itertools.count(1):
                body = template.replace(b"%d" % MARK, b"%d" % sequence)
                head = b"PUT /ranks HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
                started = time.monotonic()
                writer.write(head + body)
                reply = await reader.readuntil(b"}")
                self.sent += 1
                self.longest = max(self.longest, time.monotonic() - started)
                await asyncio.sleep(float(reply.rpartition(b":")[2][:-1]))

    async def __aexit__(self, *_):
        for task in self.tasks.values():
            task.cancel()
        await asyncio.wait(self.tasks.values())


@contextlib.contextmanager
def process(module, *words):
    command = python_command(module, *map(str, words))
    environment = child_environment({"PYTHONPATH": "."})
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as child:
        try:
            yield psutil.Process(child.pid)
        finally:
            child.kill()


async def get(http, port, path):
    with contextlib.suppress(aiohttp.ClientError):
        async with http.get(f"http://127.0.0.1:{port}{path}") as reply:
            return await reply.text()
    return ""


async def settled(http, port):
    return '"settled":true' in await get(http, port, "/status")


async def measure(nodes, processes, seconds):
    """Prints each process's costs, and gives the first one's CPU time for a heartbeat."""
    await asyncio.sleep(4)
    sent, before = nodes.sent, [sum(each.cpu_times()[:2]) for each in processes.values()]
    await asyncio.sleep(seconds)
    costs = []
    for (name, server), earlier in zip(processes.items(), before, strict=True):
        used, beats = sum(server.cpu_times()[:2]) - earlier, nodes.sent - sent
        costs.append(used / beats)
        print(
            f"{name:<10} {used / seconds:4.0%} of a core, {used / beats * 1e6:4.0f} µs a heartbeat "
            f"at {beats / seconds:.0f}/s, {server.memory_info().rss / 2**20:.0f} MiB"
        )
    return costs[0]


def costly_requests(nowhere):
    """The largest heartbeat that is accepted, bodies that are refused late, and the listings."""
    fields = json.loads(heartbeat(-1, nowhere, 256)[1])
    links = [{"peer": f"{n}:1", "state": "broken", "reason": "x" * 900} for n in range(4096)]
    bodies = [
        fields | {"links": links, "state": "starting"},
        fields | {"ranks": [[]] * 48_000},
        fields | {"ranks": [0] * 2_000_000},
    ]
    puts = [("PUT", "/ranks", json.dumps(body, separators=",:").encode()) for body in bodies]
    return [*puts, ("GET", "/status", None), ("GET", "/workers", None)]


async def flood(nodes, http, port, server, requests, seconds):
    """Four clients for each request send it again and again."""

    async def client(method, path, body):
        while time.monotonic() < end:
            data = body and io.BytesIO(body)
            async with http.request(method, f"http://127.0.0.1:{port}{path}", data=data) as reply:
                await reply.read()
                statuses[reply.status] += 1
            memory.append(server.memory_info().rss)

    nodes.longest, end = 0.0, time.monotonic() + seconds
    statuses, memory = collections.Counter(), []
    await asyncio.gather(*(client(*request) for request in requests * 4))
    print(
        f"under a flood, the slowest heartbeat took {nodes.longest:.2f} s, and the registry held "
        f"{max(memory) / 2**20:.0f} MiB; replies by status: {dict(statuses)}"
    )


async def time_kills(nodes, http, router):
    times = []
    for worker_id in list(nodes.tasks)[:10]:
        started = time.monotonic()
        nodes.tasks[worker_id].cancel()
        while '"state":"dead"' not in await get(http, router, f"/workers/{worker_id}"):
            assert time.monotonic() < started + 30, "a killed worker stayed in routing"
            await asyncio.sleep(0.01)
        times.append(time.monotonic() - started)
    print(f"a killed worker is out at the router after {statistics.median(times):.2f} s", end="")
    print(f" (median of 10, longest {max(times):.2f} s)")


async def main(workers, ranks, seconds):
    nowhere, bare, registry, router = (free_port() for _ in range(4))
    beats = [heartbeat(number, nowhere, ranks) for number in range(workers)]
    follows = ("--registry", f"127.0.0.1:{registry}")
    async with aiohttp.ClientSession() as http:
        with (
            process("pdgate", "bootstrap", "--port", registry) as ours,
            process("pdgate", "router", "--port", router, *follows) as follower,
        ):
            await until(lambda: settled(http, router))  # Until then it probes for itself.
            async with Nodes(registry, beats) as nodes:
                cost = await measure(nodes, {"registry": ours, "router": follower}, seconds)
                assert await get(http, router, "/incidents") == '{"incidents":[]}', "a false alarm"
                await time_kills(nodes, http, router)
                for path in "/status", "/workers", "/metrics":
                    started, size = time.monotonic(), len(await get(http, registry, path))
                    print(
                        f"GET {path:<9}{time.monotonic() - started:.3f} s, {size / 2**20:.1f} MiB"
                    )
                await flood(nodes, http, registry, ours, costly_requests(nowhere), seconds)
                incidents = json.loads(await get(http, registry, "/incidents"))["incidents"]
                dead = [each for each in incidents if not each["worker"].endswith("/-1")]
                print(f"{len(dead) - 10} live workers were found dead")
        interval = 1.0 if workers > 200 else 0.5
        with process("benchmarks.registry.yardstick", bare, interval) as server:
            await until(lambda: get(http, bare, "/"))
            async with Nodes(bare, beats) as nodes:
                least = await measure(nodes, {"yardstick": server}, seconds)
    print(f"the registry costs {cost / least:.1f} times the yardstick")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=10)
    raise_file_limit()
    uvloop.run(main(**vars(parser.parse_args())))
