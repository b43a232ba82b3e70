"""Scenarios in which engines die, freeze or refuse, and clients leave."""

import asyncio
import itertools
import json
import os
import signal
from functools import partialmethod

from benchmarks.routers import mock_sglang as mock
from benchmarks.routers.drill.rig import (
    ANSWER_S,
    CLOSE_S,
    DEADLINE_S,
    NOTICE_S,
    RESCUE_S,
    Rig,
    need,
    until,
)
from benchmarks.routers.mock_sglang import Engine, Fault, Json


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
