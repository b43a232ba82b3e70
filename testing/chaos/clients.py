"""Tenants' clients, which never retry and check every answer."""

import asyncio
import contextlib
import itertools
import json
import random
from collections import Counter

import aiohttp

from testing.chaos.cases import CHAT, Reply, all_cases, hostile_bodies
from testing.waiting import until

TENANTS = ("search", "agents", "batch")
FLOODERS, FLOOD_PLACES = 6, 2
"""The flooding tenant keeps more requests open than its limit lets in."""
CANCELLED_SHARE = 0.2
SUSPECTED = "workers when they crashed"
"""These words are in the one error that the promises allow, on every client API."""


def tenants_file(weight=1):
    tenants = {name: {"keys": [name]} for name in (*TENANTS, "flood")}
    tenants["search"] |= {"weight": weight, "private_cache": True}
    tenants["batch"]["priority"] = -1
    tenants["flood"]["max_concurrent"] = FLOOD_PLACES
    return json.dumps({"tenants": tenants})


class Clients:
    """`crashes` counts the faults that end a worker, as "begun" and "ended"."""

    def __init__(self, url, crashes):
        self._url, self._crashes, self._cases = url, crashes, all_cases()
        self._http, self._tasks, self._stopping = None, [], False
        self._may_flood = asyncio.Event()
        self.answered = 0
        self.others = Counter()
        """The requests that ended in any other way that the promises allow, by the reason."""

    @contextlib.asynccontextmanager
    async def running(self):
        timeout = aiohttp.ClientTimeout(total=200)
        async with aiohttp.ClientSession(self._url, timeout=timeout) as self._http:
            await asyncio.gather(*map(self._record, self._cases))
            names = [*TENANTS * 2, *["flood"] * FLOODERS]
            work = [self._client(name, random.Random(seed)) for seed, name in enumerate(names)]
            self._tasks = [asyncio.create_task(each) for each in (*work, self._vandal())]
            try:
                yield self
                self._stopping = True
                await asyncio.gather(*self._tasks)
            finally:
                for task in self._tasks:
                    task.cancel()

    async def go_on(self, count=5):
        """Wait for more answers. Raises what any client has met."""
        target = self.answered + count

        def enough():
            for task in self._tasks:
                if task.done():
                    task.result()
            return self.answered >= target

        await until(enough, "more answers")

    async def _record(self, case):
        _, case.unbroken = await self._ask(case.path, json.dumps(case.body), "agents")
        assert not case.unbroken.error and case.is_exercised_by(case.unbroken), repr(case)

    async def _ask(self, path, data, tenant):
        headers = {"Authorization": f"Bearer {tenant}", "Content-Type": "application/json"}
        reply = Reply()
        async with self._http.post(path, data=data, headers=headers) as response:
            body = await response.read()
        if response.content_type == "text/event-stream":
            lines = [line[5:].strip() for line in body.split(b"\n") if line.startswith(b"data:")]
            reply.add([json.loads(line) for line in lines if line != b"[DONE]"])
        else:
            reply.add(json.loads(body))
        return response.status, reply

    async def _client(self, tenant, rng):
        while not self._stopping:
            if tenant == "flood":
                await self._may_flood.wait()
            case = rng.choice(self._cases)
            # A salt makes a prompt new to every prefix cache.
            salt = {"cache_salt": f"{rng.getrandbits(64):x}"} if case.path == CHAT else {}
            patience = rng.random() * 0.3 if rng.random() < CANCELLED_SHARE else None
            ended_before = self._crashes["ended"]
            try:
                async with asyncio.timeout(patience) as hang_up:
                    status, reply = await self._ask(case.path, json.dumps(case.body | salt), tenant)
            except TimeoutError:
                assert hang_up.expired(), f"{case} never ended"
                self.others["cancelled by their client"] += 1
                continue
            if status == 429 and tenant == "flood":
                self.others["refused, as the flooding tenant was over its limit"] += 1
                await asyncio.sleep(0.1)
            elif SUSPECTED in reply.error and self._crashes["begun"] - ended_before >= 2:
                self.others["ended, as they were in flight during two crashes"] += 1
            else:
                assert (status, reply.error) == (200, ""), f"{case}: {status} {reply.error}"
                assert reply.equals(case.unbroken), f"{case}: {reply}, not {case.unbroken}"
                self.answered += 1

    async def _vandal(self):
        """It is the flooding tenant too, whose flood pauses until each body has had a place."""
        for name, data in itertools.cycle(hostile_bodies().items()):
            self._may_flood.set()
            if self._stopping:
                return
            await asyncio.sleep(1)
            self._may_flood.clear()
            while (answer := await self._ask(CHAT, data, "flood"))[0] == 429:
                await asyncio.sleep(0.05)
            status, reply = answer
            assert 400 <= status < 500 or SUSPECTED in reply.error, f"{name}: {status} {reply}"
            self.others["refused, as their bodies were hostile"] += 1
