"""Scenarios from agents and shared clusters, where one party must not spoil it for the others."""

import asyncio
import contextlib
import fcntl
import json
import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import IO

from aiohttp import web
from aiohttp.web import BaseRequest, StreamResponse

from benchmarks.routers import mock_sglang as mock
from benchmarks.routers.drill.rig import ANSWER_S, NOTICE_S, RESCUE_S, Rig, need, until
from benchmarks.routers.mock_sglang import Engine, Json

Script = Callable[[Engine, BaseRequest], Awaitable[StreamResponse]]
TOOL = {"type": "function", "function": {"name": "delete", "parameters": {"type": "object"}}}


def intercept(engines: list[Engine], word: bytes, script: Script) -> None:
    """Has `script` answer the generation requests that hold `word`."""

    async def route(engine: Engine, request: BaseRequest, raw: bytes) -> StreamResponse:
        if word in raw and request.path in (mock.COMPLETIONS, mock.CHAT):
            return await script(engine, request)
        return await Engine.route(engine, request, raw)

    for engine in engines:
        engine.route = partial(route, engine)


async def start_stream(request: BaseRequest, data: bytes) -> StreamResponse:
    stream = StreamResponse(headers={"content-type": "text/event-stream"})
    await stream.prepare(request)
    await stream.write(data)
    return stream


def delta(fields: Json, finish: str | None = None) -> bytes:
    choice = {"index": 0, "delta": fields, "finish_reason": finish}
    head = {"id": "call", "object": "chat.completion.chunk", "created": 1, "model": mock.MODEL}
    return mock.sse(head | {"choices": [choice]})


class HardClients(Rig):
    async def large_headers(self) -> None:
        """Single sign-on adds a token or a cookie of 10 KB to each request."""
        await self.ask(headers={"cookie": "session=" + "x" * 10_000}).correct()

    async def half_an_emoji(self) -> None:
        """A JavaScript client has cut a string inside an emoji. Python's engines accept that."""
        await self.ask(chat=True, user="cut here: \ud83d").correct()

    async def half_sent_requests(self) -> None:
        head = f"POST {mock.CHAT} HTTP/1.1\r\nhost: drill\r\ncontent-type: application/json\r\n"
        with contextlib.ExitStack() as stack:
            for number in range(400):
                _, writer = await asyncio.open_connection(mock.HOST, self.port)
                stack.callback(writer.close)
                writer.write((head + "content-length: 60000000\r\n\r\n{" * (number % 2)).encode())
            await self.serves()

    async def hostile_bodies(self) -> None:
        bystander, _ = await self.flowing(150)
        start = b'{"model": "%b", "prompt": "hostile", "x": ' % mock.MODEL.encode()
        values = (b"[" * 200_000, b"[" * 99_999 + b"]" * 99_999, b"[%b0]" % (b"[]," * 500_000))
        calls = [self.ask(data=start + value + b"}") for value in (*values, b"9" * 100_000)]
        await asyncio.gather(*(call.ended(RESCUE_S) for call in calls))
        await bystander.correct(RESCUE_S)
        await self.serves()

    async def poison_requests(self) -> None:
        """Every engine answers one client's requests with 500, as for a broken picture."""

        async def fail(engine: Engine, request: BaseRequest) -> StreamResponse:
            return web.json_response(mock.error(500, "cannot read the picture"), status=500)

        intercept(self.engines, b"poison", fail)
        calls = [self.ask(chat=True, user="poison") for _ in range(40)]
        await asyncio.gather(*(call.ended(RESCUE_S) for call in calls))
        await self.serves()


class HardEngines(Rig):
    layout = "PPDD"

    async def briefly_full(self) -> None:
        """Engines that were full are used again as soon as they have room."""
        for engine in self.engines[2:]:
            engine.refuse(503)
        await asyncio.gather(*(self.ask().ended(RESCUE_S) for _ in range(40)))
        for engine in self.engines[2:]:
            engine.refusal = None
        await self.serves()

    async def retry_after_passed_on(self) -> None:
        async def refuse(engine: Engine, request: BaseRequest) -> StreamResponse:
            body = mock.error(429, "slow down")
            return web.json_response(body, status=429, headers={"Retry-After": "7"})

        intercept(self.engines, b"limited", refuse)
        await (call := self.ask(user="limited")).ended(RESCUE_S)
        told = call.status, call.headers.get("Retry-After")
        need(told == (429, "7"), f"wanted 429 with Retry-After 7, got {told}")

    async def death_after_keep_alives(self) -> None:
        """A decode that has sent only comments has sent no token, so another can start afresh."""

        async def comment_and_die(engine: Engine, request: BaseRequest) -> StreamResponse:
            for other in self.engines[2:]:
                del other.route
            stream = await start_stream(request, b": keep-alive\n\n")
            await asyncio.sleep(0.3)
            engine.kill()
            return stream

        intercept(self.engines[2:], b"patient", comment_and_die)
        await self.ask(stream=True, user="patient").correct()

    async def no_half_tool_call(self) -> None:
        """An agent may run whatever call it has got, so it must get all of one or none."""
        first, rest, died = '{"path": "/tmp', '/scratch"}', []

        async def call_tool(engine: Engine, request: BaseRequest) -> StreamResponse:
            if engine.role == "prefill":
                return await start_stream(request, delta({}, "length") + b"data: [DONE]\n\n")
            function = {"name": "delete", "arguments": first}
            opening = {"index": 0, "id": "call_1", "type": "function", "function": function}
            stream = await start_stream(request, delta({"tool_calls": [opening]}))
            await asyncio.sleep(0.3)
            if not died:
                died.append(engine)
                engine.kill()
                return stream
            closing = delta({"tool_calls": [{"index": 0, "function": {"arguments": rest}}]})
            await stream.write(closing + delta({}, "tool_calls") + b"data: [DONE]\n\n")
            return stream

        intercept(self.engines, b'"delete"', call_tool)
        await (call := self.ask(stream=True, chat=True, tools=[TOOL])).ended()
        pieces = [each for c in call.choices() for each in c["delta"].get("tool_calls") or ()]
        arguments = "".join(piece["function"]["arguments"] for piece in pieces)
        need(died, "the request reached no decode")
        need(arguments in ("", first + rest), f"the client got {json.dumps(arguments)}")
        need(arguments or call.broken or call.values("error"), f"no call and no error: {call}")

    async def role_changed_at_one_address(self) -> None:
        """A decode is removed, comes back as a prefill on the same port, and is listed again."""
        engine = self.engines[3]

        async def listed() -> dict[str, str]:
            async with self.http.get("/workers") as response:
                return {each["url"]: each["id"] for each in (await response.json())["workers"]}

        async def is_listed() -> bool:
            return engine.url in await listed()

        async with self.http.delete(f"/workers/{(await listed())[engine.url]}") as response:
            need(response.ok, f"DELETE /workers/ID gave {response.status}")
        await until(is_listed, ANSWER_S, "the removed worker is still listed", want=False)
        engine.kill()
        engine.role = "prefill"
        await engine.start()
        spec = {"url": engine.url, "worker_type": "prefill"}
        spec |= {"bootstrap_port": engine.bootstrap_port}
        async with self.http.post("/workers", json=spec) as response:
            need(response.ok, f"POST /workers gave {response.status}")
        await until(self.warm, NOTICE_S, "the new prefill has had no traffic")
        await asyncio.gather(*(call.correct() for call in self.calls))


class UnreadLog(Rig):
    extra_flags = "--log-level debug"

    async def launch(self, command: str, log: IO[bytes]) -> None:
        self.unread, written = os.pipe()
        fcntl.fcntl(written, fcntl.F_SETPIPE_SZ, 4096)
        self.log_pipe = os.fdopen(written, "wb", buffering=0)
        await super().launch(command, self.log_pipe)
        asyncio.get_running_loop().add_reader(self.unread, os.read, self.unread, 2**16)

    def close(self) -> None:
        super().close()
        asyncio.get_running_loop().remove_reader(self.unread)
        os.close(self.unread)
        self.log_pipe.close()

    async def log_reader_stalls(self) -> None:
        """The log shipper stops reading, while requests give the router much to say."""
        asyncio.get_running_loop().remove_reader(self.unread)
        for _ in range(10):
            bad = [self.ask(data=b"{").ended() for _ in range(20)]
            await asyncio.gather(*bad, *(self.ask().correct() for _ in range(10)))
        await self.serves()
