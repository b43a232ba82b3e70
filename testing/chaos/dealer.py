"""Deals the faults out, several at a time, and reports on the run."""

import asyncio
import random
import time
from collections import Counter

from tabulate import tabulate

from testing.chaos.clients import Clients
from testing.chaos.faults import LOSSES, VICTIMS, Faults
from testing.chaos.stage import Stage
from testing.waiting import until

AT_ONCE = 3
MEMORY_SLACK = 1.1
"""How much larger a process may be in the last quarter of a run than in the second."""
SETTLED_S = 120
"""In a shorter run, caches and heaps are still filling, and memory is only reported."""


def schedule(kinds, count, rng):
    """Rounds that each have every kind once."""
    rounds = (rng.sample(kinds, len(kinds)) for _ in range(-(-count // len(kinds))))
    return [kind for each in rounds for kind in each][:count]


async def run(cluster, count=None, seed=0, host=None):
    """Strike `count` faults, or one of each kind. Silent loss needs `host`, a `LossyHost`."""
    rng, stage = random.Random(seed), Stage(cluster, host)
    kinds = [kind for kind in VICTIMS if host or kind not in LOSSES]
    planned, faults = schedule(kinds, count or len(kinds), rng), Faults(stage, rng, host)
    try:
        await cluster.ready()
        async with Clients(stage.router.url, faults.crashes).running() as clients:
            started = time.monotonic()
            async with asyncio.TaskGroup() as group:
                following = group.create_task(stage.follow_memory())
                overlapped = await _deal(planned, stage, faults, clients, rng)
                following.cancel()
        seconds = time.monotonic() - started
        await asyncio.gather(*(worker.at_rest() for worker in cluster.workers))
        counts = {
            name: round(await stage.router.metric(f"pdgate_router_{name}_total"))
            for name in ("retries", "resumes", "fallbacks")
        }
    finally:
        stage.close()
    print(f"{len(planned)} faults in {seconds:.0f} s, of which {overlapped} began during another")
    print(dict(Counter(planned)))
    print(f"{clients.answered} answers, all equal to an unbroken run's; no page in use; {counts}")
    print(tabulate([(n, reason) for reason, n in clients.others.items()], ["Other requests", ""]))
    memory = stage.memory()
    rows = [(name, *sizes) for name, sizes in memory.items()]
    print(tabulate(rows, ["MiB, by quarter of the run", 1, 2, 3, 4], floatfmt=".0f"))
    growing = [name for name, sizes in memory.items() if sizes[3] > MEMORY_SLACK * sizes[1]]
    assert seconds < SETTLED_S or not growing, f"memory has not levelled off: {growing}"
    return counts


async def _deal(planned, stage, faults, clients, rng):
    """No victim has two faults at once. Returns how many faults began during another."""
    victims = {"exposed": stage.exposed, "workers": stage.cluster.workers, "logs": stage.logs}
    victims |= {"registry": [stage.registry], "router": [stage.router]}
    busy, overlapped = set(), 0

    async def strike(kind, victim):
        try:
            await faults.strike(kind, victim, clients)
            await clients.go_on()
        except Exception as error:
            error.add_note(f"during {kind} of {getattr(victim, 'url', 'a log')}")
            raise
        busy.remove(victim)

    async with asyncio.TaskGroup() as group:
        for number, kind in enumerate(planned, 1):

            def free(kind=kind):
                return len(busy) < AT_ONCE and [v for v in victims[VICTIMS[kind]] if v not in busy]

            victim = rng.choice(await until(free, "a fault to end", timeout=600))
            overlapped += bool(busy)
            busy.add(victim)
            where = getattr(victim, "url", "")
            print(f"{number:>4} {kind:<18}{where:<24}{clients.answered:>7} answers", flush=True)
            group.create_task(strike(kind, victim))
            await asyncio.sleep(rng.random() * 0.5)
    return overlapped
