"""How soon a lost rank or node is out of routing, with default settings; and no false alarms."""

import argparse
import asyncio
import os
import signal
import subprocess
import sys
import time

import aiohttp

from benchmarks.promises.running import run_with_cluster
from testing.traffic import Traffic

TARGETS_S = {signal.SIGKILL: 1.0, signal.SIGSTOP: 5.0}
VICTIMS = ("the leader's rank", "a follower's rank", "the leader's node", "a follower's node")


async def seconds_to_leave_routing(cluster, worker, pid, number):
    async with aiohttp.ClientSession() as http:
        started = time.perf_counter()
        os.kill(pid, number)
        while time.perf_counter() - started < 60:
            async with http.get(f"{cluster.router.url}/workers/{worker.id}") as reply:
                if (await reply.json())["state"] not in ("ready", "suspect"):
                    break
            await asyncio.sleep(0.005)
    return time.perf_counter() - started


async def measure(cluster, worker, victim, number):
    await cluster.ready(worker.restart())
    pids = [*await worker.rank_pids(), *(node.pid for node in worker.nodes)]
    return await seconds_to_leave_routing(cluster, worker, pids[victim], number)


async def stay_calm_while_busy(cluster, seconds):
    before = len(await cluster.incidents())
    count = 4 * os.cpu_count()
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        async with Traffic(cluster, clients=16).running() as traffic:
            await asyncio.sleep(seconds)
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    alarms = len(await cluster.incidents()) - before
    moved = await cluster.router.metric("pdgate_router_retries_total")
    print(
        f"Beside {count} spinning processes for {seconds} s: {traffic.answered} answers,", end=" "
    )
    print(f"{alarms} incidents, {moved:.0f} retries")
    return not (alarms or moved)


async def run(cluster, options):
    cluster.add_router()
    cluster.add_worker("prefill", tp=2, nnodes=2)
    worker = cluster.add_worker("decode", tp=2, nnodes=2)
    single = cluster.add_worker("decode")
    await cluster.ready()
    held = await stay_calm_while_busy(cluster, options.busy_seconds)
    print(f"Seconds until the router has a worker out of routing; the worst of {options.repeats}")
    cases = [(worker, index, name) for index, name in enumerate(VICTIMS)]
    for subject, victim, name in [*cases, (single, 1, "a worker's only node")]:
        worst = {
            number: max(
                [await measure(cluster, subject, victim, number) for _ in range(options.repeats)]
            )
            for number in TARGETS_S
        }
        print(
            f"  {name:<22}killed {worst[signal.SIGKILL]:.2f}   frozen {worst[signal.SIGSTOP]:.2f}"
        )
        held &= all(worst[number] <= target for number, target in TARGETS_S.items())
    if not held:
        sys.exit("A target was missed: 1 s for a kill, 5 s for a freeze, and no false alarm")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--busy-seconds", type=int, default=30)
    options = parser.parse_args()
    run_with_cluster(lambda cluster: run(cluster, options))
