"""A black-box fault drill for any PD router that takes sglang-router's flags.

Each scenario gets fresh mock engines and a fresh router, started with FLAGS and
`--pd-disaggregation --prefill URL PORT --decode URL`. Exits 0 only if the first router passes all.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partialmethod
from typing import IO, Any

import aiohttp

from benchmarks.routers import mock_sglang as mock
from benchmarks.routers.mock_sglang import Engine, Fault, Json
from testing import peers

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

    def __init__(self, http: aiohttp.ClientSession, body: Json, data: bytes | None) -> None:
        super().__init__()
        self.body, self.broken, self.paused = body, False, False
        self.task = asyncio.create_task(self.read(http, data or json.dumps(body).encode()))

    async def read(self, http: aiohttp.ClientSession, data: bytes) -> None:
        path = mock.CHAT if "messages" in self.body else mock.COMPLETIONS
        try:
            async with http.post(path, data=data) as response:
                self.status = response.status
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
        text, data = f"drill request {len(self.calls)}", more.pop("data", None)
        body: Json = {"model": mock.MODEL, "max_tokens": count, "temperature": 0, "stream": stream}
        body |= {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
        body |= {"stream_options": {"include_usage": True}} if stream else {}
        self.calls.append(Call(self.http, body | more, data))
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


class TwoPairs(Rig):
    layout = "PPDD"

    async def clean_traffic(self) -> None:
        await asyncio.gather(*(self.serves() for _ in range(10)))
        await until(self.open_legs, CLOSE_S, "legs are still open", want=False)
        rooms = [leg.rooms[0] for leg in self.legs]
        need(len(rooms) == 2 * len(set(rooms)) == 80, "not two legs with one room per request")
        need(all(0 <= room < 2**63 for _, _, room in rooms), "a room does not fit an int64")

    async def _retried(self, role: str, fault: Fault) -> None:
        self.trap(role, fault)
        await self.ask(stream=True).correct()
        await self.serves()

    prefill_down = partialmethod(_retried, "prefill", Engine.kill)
    decode_down = partialmethod(_retried, "decode", Engine.kill)
    prefill_500 = partialmethod(_retried, "prefill", lambda e: e.refuse(500))
    decode_503 = partialmethod(_retried, "decode", lambda e: e.refuse(503))
    prefill_error_inside_200 = partialmethod(_retried, "prefill", lambda e: e.refuse(500, True))

    async def _frozen(self, role: str) -> None:
        # A healthy stream outlasts the rescue, so a short blanket timeout is no way to pass.
        bystander, _ = await self.flowing(int((RESCUE_S + 1) / self.token_s))
        self.trap(role, Engine.freeze)
        await asyncio.gather(*(self.ask(stream=i < 2).correct(RESCUE_S) for i in range(4)))
        await bystander.correct(DEADLINE_S)

    prefill_frozen = partialmethod(_frozen, "prefill")
    decode_frozen = partialmethod(_frozen, "decode")

    async def health_200_but_wedged(self) -> None:
        self.engines[2].wedge()
        await asyncio.sleep(NOTICE_S)
        await self.serves()
        self.engines[3].wedge()
        await until(self.ready, NOTICE_S, "/readiness is 200 with every decode wedged", want=False)

    async def midstream_death_resumed(self) -> None:
        for chat in (False, True):
            call, decode = await self.flowing(60, chat)
            decode.kill()
            await call.correct()
            await decode.start()
            await asyncio.sleep(0 if chat else NOTICE_S)

    async def worker_removed_midstream(self) -> None:
        call, decode = await self.flowing(250)
        async with self.http.get("/workers") as response:
            ids = {worker["url"]: worker["id"] for worker in (await response.json())["workers"]}
        async with self.http.delete(f"/workers/{ids[decode.url]}") as response:
            need(response.ok, f"DELETE /workers/ID gave {response.status}")
        await asyncio.sleep(2)
        await asyncio.gather(self.serves(), call.correct(RESCUE_S))
        ends = [leg.state for leg in self.legs if leg.engine is decode]
        need(ends == ["done"], f"the removed worker should finish one stream, but had {ends}")

    async def burst_500(self) -> None:
        calls = [self.ask(stream=i % 2 == 0) for i in range(500)]
        await asyncio.wait([call.task for call in calls], timeout=15)
        for call in calls:
            await (call.refused(429, 503) if call.status in (429, 503) else call.correct(0))
        need(any(call.status == 200 for call in calls), "every request was shed")
        await self.serves()


class WithFollowers(Rig):
    layout = "PpDd"

    async def follower_ranks(self) -> None:
        await asyncio.sleep(3)  # let the router finish registering whatever it means to
        await self.serves()
        strays = sum(self.mark in body for e in self.engines[1::2] for _, body in e.requests)
        need(not strays, f"{strays} requests were sent to follower ranks")


class ShortTimeout(Rig):
    extra_flags = "--request-timeout-secs 3"

    async def request_timeout(self) -> None:
        self.prefill_s = 3600
        calls = [self.ask(stream=stream) for stream in (False, True)]
        await asyncio.gather(*(call.refused(408, 500, 502, 503, 504, limit=5) for call in calls))


class OnePair(Rig):
    async def prefill_400(self) -> None:
        self.engines[0].refuse(400)
        for number in range(15):
            await (call := self.ask(stream=number % 2 == 1)).ended(CLOSE_S)
            need(call.status == 400 and b"mock refusal" in call.raw, f"400 not passed on: {call}")
        need(sum(leg.state == "refused" for leg in self.legs) == 15, "a 400 was retried")
        self.engines[0].refusal = None
        await self.serves()

    async def slow_prefill_left_alone(self) -> None:
        self.prefill_s = RESCUE_S
        await asyncio.gather(*(self.ask(stream=s).correct(DEADLINE_S - 2) for s in (False, True)))
        need(len(self.legs) == 4, "a slow but healthy request was sent again")

    async def _reported(self, fault: Fault) -> None:
        call, decode = await self.flowing(200)
        fault(decode)
        await call.ended(RESCUE_S)
        need(call.broken or call.values("error"), f"a clean end with no error: {call}")

    midstream_death_reported = partialmethod(_reported, Engine.kill)
    midstream_cut_reported = partialmethod(_reported, Engine.cut)
    midstream_freeze_reported = partialmethod(_reported, Engine.freeze)

    async def _disconnect(self, stream: bool, prefill_s: float) -> None:
        self.prefill_s = prefill_s
        self.ask(2000, stream)
        await until(lambda: len(self.legs) >= 2, ANSWER_S, "the request has not reached a pair")
        await asyncio.sleep(0.5)
        await self.hang_up()

    disconnect_midstream = partialmethod(_disconnect, True, 0)
    disconnect_unary = partialmethod(_disconnect, False, 0)
    disconnect_before_first_token = partialmethod(_disconnect, True, 3600)

    async def all_decodes_down_then_back(self) -> None:
        self.engines[1].kill()  # the first requests arrive before the router can know
        await asyncio.gather(*(self.ask().refused(502, 503, limit=ANSWER_S) for _ in range(12)))
        await until(self.ready, NOTICE_S, "/readiness is 200 with no decode", want=False)
        await asyncio.gather(*(self.ask(stream=s).refused(503) for s in (False, True)))
        await self.engines[1].start()
        await until(self.ready, NOTICE_S, "/readiness has not recovered")
        await self.serves()

    async def idle_keepalive_closed(self) -> None:
        for engine in self.engines:
            await asyncio.gather(self.serves(), self.serves())
            engine.closing_idle = True
            await self.serves()
        await asyncio.sleep(mock.KEEP_ALIVE_S + 1)
        await self.serves()

    async def sse_split_anywhere(self) -> None:
        self.split = True
        await asyncio.gather(*(self.ask(40, True, c).correct(RESCUE_S) for c in (False, True)))

    async def fields_untouched(self) -> None:
        schema = {"type": "object", "properties": {key: {"type": "string"} for key in "zam"}}
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        sent: Json = {"next_years_field": {"z": 2**53 + 1, "a": [0.1, None, "é"]}}
        for chat, fields in ((False, sent), (True, {**sent, "tools": tools})):
            await self.ask(chat=chat, **fields).correct()
            seen = [(key, leg.body.get(key)) for leg in self.legs[-2:] for key in fields]
            changed = {key: got for key, got in seen if json.dumps(got) != json.dumps(fields[key])}
            need(not changed, f"{'chat' if chat else 'completion'} fields arrived as {changed}")

    async def client_bootstrap_ignored(self) -> None:
        own = {"bootstrap_host": "localhost", "bootstrap_port": self.port, "bootstrap_room": 7}
        for chat in (False, True):
            await (call := self.ask(chat=chat, **own)).ended()
            leaked = {key for leg in self.legs for key in own if leg.body.get(key) == own[key]}
            need(not leaked, f"the client's {sorted(leaked)} reached an engine")
            await (call.refused(400) if call.status == 400 else call.correct())

    async def batch_prompts(self) -> None:
        for stream in (False, True):
            await self.ask(stream=stream, prompt=["drill request", "two", "and three"]).correct()

    async def malformed_json(self) -> None:
        for chat, data in itertools.product((False, True), (b'{"model": "m", "prom', b"\xff")):
            await (call := self.ask(chat=chat, data=data)).ended(CLOSE_S)
            need(call.status == 400, f"wanted 400, got {call}")
        await self.serves()

    async def worker_added(self) -> None:
        for role in ("prefill", "decode"):
            engine = await self.add(role)
            spec: Json = {"url": engine.url, "worker_type": role}
            spec |= {"bootstrap_port": engine.bootstrap_port} if role == "prefill" else {}
            async with self.http.post("/workers", json=spec) as response:
                need(response.ok, f"POST /workers gave {response.status}")
        await until(self.warm, NOTICE_S, "an added worker has had no traffic")
        await asyncio.gather(*(call.correct() for call in self.calls))

    async def sigterm_drains(self) -> None:
        unary, (stream, _) = self.ask(150), await self.flowing(150)
        os.killpg(self.router.pid, signal.SIGTERM)
        await asyncio.gather(unary.correct(RESCUE_S), stream.correct(RESCUE_S))
        await until(lambda: self.router.poll() is not None, NOTICE_S, "the router has not exited")

    async def slow_reader(self) -> None:
        self.token_s, self.padding = 0, 32 * 1024  # 19 MB: more than socket buffers hold
        (slow := self.ask(600, stream=True)).paused = True
        await asyncio.sleep(3)
        await self.serves()
        slow.paused = False
        await slow.correct(RESCUE_S)


SCENARIOS = {
    n: r for r in Rig.__subclasses__() for n in vars(r) if n[0] != "_" and not hasattr(Rig, n)
}


async def run(name: str, command: str, slots: asyncio.Semaphore) -> str:
    """Play one scenario; return why it failed, or nothing."""
    async with slots, (rig := SCENARIOS[name]()).http:
        with contextlib.closing(rig), tempfile.TemporaryFile() as log:
            await rig.launch(command, log)
            try:
                async with asyncio.timeout(STARTUP_S + 1) as deadline:
                    await until(rig.warm, STARTUP_S, "not every engine has served a request")
                    await rig.hang_up()
                    rig.legs, rig.calls = [], []
                    deadline.reschedule(asyncio.get_running_loop().time() + DEADLINE_S)
                    await getattr(rig, name)()
                # Owed in every scenario: no orphan leg, and a new room for every attempt.
                await until(rig.open_legs, CLOSE_S, "legs are still open", want=False)
                used = [(leg.engine.role, room[2]) for leg in rig.legs for room in leg.rooms]
                need(len(used) == len(set(used)), "a bootstrap room was used twice")
            except Exception as problem:  # whatever a router provokes fails that scenario alone
                log.seek(0)
                words = f" [router: {log.read()[-300:]!r}]" if rig.router.poll() else ""
                return f"{str(problem) or repr(problem)} [legs: {rig.summary()}]{words}"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(rig.router.pid, signal.SIGKILL)
                rig.router.wait()
                await rig.hang_up()
    return ""


async def score(router: str, command: str, names: list[str], options: argparse.Namespace) -> int:
    slots, passed = asyncio.Semaphore(options.jobs), 0
    for name, task in [(name, asyncio.create_task(run(name, command, slots))) for name in names]:
        reason = " ".join((await task).split())
        passed += not reason
        line = f"FAIL {router} {name}: {reason}" if reason else f"PASS {router} {name}"
        record = {"router": router, "name": name, "passed": not reason, "reason": reason}
        print(json.dumps(record) if options.json else line, flush=True)
    return passed


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    peers.add_router_flag(parser)
    parser.add_argument("--only", default=",".join(SCENARIOS), help="of: " + ", ".join(SCENARIOS))
    parser.add_argument("--flags", default=FLAGS, help="in place of FLAGS: %(default)s")
    parser.add_argument("--jobs", type=int, default=4, help="scenarios at a time")
    parser.add_argument("--json", action="store_true", help="one JSON object per scenario line")
    options = parser.parse_args()
    if unknown := set(names := options.only.split(",")) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    scores = {
        router: await score(router, f"{command} {options.flags}", names, options)
        for router, command in peers.chosen(options).items()
    }
    for router, passed in scores.items():
        print(f"{router:24}{passed}/{len(names)}", file=sys.stderr if options.json else None)
    return int(next(iter(scores.values())) < len(names))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that routers are cleaned up
    raise SystemExit(asyncio.run(main()))
