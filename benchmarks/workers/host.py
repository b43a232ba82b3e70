"""How long a GPU would idle while the host works: with overlap, without it, and in the release.

The leader and the rank's host code are real, and stream over HTTP. The device is `stand_in.py`.
The contenders take turns, and each figure is the median of the rounds. A missed target exits 1.
"""

import argparse
import asyncio
import contextlib
import json
import shutil
import statistics
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
from tokenizers import Tokenizer

from benchmarks.workers import stand_in
from benchmarks.workers.harness import CORES, NAME, Services, fresh_prompt, print_table
from testing import release
from testing.models import DEFAULT_MODEL, tiny_model
from testing.waiting import until
from workers.checkpoint import open_checkpoint

PROMPT_TOKENS, LONGEST, WARM_UP_EVENTS = 1000, 4096, 10
LEAST_DELIVERED = 0.95
"""Streams must get this share of a full batch for each step, or a busy device proves nothing."""
OVERLAP, SERIAL, RELEASE = "Overlap", "No overlap", "Release"
SAMPLED = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    most_idle: float | None
    fields: dict = field(default_factory=dict)
    released: bool = True
    """Whether the release can serve it."""


CASES = [
    Case("256, greedy", 256, 0.10),
    Case("256, top-k and top-p", 256, 0.10, SAMPLED),
    Case("256, all three penalties", 256, 0.10, SAMPLED | PENALTIES),
    Case("1, greedy", 1, 0.05),
    Case("16, with a grammar", 16, None, {"regex": "[ -~]*"}, released=False),
]


@dataclass(frozen=True)
class Result:
    idle: float
    delivered: float
    leader_ms: float
    """The CPU time of the leader's process for each step."""


class Counter(asyncio.Protocol):
    """Counts a stream's events. A full HTTP client would take a core from the worker."""

    events, closed, start = 0, False, b""

    def data_received(self, data):
        self.start = self.start or data
        self.events += data.count(b"data: {")

    def connection_lost(self, error):
        self.closed = True


@dataclass(frozen=True)
class Worker:
    url: str
    steps: Path
    process: psutil.Process

    async def stream(self, fields):
        body = {"model": NAME, "prompt": fresh_prompt(PROMPT_TOKENS), "temperature": 0}
        body |= {"max_tokens": LONGEST - PROMPT_TOKENS - 1, "stream": True} | fields
        data, address = json.dumps(body), urlsplit(self.url)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        loop = asyncio.get_running_loop()
        transport, counter = await loop.create_connection(Counter, address.hostname, address.port)
        transport.write((head + data).encode())
        return transport, counter

    async def measure(self, case, seconds):
        with contextlib.ExitStack() as stack:
            streams = await asyncio.gather(*(self.stream(case.fields) for _ in range(case.batch)))
            counters = [counter for _, counter in streams]
            for transport, _ in streams:
                stack.callback(transport.abort)

            def all_stream():
                ended = [counter.start for counter in counters if counter.closed]
                assert not ended, ended[0]
                return all(counter.events >= WARM_UP_EVENTS for counter in counters)

            def totals():
                cpu_s = sum(self.process.cpu_times()[:2])
                return np.array([time.monotonic(), cpu_s, sum(c.events for c in counters)])

            await until(all_stream, "every stream to run")
            before = totals()
            await asyncio.sleep(seconds)
            after = totals()
            assert all_stream()
        await asyncio.sleep(0.5)  # The worker ends the requests before the next one is timed.
        booked = np.loadtxt(self.steps, ndmin=2)
        busy = np.diff(booked.clip(before[0], after[0])).ravel()
        steps = (busy / np.diff(booked).ravel()).sum()
        wall_s, cpu_s, events = after - before
        return Result(1 - busy.sum() / wall_s, events / steps / case.batch, 1e3 * cpu_s / steps)


def write_model(parent):
    """A real tokenizer, and the least model that fits it. Its answers are this file's prose."""
    source = open_checkpoint(DEFAULT_MODEL).folder
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    shape = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": LONGEST}
    tiny = tiny_model(num_hidden_layers=1, num_key_value_heads=1, **shape)
    folder = shutil.copytree(tiny, parent / "model")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    text = " ".join(__doc__.split() * 20)
    (folder / stand_in.TOKENS_FILE).write_text(json.dumps(tokenizer.encode(text).ids))
    return folder


async def start(services, model, name):
    steps = services.folder / f"{name}.steps"
    command = [sys.executable, "-P", stand_in.__file__, "--model-path", model, "--device", "cuda"]
    command += ["--served-model-name", NAME, "--dtype", "float32", "--threads", 1]
    command += ["--max-total-tokens", 256 * LONGEST // 2, "--chunked-prefill-size", 16384]
    command += ["--disable-overlap-schedule"] * (name == SERIAL)
    variables = {stand_in.STEPS_VARIABLE: str(steps)}
    if name == RELEASE:
        variables["PYTHONPATH"] = str(release.source())
    url = await services.start(command, "/ready", variables=variables)
    return Worker(url, steps, psutil.Process(services.pids[url]))


def report(results, names):
    """Print the tables, and return the targets that were missed."""

    def median(case, name, what):
        return statistics.median(getattr(result, what) for result in results[case.name, name])

    def cells(case, what, form):
        return [
            format(median(case, name, what), form) if (case.name, name) in results else ""
            for name in names
        ]

    targets = [f"{case.most_idle:.0%}" if case.most_idle else "" for case in CASES]
    idle = [[c.name, t, *cells(c, "idle", ".1%")] for c, t in zip(CASES, targets, strict=True)]
    print_table(["The device idles, at batch", "Target", *names], idle)
    print()
    cpu = [[case.name, *cells(case, "leader_ms", ".1f")] for case in CASES]
    print_table(["The leader's CPU for a step, ms", *names], cpu)
    missed = []
    for case in CASES:
        if case.most_idle and median(case, OVERLAP, "idle") > case.most_idle:
            missed.append(f"At batch {case.name}, the device idles for over {case.most_idle:.0%}.")
        if (share := median(case, OVERLAP, "delivered")) < LEAST_DELIVERED:
            missed.append(f"At batch {case.name}, streams got only {share:.0%} of full batches.")
    return missed


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="the length of one timing")
    parser.add_argument("--only-overlap", action="store_true", help="skip the comparisons")
    options, results = parser.parse_args(), {}
    names = [OVERLAP] if options.only_overlap else [OVERLAP, SERIAL, RELEASE]
    small, large = (f"{1e3 * s:g} ms" for s in (stand_in.SMALL_STEP_S, stand_in.LARGE_STEP_S))
    print(f"{len(CORES)} cores. A step takes {small} up to batch {stand_in.SMALL_BATCH}", end=", ")
    print(f"and {large} above it.")
    async with Services() as services:
        model = write_model(services.folder)
        workers = await asyncio.gather(*(start(services, model, name) for name in names))
        for case in CASES * options.rounds:
            for name, worker in zip(names, workers, strict=True):
                if case.released or name != RELEASE:
                    result = await worker.measure(case, options.seconds)
                    results.setdefault((case.name, name), []).append(result)
    return "\n".join(report(results, names)) or None


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
