"""Real services on loopback, and a client that notes when each token arrives."""

import asyncio
import contextlib
import json
import os
import random
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from pdcore.processes import child_environment, python_command
from testing.waiting import free_port

NAME = "bench"
CORES = sorted(os.sched_getaffinity(0))
_random = random.Random(0)


def fresh_prompt(length):
    """Token ids that share no prefix with an earlier prompt, so that no cache helps."""
    return [_random.randrange(100, 20_000) for _ in range(length)]


def print_table(head, rows):
    for cells in (head, ["---"] * len(head), *rows):
        print("| " + " | ".join(cells) + " |", flush=True)


@dataclass
class Timing:
    """When a request was sent, and when each of its events arrived."""

    sent: float
    arrivals: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    usage: dict | None = None

    @property
    def first_token(self):
        return self.arrivals[0] - self.sent


async def complete(session, url, prompt, max_tokens, timing=None):
    """Stream a greedy answer of exactly that length. Pass a `timing` to watch it grow."""
    timing = timing or Timing(time.perf_counter())
    body = {"model": NAME, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    async with session.post(f"{url}/v1/completions", json=body) as reply:
        assert reply.status == 200, await reply.text()
        async for line in reply.content:
            if line.startswith(b"data: {"):
                event = json.loads(line[5:])
                assert "error" not in event, event
                timing.usage = event.get("usage") or timing.usage
                for choice in event["choices"]:
                    timing.arrivals.append(time.perf_counter())
                    timing.tokens += choice.get("token_ids") or []
    assert timing.usage["completion_tokens"] == max_tokens, timing.usage
    return timing


class Services(contextlib.AsyncExitStack):
    """Starts processes, and kills them when the block ends."""

    async def __aenter__(self):
        await super().__aenter__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.pids = {}
        connector = aiohttp.TCPConnector(force_close=True)  # Not every peer has keep-alive.
        session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(600))
        self.session = await self.enter_async_context(session)
        return self

    async def start(self, command, ready, cores=CORES, variables=None):
        """Gives the URL once the route `ready` answers 200."""
        port = free_port()
        log, url = self.folder / f"{port}.log", f"http://127.0.0.1:{port}"
        process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            stdout=self.enter_context(log.open("wb")),
            stderr=subprocess.STDOUT,
            env=child_environment(variables),
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        self.pids[url] = process.pid
        self.callback(process.wait)
        self.callback(process.kill)
        await self.answers(url + ready, lambda: process.poll() is None or log.read_text())
        for line in log.read_text().splitlines():  # such as a fall-back from the fast path
            if "WARNING" in line:
                print(line)
        return url

    async def answers(self, url, alive=lambda: True):
        async with asyncio.timeout(900):
            while True:
                assert (state := alive()) is True, state
                with contextlib.suppress(aiohttp.ClientError):
                    async with self.session.get(url) as reply:
                        if reply.status == 200:
                            return
                await asyncio.sleep(0.1)

    async def worker(self, model, dtype, *flags, device="cpu", cores=CORES):
        flags += ("--model-path", model, "--served-model-name", NAME, "--threads", len(cores))
        flags += ("--dtype", dtype, "--device", device)
        flags += ("--disaggregation-bootstrap-port", free_port())
        return await self.start([*python_command("pdgate", "worker"), *flags], "/ready", cores)

    async def routed(self, model, dtype, roles, *flags):
        """A router's URL. Its workers each have their own equal share of the cores."""
        url = await self.start(python_command("pdgate", "router"), "/liveness")
        share = max(1, len(CORES) // 2)
        await asyncio.gather(
            *(
                self.worker(
                    *(model, dtype, "--disaggregation-mode", role, "--registry", url, *flags),
                    cores=cores,
                )
                for role, cores in zip(roles, (CORES[:share], CORES[-share:]), strict=False)
            )
        )
        async with asyncio.timeout(60):
            while await self._ready_workers(url) < len(roles):
                await asyncio.sleep(0.1)
        return url

    async def _ready_workers(self, url):
        async with self.session.get(f"{url}/workers") as reply:
            return sum(worker["state"] == "ready" for worker in (await reply.json())["workers"])
