"""What translation costs: the router's CPU for Responses and Messages, beside relayed chat.

One router serves all three APIs in turn, from a prefill and a decode that answer at once with
SGLang's chat chunks. The router has one core, and the engines and the load have another. A ratio
is the median over the rounds, since a shared machine's speed drifts. Every answer is checked.
"""

import argparse
import asyncio
import contextlib
import json
import operator
import os
import random
import statistics

import aiohttp
import uvloop

from benchmarks.routers.harness import MODEL, USAGE, description, print_table, router
from benchmarks.routers.overhead import (
    STREAM_HEAD,
    STREAM_TOKENS,
    STREAMS,
    TOKEN_GAP_S,
    event,
    group_usage,
    reply,
    session,
)
from testing import peers

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
TURNS, TOOLS = 40, 20


def chat_json(choices: list[dict[str, object]], **more: object) -> bytes:
    head = {"id": "0" * 32, "object": "chat.completion.chunk", "created": 1, "model": MODEL}
    return json.dumps({**head, "choices": choices, **more}, separators=(",", ":")).encode()


def choice(holder: str, text: str | None, finish: str | None) -> dict[str, object]:
    said = {"role": None, "content": text, "reasoning_content": None, "tool_calls": None}
    return {"index": 0, holder: said, "logprobs": None, "finish_reason": finish}


TOKEN = event(chat_json([choice("delta", " tok", None)]))
ENDING = event(chat_json([choice("delta", None, "length")])) + event(chat_json([], usage=USAGE))
ENDING += event(b"[DONE]") + b"0\r\n\r\n"
WHOLE = reply(chat_json([choice("message", " tok", "length")], usage=USAGE))


class ChatEngine(asyncio.Protocol):
    """One connection to an engine that costs next to nothing."""

    def __init__(self, role: str) -> None:
        self.role, self.buffer = role, b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport: asyncio.Transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        head, found, body = self.buffer.partition(b"\r\n\r\n")
        length = head.lower().partition(b"content-length:")[2].split(b"\r", 1)[0]
        if not found or len(body) < int(length or 0):
            return
        self.buffer, path = b"", head.split(b" ", 2)[1].decode()
        if path != PATHS["chat"]:
            answer = description(path, self.role)
            self.transport.write(
                reply(b"{}", b"404 Not Found") if answer is None else reply(answer)
            )
        elif b'"stream":true' not in body.replace(b'": ', b'":'):
            self.transport.write(WHOLE)
        elif self.role == "prefill":
            self.transport.write(STREAM_HEAD + TOKEN + ENDING)
        else:
            self.transport.write(STREAM_HEAD)
            delay = random.random() * TOKEN_GAP_S
            asyncio.get_running_loop().call_later(delay, self.tick, STREAM_TOKENS)

    def tick(self, left: int) -> None:
        if not self.transport.is_closing():
            self.transport.write(TOKEN if left else ENDING)
            if left:
                asyncio.get_running_loop().call_later(TOKEN_GAP_S, self.tick, left - 1)


def request(api: str, turns: int, tools: int, stream: bool) -> bytes:
    """A conversation of so many turns of 1 KB, with so many tools of 0.5 KB."""
    roles = ("assistant", "user") * turns
    messages = [{"role": role, "content": "word " * 200} for role in roles[-turns:]]
    offered = []
    for number in range(tools):
        named = {"name": f"tool_{number}", "description": "word " * 90}
        function = named | {"parameters": {"type": "object"}}
        shapes = {
            "chat": {"type": "function", "function": function},
            "responses": {"type": "function", **function},
            "messages": named | {"input_schema": {"type": "object"}},
        }
        offered.append(shapes[api])
    body = {"model": MODEL, "input" if api == "responses" else "messages": messages}
    body |= {"max_tokens": STREAM_TOKENS, "stream": stream} | ({"tools": offered} if tools else {})
    return json.dumps(body).encode()


class Load:
    def __init__(self, http: aiohttp.ClientSession, url: str, group: int) -> None:
        self.http, self.url, self.group = http, url, group

    async def ask(self, api: str, body: bytes, tokens: int) -> None:
        async with self.http.post(self.url + PATHS[api], data=body) as response:
            answer = await response.read()
        if response.status != 200 or answer.count(b'" tok"') != tokens:
            raise RuntimeError(f"wrong answer ({response.status}): {answer[:200]!r}")

    async def cpu_us(self, api: str, clients: int, each: int, body: bytes, tokens: int) -> float:
        async def client() -> None:
            for _ in range(each):
                await self.ask(api, body, tokens)

        before, _ = group_usage(self.group)
        await asyncio.gather(*(client() for _ in range(clients)))
        await asyncio.sleep(0.05)
        return (group_usage(self.group)[0] - before) / (clients * each * tokens) * 1e6

    async def token_us(self, api: str) -> float:
        """This includes each stream's share of its request, and of its opening and ending."""
        return await self.cpu_us(api, STREAMS, 1, request(api, 1, 0, True), STREAM_TOKENS)

    async def request_us(self, api: str) -> float:
        return await self.cpu_us(api, 16, 40, request(api, TURNS, TOOLS, False), 1)


WORKLOADS = {"us/token": Load.token_us, "us/request 50KB": Load.request_us}


async def measure(rounds: int) -> dict[str, dict[str, float]]:
    cores, loop, ports = sorted(os.sched_getaffinity(0)), asyncio.get_running_loop(), []
    os.sched_setaffinity(0, {cores[-1]})
    for role in ("prefill", "decode"):
        server = await loop.create_server(
            lambda r=role: ChatEngine(r), "127.0.0.1", 0, backlog=1024
        )
        ports.append(server.sockets[0].getsockname()[1])
    samples = {api: {key: [] for key in WORKLOADS} for api in PATHS}
    with router(peers.command(peers.OURS), ports[:1], ports[1:], cores[0]) as (url, group):
        async with session() as http:
            load = Load(http, url, group)
            await until_ready(load)
            for _ in range(rounds):
                for key, workload in WORKLOADS.items():
                    for api in PATHS:
                        samples[api][key].append(await workload(load, api))
    for api in ("responses", "messages"):
        samples[f"{api} / chat"] = {
            key: list(map(operator.truediv, values, samples["chat"][key]))
            for key, values in samples[api].items()
        }
    return {
        name: {key: statistics.median(values) for key, values in row.items()}
        for name, row in samples.items()
    }


async def until_ready(load: Load) -> None:
    async with asyncio.timeout(60):
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                async with load.http.get(load.url + "/readiness") as response:
                    if (await response.json())["healthy_workers"] == 2:
                        return
            await asyncio.sleep(0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    print_table(uvloop.run(measure(parser.parse_args().rounds)))


if __name__ == "__main__":
    main()
