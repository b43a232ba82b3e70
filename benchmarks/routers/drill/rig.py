"""What every scenario has: mock engines, the router under test and a client that checks."""

import asyncio
import contextlib
import itertools
import json
import os
import shlex
import subprocess
import time
from collections.abc import Callable, Mapping
from typing import IO, Any

import aiohttp

from benchmarks.routers import mock_sglang as mock
from benchmarks.routers.mock_sglang import Engine, Json

FLAGS = """--prefill-policy round_robin --decode-policy round_robin
    --health-check-endpoint /health_generate --health-check-interval-secs 1
    --health-check-timeout-secs 2 --health-failure-threshold 2 --health-success-threshold 1
    --cb-timeout-duration-secs 1 --worker-startup-check-interval 1"""
STARTUP_S, DEADLINE_S, ANSWER_S, CLOSE_S = 30, 20, 5, 2
NOTICE_S, RESCUE_S = 8, 11  # with FLAGS, health checks expose a silent engine within 7 s


def need(condition: object, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


async def until(check: Callable[[], Any], limit: float, otherwise: str, want: bool = True) -> None:
    deadline = time.monotonic() + limit
    while bool(await seen if asyncio.iscoroutine(seen := check()) else seen) != want:
        need(time.monotonic() < deadline, f"after {limit} s, {otherwise}")
        await asyncio.sleep(0.05)


class Call(mock.Answer):
    """One client request, sent at once and read in the background."""

    def __init__(
        self, http: aiohttp.ClientSession, body: Json, data: bytes | None, headers: dict[str, str]
    ) -> None:
        super().__init__()
        self.body, self.broken, self.paused = body, False, False
        self.headers: Mapping[str, str] = {}
        self.task = asyncio.create_task(self.read(http, data or json.dumps(body).encode(), headers))

    async def read(self, http: aiohttp.ClientSession, data: bytes, headers: dict[str, str]) -> None:
        path = mock.CHAT if "messages" in self.body else mock.COMPLETIONS
        try:
            async with http.post(path, data=data, headers=headers) as response:
                self.status, self.headers = response.status, response.headers
                await until(lambda: not self.paused, DEADLINE_S, "still paused")
                async for piece in response.content.iter_any():
                    self.raw += piece
        except aiohttp.ClientError:
            self.broken = True

    def __str__(self) -> str:
        got = f"{len(''.join(self.texts()).split())}/{mock.budget(self.body)} tokens"
        rest = self.values("error") if self.status == 200 else self.raw.decode(errors="replace")
        parts = [self.status or "no status", got, rest, self.broken and "connection broken"]
        return ", ".join(str(part)[:160] for part in parts if part)

    async def ended(self, limit: float = ANSWER_S) -> None:
        await asyncio.wait([self.task], timeout=limit)
        need(self.task.done(), "" if self.task.done() else f"still hanging after {limit} s: {self}")

    async def correct(self, limit: float = ANSWER_S) -> None:
        await self.ended(limit)
        count, prompts, shown = mock.budget(self.body), mock.prompts(self.body), str(self)
        need(self.status == 200 and not (self.broken or self.values("error")), f"failed: {shown}")
        expected = ["".join(mock.tokens(prompt, count)) for prompt in prompts]
        need(self.texts() == expected, f"wrong or short text: {shown}")
        ends = [c["finish_reason"] for c in self.choices() if c.get("finish_reason")]
        need(ends == ["length"] * len(prompts), f"finish reasons {ends}")
        done = self.raw.count(b"data: [DONE]") == 1 and self.raw.rstrip().endswith(b"[DONE]")
        need(done or not self.body["stream"], "the stream does not end in one [DONE]")
        need(len(set(self.values("id"))) == 1, "the response id changes mid-stream")
        bill = (self.values("usage") or [{}])[-1]
        need(mock.usage(self.body, count).items() <= bill.items(), f"wrong usage {bill}")

    async def refused(self, *statuses: int, limit: float = CLOSE_S) -> None:
        await self.ended(limit)
        need(self.status in statuses, f"wanted a status in {statuses}, got {self}")
        errors = [e for e in self.values("error") if isinstance(e, dict) and e.get("message")]
        need(errors, f"the body is not in OpenAI's error shape: {self}")


class Rig(mock.Fleet):
    """Engines, a router and a client. Every public method of a subclass is a scenario."""

    layout, extra_flags = "PD", ""  # P is a prefill, D a decode, lower case a follower rank

    def __init__(self) -> None:
        super().__init__(mark=b"drill request")
        self.port, self.calls = self.reserve_port(), list[Call]()
        pool = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
        url, headers = f"http://{mock.HOST}:{self.port}", {"content-type": "application/json"}
        self.http = aiohttp.ClientSession(url, connector=pool, headers=headers)

    async def launch(self, command: str, log: IO[bytes]) -> None:
        command = command.replace("{metrics_port}", str(self.reserve_port()))
        command = f"{command.replace('{port}', str(self.port))} {self.extra_flags}"
        words = [*shlex.split(command), "--pd-disaggregation"]
        for letter in self.layout:
            engine = await self.add("prefill" if letter in "Pp" else "decode", letter.islower())
            words += [f"--{engine.role}", engine.url]
            words += [str(engine.bootstrap_port)] if engine.role == "prefill" else []
        # Some routers fetch the model's tokenizer: keep them on a closed port of ours.
        hub = {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": f"http://{mock.HOST}:{self.reserve_port()}"}
        self.router = subprocess.Popen(
            words, stdout=log, stderr=log, env={**os.environ, **hub}, start_new_session=True
        )

    async def warm(self) -> bool:
        """Send one request; true once every real engine has served one."""
        need(self.router.poll() is None, "the router exited")
        if await self.ready():
            await asyncio.wait([self.ask(1).task], timeout=1)
        leaders = {engine for engine in self.engines if not isinstance(engine, mock.Follower)}
        return leaders <= {leg.engine for leg in self.legs if leg.state == "done"}

    async def ready(self) -> bool:
        with contextlib.suppress(aiohttp.ClientError):
            async with self.http.get("/readiness") as response:
                return response.status == 200
        return False

    def ask(self, count: int = 4, stream: bool = False, chat: bool = False, **more: Any) -> Call:
        text = f"drill request {len(self.calls)}"
        data, headers = more.pop("data", None), more.pop("headers", {})
        body: Json = {"model": mock.MODEL, "max_tokens": count, "temperature": 0, "stream": stream}
        body |= {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
        body |= {"stream_options": {"include_usage": True}} if stream else {}
        self.calls.append(Call(self.http, body | more, data, headers))
        return self.calls[-1]

    async def hang_up(self) -> None:
        live = [call.task for call in self.calls if call.task.cancel()]
        await asyncio.gather(*live, return_exceptions=True)

    async def serves(self) -> None:
        for chat, stream in itertools.product((False, True), repeat=2):
            await self.ask(stream=stream, chat=chat).correct()

    async def flowing(self, count: int, chat: bool = False) -> tuple[Call, Engine]:
        """Start a stream; return it, and the decode behind it, once tokens are arriving."""
        call = self.ask(count, stream=True, chat=chat)
        await until(lambda: call.raw.count(b"\n\n") >= 5, ANSWER_S, "no tokens are streaming")
        return call, [leg.engine for leg in self.legs if leg.engine.role == "decode"][-1]
