"""The faults. Each is a method that strikes one victim, and returns once it has had its effect."""

import asyncio
import contextlib
import os
import signal
from collections import Counter

import psutil

from testing.chaos.clients import tenants_file
from testing.chaos.wires import connections_between, sever
from testing.cluster import is_running
from testing.waiting import until

CRASHES = ("kill_rank", "freeze_rank", "kill_node", "freeze_node")
LOSSES = ("lose_port", "lose_control_link", "lose_kv_link", "lose_registry")
"""These need a `LossyHost`."""
VICTIMS = {
    **dict.fromkeys((*CRASHES, "drain_by_signal", "drain_by_request", "change_role"), "exposed"),
    **dict.fromkeys(("cut_control_link", "cut_kv_link", *LOSSES[:3]), "exposed"),
    "slow_rank": "workers",
    "restart_registry": "registry",
    "lose_registry": "registry",
    "reload_router": "router",
    "stall_log_reader": "logs",
}
"""Each fault, with those that it may strike."""
LOSS_S, SLOW_S, STALL_S = 6.0, 2.0, 2.0
"""A loss outlasts every timeout that should notice it."""


class Faults:
    def __init__(self, stage, rng, host):
        self._stage, self._cluster, self._rng, self._host = stage, stage.cluster, rng, host
        self.crashes = Counter()
        """How many have "begun" and how many have "ended"."""

    async def strike(self, name, victim, clients):
        self._clients = clients
        self.crashes["begun"] += name in CRASHES
        await getattr(self, name)(victim)
        if victim in self._cluster.workers:
            await self._stage.recover(victim)
        self.crashes["ended"] += name in CRASHES

    # Processes

    async def kill_rank(self, worker, number=signal.SIGKILL):
        pids = await worker.rank_pids()
        os.kill(pids[rank := self._rng.randrange(len(pids))], number)
        await self._exits(worker, 1)
        assert not any(map(is_running, pids))
        for node in worker.nodes:
            assert f"worker {worker.url}: rank {rank} " in node.log.splitlines()[-1], node.log_path

    async def freeze_rank(self, worker):
        await self.kill_rank(worker, signal.SIGSTOP)

    async def kill_node(self, worker):
        self._rng.choice(worker.nodes).signal(signal.SIGKILL)
        for node in worker.nodes:
            await node.exited()

    async def freeze_node(self, worker):
        (node := self._rng.choice(worker.nodes)).signal(signal.SIGSTOP)

        async def is_out():
            """A registry that restarts meanwhile never hears of it, so it may be left unlisted."""
            reply = await self._stage.router.get(f"/workers/{worker.id}")
            return reply.status_code == 404 or reply.json()["state"] == "dead"

        await until(is_out, f"{worker.url} to be out of routing")
        node.signal(signal.SIGCONT)
        for node in worker.nodes if len(worker.nodes) > 1 else ():  # A lone node carries on.
            await node.exited()

    async def slow_rank(self, worker):
        pid = await worker.arm(0, "slow:0.01")
        await worker.hit(pid)
        await self._lasts(SLOW_S)
        worker.disarm(pid)

    async def restart_registry(self, registry):
        registry.kill()
        await self._clients.go_on()
        await registry.start().answers()

    # Operators

    async def drain_by_signal(self, worker):
        self._rng.choice(worker.nodes).signal(signal.SIGTERM)
        await self._exits(worker, 0)

    async def drain_by_request(self, worker):
        await self._operate(f"/workers/{worker.id}/drain")
        await self._exits(worker, 0)

    async def change_role(self, worker):
        before = await worker.account()
        role = "decode" if before["worker"]["role"] == "prefill" else "prefill"
        await self._operate(f"/workers/{worker.id}/role", {"role": role})

        async def has_changed():
            return (await worker.account())["worker"]["role"] == role

        await until(has_changed, f"{worker.url} to become a {role}")

    async def reload_router(self, router):
        """A file with a mistake comes first, and must leave the last good one in force."""
        weight = self._rng.uniform(1, 4)
        for text, result in (("tenants: [", "rejected"), (tenants_file(weight), "applied")):
            before = await router.metric("pdgate_config_reloads_total", result=result)
            (draft := self._stage.config.with_suffix(".draft")).write_text(text)
            draft.replace(self._stage.config)
            router.signal(signal.SIGHUP)

            async def has_read(result=result, before=before):
                return await router.metric("pdgate_config_reloads_total", result=result) > before

            await until(has_read, f"the router's file to be {result}")
            await self._clients.go_on()

    async def stall_log_reader(self, reader):
        with reader.stalled():
            await self._lasts(STALL_S)

    # The network

    async def cut_control_link(self, worker, of_ranks=False):
        async def is_cut():
            pid, connection = await self._link(worker, of_ranks)
            with contextlib.suppress(OSError):  # Another fault may just have closed it.
                sever(pid, connection.fd)
                return True
            return False

        await until(is_cut, f"a link of {worker.url} to be cut")

    async def cut_kv_link(self, worker):
        await self.cut_control_link(worker, of_ranks=True)

    async def lose_control_link(self, worker, of_ranks=False):
        _, connection = await self._link(worker, of_ranks)
        with self._host.losing(connection.laddr.port, connection.raddr.port):
            await self._lasts(LOSS_S)

    async def lose_kv_link(self, worker):
        await self.lose_control_link(worker, of_ranks=True)

    async def lose_port(self, worker):
        await self.lose_registry(worker.leader)

    async def lose_registry(self, service):
        with self._host.losing(service.port):
            await self._lasts(LOSS_S)

    async def _link(self, worker, of_ranks):
        """A connection between this worker and another: of their leaders, or of their ranks."""

        def pids(each):
            if not of_ranks:
                return [each.leader.pid]
            with contextlib.suppress(psutil.NoSuchProcess):
                return [rank.pid for n in each.nodes for rank in psutil.Process(n.pid).children()]
            return []

        def links():
            others = [pid for w in self._cluster.workers if w is not worker for pid in pids(w)]
            return connections_between(pids(worker), others)

        return self._rng.choice(await until(links, f"{worker.url} to have a link"))

    async def _lasts(self, seconds):
        """Keep a fault up for so long, and until clients have been served in spite of it."""
        await asyncio.sleep(seconds)
        await self._clients.go_on()

    async def _exits(self, worker, status):
        assert [await node.exited() for node in worker.nodes] == [status] * len(worker.nodes)

    async def _operate(self, path, body=None):
        """Ask until it is accepted, since another fault may have taken the registry away."""

        async def is_accepted():
            return (await self._stage.router.post(path, body)).is_success

        await until(is_accepted, f"{path} to be accepted")
