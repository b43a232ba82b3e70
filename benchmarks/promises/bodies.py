"""The costliest bodies that we can build at each stated limit, beside another client's streams.

Each body goes to a router in front of a real prefill and decode, and then straight to a worker.
Every service runs under a cap on its memory. A case fails if a worker is suspected, a stream
pauses for too long, or a service takes too much memory.
"""

import argparse
import asyncio
import gzip
import io
import json
import re
import resource
import sys
import time
from itertools import pairwise
from pathlib import Path

import aiohttp
import psutil
from tabulate import tabulate

from benchmarks.promises.running import run_with_cluster
from testing.cluster import MODEL_NAME
from testing.models import tiny_model
from testing.waiting import until

MIB = 2**20
FULL = 64 * MIB - 4096
LONGEST_PAUSE_S = 1.0
PATIENCE_S = 8.0
"""A valid body may take hours to answer, so its client hangs up after this long."""
MEMORY_MULTIPLE, MEMORY_BASE = 8, 200 * MIB
MEMORY_CAP = 2 * 2**30
"""Each service may map this much more than it had at the start."""
TEXT, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
USER = b'{"role":"user","content":"a"}'


def times(entry, count):
    return b",".join([entry] * count)


def keys(count):
    return b",".join(b'"%d":0' % number for number in range(count))


def agent_turns(size):
    turn = b'{"role":"user","content":"%b"}' % (b"some words\\n " * 150)
    return times(turn, size // len(turn))


def shared_options():
    return b'"text":[%b],"sampling_params":{%b}' % (times(b'"a"', 256), keys(2**18 - 9))


# The bodies at a limit are just inside it, since those cost the most.
CASES = {
    "ten times a chat": (CHAT, lambda: b'"messages":[%b]' % agent_turns(MIB // 2)),
    "ten times an agent's turn": (RESPONSES, lambda: b'"input":[%b]' % agent_turns(5 * MIB)),
    "one string": (TEXT, lambda: b'"prompt":"%b"' % ("🙂".encode() + b"a" * FULL)),
    "backslashes": (TEXT, lambda: b'"prompt":"%b"' % (b"\\\\" * (FULL // 2))),
    "escaped emoji": (TEXT, lambda: b'"prompt":"%b\\ud83c"' % (b"\\ud83d\\ude42" * (FULL // 12))),
    "white space": (TEXT, lambda: b'"prompt":[%b1]' % (b" " * FULL)),
    "empty prompts": (TEXT, lambda: b'"prompt":[%b]' % times(b'""', FULL // 3)),
    "token ids": (TEXT, lambda: b'"prompt":[%b]' % times(b"7", FULL // 2)),
    "top-level fields": (TEXT, lambda: keys(5_000_000)),
    "inner fields": (TEXT, lambda: b'"prompt":"a","x":{%b}' % keys(2**22 - 9)),
    "brackets": (TEXT, lambda: b'"prompt":"a","x":[%b]' % times(b"[]", 2**20 - 9)),
    "media markers": (CHAT, lambda: b'"messages":[%b]' % times(b'";base64,"', FULL // 11)),
    "wrong entries": (CHAT, lambda: b'"messages":[%b]' % times(b"1", 2_000_000)),
    "strings in a worker": (CHAT, lambda: b'"messages":[%b]' % times(b'"ab"', 2**19 - 20)),
    "128 long samples": (TEXT, lambda: b'"n":128,"prompt":[%b]' % times(b"7", 1_000_000)),
    "256 long prompts": (TEXT, lambda: b'"prompt":[%b]' % times(b'"%b"' % (b"1" * 32_000), 256)),
    "shared options": (GENERATE, shared_options),
    "Responses' items": (RESPONSES, lambda: b'"input":[%b]' % times(USER, 2**14 - 1)),
    "Responses' text": (RESPONSES, lambda: b'"input":"%b"' % (b"\\n" * (FULL // 2))),
    "Messages' text": (MESSAGES, lambda: b'"max_tokens":1,"messages":[%b]' % agent_turns(31 * MIB)),
    "eight at once": (TEXT, lambda: b'"prompt":[%b]' % times(b'""', FULL // 3)),
    "compressed": (TEXT, lambda: b'"prompt":"%b"' % (b"a" * FULL)),
}


async def stream_beside(http, url, arrivals):
    """Another client's stream. It lasts until it is cancelled, and notes when events arrive."""
    body = {"prompt": [5, 6, 7], "max_tokens": 30_000, "ignore_eos": True, "stream": True}
    async with http.post(url + TEXT, json=body) as reply:
        async for piece in reply.content.iter_any():
            assert b'"error"' not in piece, piece
            arrivals.append(time.monotonic())


def memory_of(service, field):
    status = Path(f"/proc/{service.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024


async def send(http, url, data, headers):
    try:
        async with (
            asyncio.timeout(PATIENCE_S),
            http.post(url, data=io.BytesIO(data), headers=headers) as reply,
        ):
            await reply.read()
            return reply.status
    except TimeoutError:
        return "running"


async def try_case(cluster, http, name, server):
    path, fields = CASES[name]
    data = await asyncio.to_thread(lambda: b'{"model":"%b",%b}' % (MODEL_NAME.encode(), fields()))
    copies, size, headers = 8 if name == "eight at once" else 1, len(data), {}
    if name == "compressed":
        data, headers = (
            await asyncio.to_thread(gzip.compress, data, 1),
            {"Content-Encoding": "gzip"},
        )
    for service in cluster.all:
        Path(f"/proc/{service.pid}/clear_refs").write_text("5")  # this resets the peak
    before = [memory_of(service, "VmRSS") for service in cluster.all]
    arrivals = []
    async with asyncio.TaskGroup() as group:
        streaming = group.create_task(stream_beside(http, cluster.router.url, arrivals))
        await until(lambda: arrivals, "the other client's first token")
        sending = (send(http, server.url + path, data, headers) for _ in range(copies))
        status, *_ = await asyncio.gather(*sending)
        ended = time.monotonic()
        await until(lambda: arrivals[-1] > ended + 0.1, "the other client's stream to go on")
        streaming.cancel()
    pause = max(later - earlier for earlier, later in pairwise(arrivals))
    grown = [memory_of(s, "VmHWM") - base for s, base in zip(cluster.all, before, strict=True)]
    holds = pause <= LONGEST_PAUSE_S and max(grown) <= MEMORY_MULTIPLE * size * copies + MEMORY_BASE
    holds &= status == "running" or status < 500
    holds &= not re.search(r"\b(suspect|dead)\b", cluster.router.log)
    to = "router" if server is cluster.router else "worker"
    return [name, to, size / MIB, status, pause, grown[0] / MIB, max(grown[1:]) / MIB, holds]


async def run(cluster, names, rows):
    cluster.model = tiny_model(max_position_embeddings=32_768)
    cluster.add_router()
    _, decode = cluster.add_worker("prefill"), cluster.add_worker("decode")
    await cluster.ready()
    for service in cluster.all:
        cap = memory_of(service, "VmSize") + MEMORY_CAP
        psutil.Process(service.pid).rlimit(resource.RLIMIT_AS, (cap, cap))
    async with aiohttp.ClientSession() as http:
        for name in names:
            is_translated = CASES[name][0] in (RESPONSES, MESSAGES)
            for server in [cluster.router] if is_translated else [cluster.router, decode.leader]:
                rows.append(await try_case(cluster, http, name, server))
                print(".", end="", file=sys.stderr, flush=True)
    assert not await cluster.incidents(), json.dumps(await cluster.incidents())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"some of: {', '.join(CASES)}")
    names, rows = parser.parse_args().names or CASES, []
    try:
        run_with_cluster(lambda cluster: run(cluster, names, rows))
    finally:
        columns = [
            "Body",
            "Sent to",
            "MiB",
            "Status",
            "Pause s",
            "Router +MiB",
            "Worker +MiB",
            "Holds",
        ]
        print(tabulate(rows, columns, floatfmt=".2f"))
    return int(not all(row[-1] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
