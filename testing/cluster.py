"""Real clusters for tests: a router, and workers on a tiny model with forked ranks.

with Cluster(tmp_path) as cluster:          # or the `cluster` fixture
    cluster.add_router()
    prefill, decode = cluster.add_worker("prefill"), cluster.add_worker("decode", tp=2)
    await cluster.ready()
    answer = await cluster.complete("Hello", max_tokens=8)
"""

import asyncio
import contextlib
import json
import random
from dataclasses import dataclass, field
from functools import partial

import aiohttp
import httpx
import psutil

from pdcore.addresses import Endpoint, join_host_port
from testing import ranks
from testing.models import tiny_model
from testing.processes import Services
from testing.waiting import free_port, until

MODEL_NAME = "tiny"


@dataclass
class Answer:
    """A streamed completion, as far as it has come."""

    status: int = 0
    headers: dict = field(default_factory=dict)
    tokens: list = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    usage: dict | None = None
    error: dict | None = None
    done: bool = False
    """It ended with [DONE], or with an error in place of a stream."""

    def add(self, data):
        assert not self.done, f"{data} came after the end"
        if data == b"[DONE]":
            self.done = True
            return
        event = json.loads(data)
        self.error = event.get("error") or self.error
        self.usage = event.get("usage") or self.usage
        for choice in event.get("choices", ()):
            self.tokens += choice.get("token_ids") or []
            self.text += choice.get("text") or ""
            self.finish_reason = choice.get("finish_reason") or self.finish_reason


async def complete(url, prompt, max_tokens=8, answer=None, headers=None, **fields):
    """Stream a greedy completion that ignores EOS. Pass an `answer` to watch it grow."""
    answer = Answer() if answer is None else answer
    body = {"model": MODEL_NAME, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=200)) as session,
        session.post(f"{url}/v1/completions", json=body | fields, headers=headers) as reply,
    ):
        answer.status, answer.headers = reply.status, reply.headers
        if reply.status != 200:
            answer.add(await reply.read())
            answer.done = True
            return answer
        async for line in reply.content:
            if line.startswith(b"data:"):
                answer.add(line[5:].strip())
    return answer


async def hand_off(prefill, decode, prompt, max_tokens=8, answer=None, **fields):
    """Send both legs, with no router and so no recovery. Gives the prefill's and the decode's."""
    fields = prefill.room() | fields
    return await asyncio.gather(
        complete(prefill.url, prompt, max_tokens, **fields),
        complete(decode.url, prompt, max_tokens, answer, **fields),
    )


class Worker:
    """One model instance. `nodes` are its `pdgate worker` processes."""

    def __init__(self, folder, role, nodes, bootstrap_port):
        self.folder, self.role, self.nodes, self.bootstrap_port = (
            folder,
            role,
            nodes,
            bootstrap_port,
        )
        self.leader, self.url = nodes[0], nodes[0].url
        self.id = Endpoint.parse(self.url).worker_id

    def start(self):
        for node in self.nodes:
            node.start()
        return self

    def kill(self):
        for node in self.nodes:
            node.kill()

    def restart(self):
        self.kill()
        return self.start()

    async def ready(self):
        for node in self.nodes:
            await node.answers("/ready")
        return self

    def room(self):
        """The fields that make a request one leg of a hand-off from this prefill."""
        address = {"bootstrap_host": self.leader.host, "bootstrap_port": self.bootstrap_port}
        return address | {"bootstrap_room": random.getrandbits(62) + 1}

    async def metric(self, name, **labels):
        return await self.leader.metric(name, **labels)

    async def account(self):
        """The leader's heartbeat."""
        return (await self.leader.get("/server_info")).json()["pdgate"]

    async def rank_pids(self):
        return [rank["pid"] for rank in (await self.leader.get("/health")).json()["ranks"]]

    async def arm(self, rank, fault, at="layer"):
        """Plant a fault (see `ranks.arm`), and give the rank's pid."""
        pid = (await self.rank_pids())[rank]
        ranks.arm(self.folder, pid, fault, at)
        return pid

    def disarm(self, pid):
        ranks.disarm(self.folder, pid)

    async def hit(self, pid):
        await until(lambda: ranks.was_hit(self.folder, pid), "the rank to reach its fault")

    async def at_rest(self):
        """Wait until it holds nothing for any request."""
        names = ("kv_pages_in_use", "kv_rooms", "engine_running", "engine_waiting")

        async def holds_nothing():
            return not any([await self.metric(f"pdgate_{name}") for name in names])

        await until(holds_nothing, f"{self.url} to hold nothing")


class Cluster(Services):
    """Workers added after a router or a registry send it their heartbeats."""

    def __init__(self, folder, model=None, host="127.0.0.1"):
        super().__init__(folder)
        self.model, self.host = model or tiny_model(), host
        self.router, self.registries, self.workers = None, [], []

    def add_registry(self, *flags, **options):
        self.registries.append(self.start("bootstrap", *flags, **{"host": self.host} | options))
        return self.registries[-1]

    def add_router(self, *flags, **options):
        flags = (*_each("--registry", self.registries), *flags)
        self.router = self.start("router", *flags, **{"host": self.host} | options)
        return self.router

    def add_worker(self, role, *flags, tp=1, pp=1, nnodes=1, start=True, register=True, **options):
        """`role` is prefill, decode, auto or null. `flags` override the defaults here.

        Options: `env`, `prepare`, and for each node, `hosts` and `prepares`.
        """
        hosts = options.pop("hosts", [self.host] * nnodes)
        prepares = options.pop("prepares", [options.pop("prepare", None)] * nnodes)
        loopback = "::1" if ":" in self.host else "127.0.0.1"
        bootstrap_port = free_port(loopback)
        common = ["--model-path", self.model, "--served-model-name", MODEL_NAME, "--threads", 1]
        common += ["--device", "cpu", "--dtype", "float32", "--disaggregation-mode", role]
        common += ["--disaggregation-bootstrap-port", bootstrap_port]
        common += ["--tp-size", tp, "--pp-size", pp, "--nnodes", nnodes]
        common += ["--dist-init-addr", join_host_port(hosts[0], free_port(loopback))]
        if register:
            common += _each("--registry", self.registries or filter(None, [self.router]))
        nodes = [
            self.make(
                *("worker", *common, "--node-rank", node_rank, *flags),
                host=host,
                prepare=partial(ranks.fork_ranks, self.folder, prepare),
                **options,
            )
            for node_rank, (host, prepare) in enumerate(zip(hosts, prepares, strict=True))
        ]
        worker = Worker(self.folder, role, nodes, bootstrap_port)
        self.workers.append(worker)
        return worker.start() if start else worker

    async def ready(self, *workers, headers=None):
        """Wait until these workers, or all, are ready, and the router knows their present start."""
        for worker in workers or self.workers:
            await worker.ready()
        for worker in (workers or self.workers) if self.router else ():
            await self.listed(worker, "ready", await worker.rank_pids(), headers)

    async def listed(self, worker, state, pids=None, headers=None):
        """Wait until the router, or else the first registry, lists a worker in this state."""

        async def check():
            with contextlib.suppress(httpx.TransportError):
                source = self.router or self.registries[0]
                assert source.status is None, f"{source.url} exited:\n{source.log[-3000:]}"
                reply = await source.get(f"/workers/{worker.id}", headers=headers)
                entry = reply.json() if reply.status_code == 200 else {"state": None}
                if entry["state"] == state and pids in (None, [r["pid"] for r in entry["ranks"]]):
                    return entry
            return None

        return await until(check, f"{worker.url} to be listed as {state}")

    async def incidents(self):
        return (await self.router.get("/incidents")).json()["incidents"]

    async def complete(self, prompt, max_tokens=8, **options):
        """Through the router."""
        return await complete(self.router.url, prompt, max_tokens, **options)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def prompts(count, length=40, seed=0):
    """Prompts of token ids for a tiny model, of about that length, that share no prefix."""
    rng = random.Random(seed)
    sizes = [rng.randint(length // 2 + 1, length + length // 2) for _ in range(count)]
    return [[rng.randrange(3, 320) for _ in range(size)] for size in sizes]


def _each(flag, services):
    return [word for service in services for word in (flag, service.url)]
