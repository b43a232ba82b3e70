"""What a seed makes: two prefills and two decodes of any layout, their traffic, and the faults."""

import itertools
from collections import Counter
from dataclasses import dataclass

from router.scheduler.shares import Share
from testing.simulation.checker import Checker, require
from testing.simulation.ranks import VOCABULARY, close_pair
from testing.simulation.registry import Registry
from testing.simulation.router import Request, Router
from testing.simulation.workers import Worker
from testing.simulation.world import World
from workers.messages import Failed
from workers.settings import WorkerSettings

RANK_FAULTS = ("kill", "freeze", "raise", "hang")
LINK_FAULTS = ("close-link", "mute-link", "cut-kv", "mute-kv")
FAULTS = (*RANK_FAULTS, "kill-node", "freeze-node", "drain", *LINK_FAULTS)
PHASES = (
    *("submit", "Hello", "Ask", "Grant", "Connect", "Built", "Join", "Meet", "Claim", "Forward"),
    *("Gather", "Offer", "Accept", "Transfer", "Scatter", "Commit", "Leave"),
)
"""A fault strikes, or a client leaves, as a worker sends this op or gets this message."""
SETTLE_S = {"freeze": 3.5, "hang": 13, "mute-link": 4.5, "mute-kv": 6}
"""How long a fault may take to be noticed."""
SHARES = (Share("light"), Share("heavy", weight=4), Share("urgent", priority=1))
START_S, DEADLINE_S = 1.5, 60.0
LONGEST = 40


@dataclass
class Fault:
    kind: str
    worker: Worker
    rank: int | None
    phase: str
    at: float

    def __str__(self):
        return f"{self.kind} of {self.worker}, rank {self.rank}, at {self.phase}"


class Cluster:
    def __init__(self, seed, workers=2):
        self.world = World(seed)
        self._rng = rng = self.world.rng
        self.serial = rng.random() < 0.5
        self.checker, self.router = Checker(self), Router(self)
        self.registry, self.registry_faulted = Registry(self), False
        self.current, self.started, self.faults = {}, [], []
        self._boots, self._restarts = itertools.count(), 0
        self._prefixes = [self._tokens(rng.randint(1, 16)) for _ in range(3)]
        self._seen, self._planned = Counter(), {}
        self._quiet_from = 0.0
        for role, number in itertools.product(("prefill", "decode"), range(1, workers + 1)):
            self.start(self._settings(role, number))

    def _settings(self, role, number):
        rng = self._rng
        tp_size, pp_size = rng.choice([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2), (2, 2)])
        return WorkerSettings(
            model_path="toy",
            disaggregation_mode=role,
            host=f"{role}{number}",
            tp_size=tp_size,
            pp_size=pp_size,
            dist_init_addr="leader:1",
            watchdog_timeout=4,
            link_timeout=6,
            room_timeout=10,
            nnodes=rng.choice([1, tp_size * pp_size]),
            page_size=rng.choice([1, 2, 4, 8]),
            max_total_tokens=rng.choice([LONGEST + 8, 2 * LONGEST, 10 * LONGEST]),
            max_running_requests=rng.choice([2, 64]),
            chunked_prefill_size=rng.choice([4, 16, 64]),
            handoff_piece_tokens=rng.choice([3, 16, 64]),
        )

    def start(self, settings):
        self.current[settings.host] = Worker(self, settings, next(self._boots))
        self.started.append(self.current[settings.host])
        return self.started[-1]

    def exited(self, worker):
        self.router.worker_exited(worker)
        self.registry.suspect(worker.id)
        self._soon(self._rng.choice([0.05, 0.5, 2]), self.start, worker.settings)

    def _soon(self, delay, action, *arguments):
        """The run lasts until this has happened, and the registry has had time to see it."""
        self._quiet_from = max(self._quiet_from, self.world.now + delay + 3.5)
        self.world.after(delay, action, *arguments)

    # Traffic

    def _tokens(self, count):
        return [self._rng.randrange(VOCABULARY) for _ in range(count)]

    def _arrive(self, name):
        rng = self._rng
        prompt = rng.choice([*self._prefixes, [0]]) + self._tokens(rng.choice([0, 1, 5, 12]))
        request = Request(name, prompt, rng.choice([1, 2, 6, 12]), rng.choice(SHARES))
        self.router.serve(request)
        is_held = not (request.attempt or request.ends)
        if is_held and rng.random() < 0.2:
            self.router.end(request, "cancelled")

    def _cancel(self, worker, phase):
        aboard = {sequence.job.rid for sequence in worker.engine.scheduler.live}
        if candidates := [r for r in self.router.requests if r.name in aboard and not r.ends]:
            request = self._rng.choice(candidates)
            self.router.end(request, "cancelled")
            self.world.after(1.0, self.checker.cancelled_a_second_ago, request)

    # Faults

    def _on_phase(self, phase, worker):
        self._seen[phase] += 1
        if phase == "Offer":
            self.checker.offered()
        for action in self._planned.pop((phase, self._seen[phase]), ()):
            self.world.after(self._rng.random() * 0.002, action, worker, phase)

    def _plan(self, action):
        phase = self._rng.choice(PHASES)
        rare = phase in ("Hello", "Ask", "Grant", "Connect", "Built", "Leave")
        self._planned.setdefault((phase, self._rng.randint(1, 3 if rare else 12)), []).append(
            action
        )

    def _strike(self, worker, phase):
        rng = self._rng
        if rng.random() < 0.3:  # its peer, or a bystander
            worker = rng.choice(list(self.current.values()))
        if not worker.alive or worker.frozen or worker.state != "ready":
            return
        kind = rng.choice(FAULTS)
        rank = rng.choice(worker.ranks) if kind in RANK_FAULTS else None
        self.faults.append(Fault(kind, worker, rank and rank.shard.rank, phase, self.world.now))
        self.world.note(self.faults[-1])
        self._soon(SETTLE_S.get(kind, 0), lambda: None)
        if rank:
            self._strike_rank(worker, rank, kind)
        elif kind == "kill-node":
            worker.exit()
        elif kind == "drain":
            worker.drain()
        elif kind == "freeze-node":
            worker.frozen = True
            self._soon(rng.choice([0.5, 3.5, 7]), rng.choice([worker.thaw, worker.exit]))
        elif worker.connections:
            self._strike_link(rng.choice(list(worker.connections.values())), kind)

    def _strike_rank(self, worker, rank, kind):
        if kind == "kill":
            rank.die()
            worker.later(self._rng.random() * 0.2, worker.lost, rank.shard.rank)
        elif kind == "freeze":
            rank.frozen = True
        else:
            rank.stall()
            if kind == "raise":
                rank.report(Failed("forward", "RuntimeError", "", consequence=False))

    def _strike_link(self, connection, kind):
        if kind == "close-link":
            connection.close("prefill", "decode")
        elif kind == "cut-kv":
            for pair in connection.groups.values():
                close_pair(pair)
        elif kind == "mute-kv":
            for pair in connection.groups.values():
                pair.muted = True
        else:
            for pipe in connection.pipes.values():
                pipe.cut = True

    def _strike_registry(self):
        self.registry_faulted, outage = True, self._rng.choice([0.3, 3, 6])
        self.world.note(f"the registry is away for {outage} s")
        if self._rng.random() < 0.5:
            self.registry.frozen = True
            self._soon(outage, self.registry.thaw)
        else:
            self.registry.alive = False
            self._soon(outage, lambda: setattr(self, "registry", Registry(self)))

    # The run

    def run(self):
        rng, world = self._rng, self.world
        world.on_phase = self._on_phase
        for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 4])):
            self._plan(self._strike)
        for _ in range(rng.choice([0, 2, 6])):
            self._plan(self._cancel)
        if rng.random() < 0.15:
            world.after(START_S + rng.random(), self._strike_registry)
        # A burst, and then stragglers, who show where the router sends work after the faults.
        burst = rng.choice([0.01, 0.3, 1.0])
        arrivals = [rng.random() * burst for _ in range(16)] + [rng.random() * 7 for _ in range(5)]
        # A second burst comes once the scheduler has learnt enough to hold some of it.
        arrivals += [burst + rng.random() * 2] * rng.choice([0, 0, 16])
        for number, at in enumerate(arrivals):
            world.after(START_S + at, self._arrive, f"request{number}")
        world.run_until(START_S + max(arrivals))
        while self._unsettled():
            require(world.now < DEADLINE_S, 1, f"{self._unsettled()} hung")
            world.run_until(world.now + 0.25)
        world.on_phase = lambda phase, worker: None
        world.run_until(world.now + 1.0)
        while self._unsettled():
            world.run_until(world.now + 0.25)
        self.checker.at_the_end()
        return self

    def _unsettled(self):
        open_requests = [request.name for request in self.router.requests if not request.ends]
        return open_requests or self.world.now < self._quiet_from


def simulate(seed, echo=False):
    """Raises `Broken`. With `echo`, prints the history."""
    cluster = Cluster(seed)
    cluster.world.echo = echo
    return cluster.run()
