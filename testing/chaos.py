"""One fault after another in a real cluster under traffic, judged from outside.

Clients never retry. Every answer must equal transformers', hand-offs must go on after each
fault, and pages and memory must be back at their baseline at the end.
"""

import asyncio
import ctypes
import os
import random
import signal
import socket
import time
from collections import Counter

import psutil

from testing.cluster import is_running
from testing.traffic import Traffic
from testing.waiting import until

MEMORY_SLACK = 1.15
_PIDFD_GETFD = 438


def sever(pid, fd):
    """Shut a TCP connection of one of our own processes down, as a reset on the way would."""
    handle = os.pidfd_open(pid)
    copy = ctypes.CDLL(None, use_errno=True).syscall(_PIDFD_GETFD, handle, fd, 0)
    os.close(handle)
    if copy < 0:
        raise OSError(ctypes.get_errno(), "cannot reach into the process to cut its link")
    with socket.socket(fileno=copy) as connection:
        connection.shutdown(socket.SHUT_RDWR)


def connections(pids):
    found = [(pid, c) for pid in pids for c in psutil.Process(pid).net_connections("tcp")]
    return [(pid, c) for pid, c in found if c.status == psutil.CONN_ESTABLISHED]


class Chaos:
    """Each fault is a method, which returns once the fault has had its effect."""

    FAULTS = (
        *("kill_rank", "freeze_rank", "kill_node", "freeze_node", "drain_by_signal"),
        *("drain_by_request", "cut_control_link", "cut_kv_link", "restart_registry"),
    )

    def __init__(self, cluster, seed):
        self.cluster, self.rng = cluster, random.Random(seed)
        self.registry = cluster.add_registry()
        cluster.add_router()
        small = ("--max-total-tokens", 4096, "--handoff-piece-tokens", 32)
        self.prefills = [
            cluster.add_worker("prefill", *small, tp=2, nnodes=2),
            cluster.add_worker("prefill", *small),
        ]
        self.decodes = [
            cluster.add_worker("decode", *small, pp=2, nnodes=2),
            cluster.add_worker("decode", *small, tp=2),
        ]

    async def kill_rank(self, worker, number=signal.SIGKILL):
        pids = await worker.rank_pids()
        os.kill(pids[rank := self.rng.randrange(len(pids))], number)
        assert [await node.exited() for node in worker.nodes] == [1] * len(worker.nodes)
        assert not any(map(is_running, pids))
        newest = (await self.cluster.incidents())[0]
        assert (newest["worker"], newest["cause"]["rank"]) == (worker.url, rank), newest

    async def freeze_rank(self, worker):
        await self.kill_rank(worker, signal.SIGSTOP)

    async def kill_node(self, worker):
        self.rng.choice(worker.nodes).signal(signal.SIGKILL)
        for node in worker.nodes:
            await node.exited()

    async def freeze_node(self, worker):
        (node := self.rng.choice(worker.nodes)).signal(signal.SIGSTOP)
        await self.cluster.listed(worker, "dead")
        node.signal(signal.SIGCONT)
        for node in worker.nodes if len(worker.nodes) > 1 else ():  # a lone node carries on
            await node.exited()

    async def drain_by_signal(self, worker):
        self.rng.choice(worker.nodes).signal(signal.SIGTERM)
        assert [await node.exited() for node in worker.nodes] == [0] * len(worker.nodes)

    async def drain_by_request(self, worker):
        (await self.cluster.router.post(f"/workers/{worker.id}/drain")).raise_for_status()
        assert [await node.exited() for node in worker.nodes] == [0] * len(worker.nodes)

    async def cut_control_link(self, _):
        ports = [prefill.bootstrap_port for prefill in self.prefills]
        leaders = [decode.leader.pid for decode in self.decodes]
        await self._cut([(pid, c) for pid, c in connections(leaders) if c.raddr.port in ports])

    async def cut_kv_link(self, _):
        senders, receivers = [
            connections([pid for worker in side for pid in await worker.rank_pids()])
            for side in (self.prefills, self.decodes)
        ]
        ends = {(c.raddr, c.laddr) for _, c in senders}
        await self._cut([(pid, c) for pid, c in receivers if (c.laddr, c.raddr) in ends])

    async def _cut(self, candidates):
        async def broken():
            return sum([await d.metric("pdgate_kv_links_broken_total") for d in self.decodes])

        async def noticed():
            return await broken() > before

        before, (pid, connection) = await broken(), self.rng.choice(candidates)
        sever(pid, connection.fd)
        await until(noticed, "the cut to be noticed")

    async def restart_registry(self, _):
        self.registry.kill()
        await self.registry.start().answers()

    async def recover(self):
        """Restart what has ended, as Kubernetes would, and see each worker hand off again."""
        for worker in self.cluster.workers:
            if worker.leader.status is not None:
                worker.restart()
        await self.cluster.ready()
        counts = [await w.metric("pdgate_kv_handoff_bytes_total") for w in self.cluster.workers]
        for worker, count in zip(self.cluster.workers, counts, strict=True):

            async def moved_more(worker=worker, count=count):
                return await worker.metric("pdgate_kv_handoff_bytes_total") > count

            await until(moved_more, f"{worker.url} to hand off again")

    async def memory(self):
        """Resident bytes: of the router, and of each worker with its ranks."""
        groups = {"router": [self.cluster.router.pid]}
        for number, worker in enumerate(self.cluster.workers):
            pids = [*await worker.rank_pids(), *(node.pid for node in worker.nodes)]
            groups[f"{worker.role} {number % 2 + 1}"] = pids
        return {k: sum(psutil.Process(p).memory_info().rss for p in v) for k, v in groups.items()}

    def schedule(self, count):
        rounds = -(-count // len(self.FAULTS))
        shuffled = (self.rng.sample(self.FAULTS, len(self.FAULTS)) for _ in range(rounds))
        return [fault for round_ in shuffled for fault in round_][:count]


async def run(cluster, count, seed):
    chaos, started = Chaos(cluster, seed), time.monotonic()
    await cluster.ready()
    faults = chaos.schedule(count)
    async with Traffic(cluster, clients=6, max_tokens=24).running() as traffic:
        await chaos.recover()
        await traffic.goes_on(100)
        baseline = await chaos.memory()
        for number, fault in enumerate(faults, 1):
            worker = chaos.rng.choice(cluster.workers)
            print(
                f"{number:>4} {fault.replace('_', ' '):<18}{traffic.answered:>7} answers",
                flush=True,
            )
            await getattr(chaos, fault)(worker)
            await chaos.recover()
            await traffic.goes_on()
    await asyncio.gather(*(worker.at_rest() for worker in cluster.workers))
    growth = {name: size / baseline[name] for name, size in (await chaos.memory()).items()}
    counts = {
        name: round(await cluster.router.metric(f"pdgate_router_{name}_total"))
        for name in ("retries", "resumes", "fallbacks")
    }
    print(f"{count} faults in {time.monotonic() - started:.0f} s: {dict(Counter(faults))}")
    print(f"{traffic.answered} answers, all equal to the reference; no client error; {counts}")
    print(
        "Pages in use: 0. Memory against its baseline:", {k: round(v, 2) for k, v in growth.items()}
    )
    assert max(growth.values()) <= MEMORY_SLACK, growth
    return counts
