"""`goodput.py swing`: whether the balancer keeps up with a load that swings.

Eight model engines can switch roles as SGLang does: only while idle, and in 3 s. A decode has 12
places, and a prompt is computed only once it has one. Requests arrive at random, 1.5 a second, with
log-normal sizes. Four phases alternate between long prompts and long answers, with no warning. The
fleets that change start with four of each role, and their changes go through the router.

    balancer   `--balance-roles on`, with the default window.
    told       Is given each phase's best split at the moment that the phase begins.
    3+5, ...   Keeps that many prefills and decodes throughout.
    steady     The balancer, from a bad split, under a load between the two that never changes.
"""

import argparse
import asyncio
import itertools
import json
import math
import random
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import aiohttp
import uvloop
from aiohttp import web

from benchmarks.routers.harness import completion, description, router
from benchmarks.routers.model_engines import (
    STEP_S,
    Fleet,
    Outcome,
    Prefill,
    Scenario,
    ask,
    summary,
    until_it_serves,
)
from benchmarks.routers.replay import BLOCK_TOKENS, Row
from testing import peers


class Phase(NamedTuple):
    prompt_tokens: int
    answer_tokens: int
    best_prefills: int
    """The split that serves most of this load on time. `--swing-load` measures each again."""


PHASES = {
    "prompts": Phase(13_000, 400, 6),
    "answers": Phase(3000, 1400, 3),
    "mixed": Phase(8000, 900, 4),
}
LOADS = {"swing": ["prompts", "answers"] * 2} | {name: [name] * 4 for name in PHASES}
FLEETS = ("balancer", "told", "steady", "4+4", "3+5", "5+3", "6+2")
ENGINES, PLACES, PREFILL_RATE, ARRIVALS = 8, 12, 5000, 1.5
SWITCH_S, WINDOW_S, PROBE_S, TOKENS_PER_EVENT = 3.0, 30.0, 5.0, 128
GIVE_UP_S = 120.0
"""A request that is still open this long after the last one came is late."""
MOST_POINTS_BEHIND = 10


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("swing")
    group.add_argument("--fleets", nargs="+", default=FLEETS, help="such as balancer, told or 2+6")
    group.add_argument("--swing-load", choices=list(LOADS), default="swing")
    group.add_argument("--phase-secs", type=float, default=480, help="in the trace's time")
    group.add_argument("--speedup", type=float, default=20)
    group.add_argument("--seed", type=int, default=0)
    group.add_argument("--jobs", type=int, default=4, help="fleets that run at once")


def trace(phases: list[Phase], phase_s: float, seed: int) -> list[Row]:
    dice, rows, at = random.Random(seed), [], 0.0

    def about(mean: int, spread: float) -> int:
        return int(mean * dice.lognormvariate(-(spread**2) / 2, spread))

    while (at := at + dice.expovariate(ARRIVALS)) < phase_s * len(phases):
        phase = phases[int(at // phase_s)]
        tokens, output = about(phase.prompt_tokens, 0.5), about(phase.answer_tokens, 0.4)
        blocks = [len(rows) * 1000 + block for block in range(math.ceil(tokens / BLOCK_TOKENS))]
        rows.append(Row(at, tokens, output, blocks))
    return rows


class SwingFleet(Fleet):
    def __init__(self, case: Scenario, speedup: float) -> None:
        super().__init__(case, speedup)
        self.claims: defaultdict[asyncio.Event, asyncio.Event] = defaultdict(asyncio.Event)
        """By room: set once a decode has a place for it."""
        self.switched_at: list[float] = []

    @property
    def now(self) -> float:
        return (time.monotonic() - self.started) * self.speedup

    async def sleep_until(self, at: float) -> None:
        await asyncio.sleep((at - self.now) / self.speedup)


class Switcher(Prefill):
    """An engine that can take either role."""

    fleet: SwingFleet

    def __init__(self, fleet: SwingFleet, role: str) -> None:
        super().__init__(fleet, False, 0)
        self.role, self.legs = role, 0
        self.places, self.placed = asyncio.Semaphore(PLACES), set[object]()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        if request.path == "/pd_role_switch":
            return await self.switch((await request.json())["new_role"])
        if request.path == "/v1/loads":
            return web.json_response({"loads": [self.load()]})
        if request.path == "/server_info":
            about = json.loads(description(request.path, self.role) or b"")
            about |= {"enable_pd_role_switch": True, "disaggregation_transfer_backend": "mooncake"}
            about["disaggregation_bootstrap_port"] = request.url.port
            return web.json_response(about)
        is_leg = request.path == "/v1/completions"
        self.legs += is_leg
        try:
            return await super().handle(request)
        finally:
            self.legs -= is_leg
            if asyncio.current_task() in self.placed:
                self.placed.remove(asyncio.current_task())
                self.places.release()

    def load(self) -> dict[str, object]:
        return {
            "num_running_reqs": len(self.placed),
            "num_waiting_reqs": self.legs - len(self.placed),
            "num_waiting_uncached_tokens": sum(tokens for tokens, _ in self.queue),
            "max_running_requests": PLACES,
            "max_total_num_tokens": 10**6,
            "disaggregation": {"mode": self.role},
        }

    async def switch(self, role: str) -> web.Response:
        if self.legs and role != self.role:
            answer = {"success": False, "message": "instance is not idle", "safe_to_restore": True}
            return web.json_response(answer, status=400)
        if role != self.role:
            await asyncio.sleep(SWITCH_S / self.fleet.speedup)
            self.role = role
            self.fleet.switched_at.append(self.fleet.now)
        return web.json_response({"success": True})

    async def first_token(self, row: Row, room: asyncio.Event) -> None:
        if self.role == "prefill":
            await self.fleet.claims[room].wait()
            await super().first_token(row, room)
        else:
            await self.places.acquire()
            self.placed.add(asyncio.current_task())
            self.fleet.claims[room].set()
            await room.wait()

    async def later_tokens(self, row: Row, response: web.StreamResponse) -> None:
        due, left = time.monotonic(), row.output if self.role == "decode" else 0
        while tokens := min(left, TOKENS_PER_EVENT):
            due += tokens * STEP_S * (1 + len(self.placed) / 256) / self.fleet.speedup
            await asyncio.sleep(due - time.monotonic())
            await response.write(b"data: %s\n\n" % completion(" tok", None))
            left -= tokens


async def tell(
    http: aiohttp.ClientSession, url: str, fleet: SwingFleet, roles: dict[float, str]
) -> None:
    """Gives the worker at this route each role at its time, or once its last change has ended."""
    for at, role in roles.items():
        await fleet.sleep_until(at)
        async with asyncio.timeout(60):
            while True:
                async with http.post(url, json={"role": role}) as reply:
                    if reply.status != 409:
                        assert reply.ok, await reply.text()
                        break
                await fleet.sleep_until(fleet.now + 1)


async def send(http: aiohttp.ClientSession, url: str, fleet: SwingFleet) -> list[Outcome]:
    rows, asks = fleet.case.rows, []
    for index, row in enumerate(rows):
        await fleet.sleep_until(row.at)
        asks.append(asyncio.create_task(ask(http, url, index, row, "steady")))
    _, late = await asyncio.wait(asks, timeout=GIVE_UP_S / fleet.speedup)
    for task in late:
        task.cancel()
    return [
        Outcome((fleet.now - row.at) / fleet.speedup, math.inf) if task in late else task.result()
        for row, task in zip(rows, asks, strict=True)
    ]


async def print_changes(
    name: str, http: aiohttp.ClientSession, url: str, fleet: SwingFleet
) -> None:
    async with http.get(f"{url}/status") as reply:
        status = await reply.json()
    for change in reversed(status["balance"]["changes"]):
        at = fleet.now - (status["at"] - change["at"]) * fleet.speedup
        print(f"{name} at {at:.0f} s, a new {change['role']}: {change['reason']}", file=sys.stderr)


async def play(name: str, options: argparse.Namespace) -> dict[str, float]:
    phases = [PHASES[each] for each in LOADS["mixed" if name == "steady" else options.swing_load]]
    case = Scenario(trace(phases, options.phase_secs, options.seed), PREFILL_RATE)
    fleet = SwingFleet(case, options.speedup)
    prefills = {"balancer": 4, "told": 4, "steady": 2}.get(name) or int(name.partition("+")[0])
    engines = [Switcher(fleet, "prefill" if n < prefills else "decode") for n in range(ENGINES)]
    runners = [await engine.start() for engine in engines]
    addresses = [f"127.0.0.1:{runner.addresses[0][1]}" for runner in runners]
    command = (
        f"{peers.command(peers.OURS)} --balance-window-secs {WINDOW_S / fleet.speedup}"
        f" --balance-roles {'on' if name in ('balancer', 'steady') else 'off'}"
        f" --health-check-interval-secs {PROBE_S / fleet.speedup}"
    )
    command += "".join(
        f" --{each.role} {address}" for each, address in zip(engines, addresses, strict=True)
    )
    told = {n * options.phase_secs: phase for n, phase in enumerate(phases) if name == "told"}
    schedules = [
        {at: "prefill" if n < phase.best_prefills else "decode" for at, phase in told.items()}
        for n in range(ENGINES)
    ]
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    with router(command, [], []) as (url, _):
        async with aiohttp.ClientSession(connector=connector) as http:
            await until_it_serves(http, url)
            await asyncio.sleep(4)  # The balancer starts once the registry has settled.
            fleet.started = time.monotonic()
            telling = (
                tell(http, f"{url}/workers/{address}/role", fleet, roles)
                for address, roles in zip(addresses, schedules, strict=True)
            )
            outcomes, *_ = await asyncio.gather(send(http, url, fleet), *telling)
            if name in ("balancer", "steady"):
                await print_changes(name, http, url, fleet)
    for runner in runners:
        await runner.cleanup()
    later = sum(at > options.phase_secs for at in fleet.switched_at)
    changes = {"changes": len(fleet.switched_at), "after phase 1": later}
    return summary(case, outcomes, fleet.speedup) | changes


def _run(name: str, options: argparse.Namespace) -> dict[str, float]:
    return uvloop.run(play(name, options))


def compare(options: argparse.Namespace) -> tuple[dict[str, dict[str, float]], list[str]]:
    """Each fleet's figures, and the targets that were missed among the fleets that ran."""
    with ProcessPoolExecutor(options.jobs) as pool:
        figures = pool.map(_run, options.fleets, itertools.repeat(options))
        rows = dict(zip(options.fleets, figures, strict=True))
    on_time = {name: row["on time %"] for name, row in rows.items()}
    held = {f"no error with {name}": not rows[name]["errors"] for name in rows if "+" not in name}
    if "steady" in rows:
        held["no change once a steady load has lasted a phase"] = not rows["steady"][
            "after phase 1"
        ]
    for name in rows if "balancer" in rows else ():
        if name == "told":
            is_near = on_time["balancer"] >= on_time[name] - MOST_POINTS_BEHIND
            held[f"coming within {MOST_POINTS_BEHIND} points of the told fleet"] = is_near
        elif "+" in name:
            held[f"more on time than {name}"] = on_time["balancer"] > on_time[name]
    return rows, [f"swing missed its target of {goal}" for goal, holds in held.items() if not holds]
