"""The cluster that the faults strike."""

import asyncio
import contextlib
from collections import defaultdict
from statistics import median

import psutil

from testing.chaos.cases import TEMPLATE
from testing.chaos.clients import tenants_file
from testing.chaos.wires import LogReader
from testing.waiting import until


class Stage:
    """A registry, a router on two processes, and five workers.

    Two workers are `steady`. No fault ends them, so there is always a spare, and their memory can
    be followed through the whole run. The other three are `exposed` to every fault.
    """

    def __init__(self, cluster, host=None):
        self.cluster, folder, enter = cluster, cluster.folder, host and host.enter
        self.config = folder / "router.yaml"
        self.config.write_text(tenants_file())
        (template := folder / "template.jinja").write_text(TEMPLATE)
        self.logs = [LogReader(folder / f"stderr-{number}", enter) for number in range(3)]
        self.registry = cluster.add_registry(prepare=enter)
        flags = "--config", self.config, "--processes", 2, "--access-log"
        self.router = cluster.add_router(*flags, prepare=self.logs[0].prepare)

        def add(role, prepare=enter, **layout):
            flags = ["--max-total-tokens", 4096, "--handoff-piece-tokens", 128]
            flags += ["--chat-template", template, "--tool-call-parser", "hermes"]
            return cluster.add_worker(role, *flags, prepare=prepare, **layout)

        self.steady = [add("prefill", self.logs[1].prepare), add("decode", self.logs[2].prepare)]
        self.exposed = [add("prefill", tp=2, nnodes=2), add("decode", pp=2, nnodes=2)]
        self.exposed += [add("auto", tp=2)]
        self._followed = {"router": self.router} | {w.role: w.leader for w in self.steady}
        for reader, service in zip(self.logs, self._followed.values(), strict=True):
            reader.copy_to(service.log_path)
        self._sizes = defaultdict(list)

    async def recover(self, worker):
        """Restart it if it has ended, as Kubernetes would, and see it hand off again."""
        if worker.leader.status is not None:
            worker.restart()
        await self.cluster.ready(worker)
        before = await worker.metric("pdgate_kv_handoffs_total")

        async def has_handed_off():
            await asyncio.sleep(0.2)
            return await worker.metric("pdgate_kv_handoffs_total") > before

        await until(has_handed_off, f"{worker.url} to hand off again", timeout=120)

    async def follow_memory(self):
        """Note the resident size of each process that no fault ends, until cancelled."""
        while True:
            for name, service in self._followed.items():
                main = psutil.Process(service.pid)
                for number, process in enumerate([main, *main.children()]):
                    label = f"{name}'s child {number}" if number else name
                    with contextlib.suppress(psutil.NoSuchProcess):
                        self._sizes[label].append(process.memory_info().rss / 2**20)
            await asyncio.sleep(1)

    def memory(self):
        """For each process, its median size in MiB in each quarter of the run."""
        return {
            label: [
                median(sizes[n * len(sizes) // 4 : (n + 1) * len(sizes) // 4]) for n in range(4)
            ]
            for label, sizes in self._sizes.items()
            if len(sizes) >= 4
        }

    def close(self):
        for reader in self.logs:
            reader.close()
