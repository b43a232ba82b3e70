"""What a seed makes: four workers of any layout, their traffic, changes of role and faults."""

import itertools
from collections import Counter
from dataclasses import dataclass

from router.scheduler.shares import Share
from testing.simulation import roles
from testing.simulation.checker import Checker, require
from testing.simulation.ranks import VOCABULARY, close_pair
from testing.simulation.registry import Registry
from testing.simulation.router import Request, Router
from testing.simulation.workers import Worker
from testing.simulation.world import BALANCE, Broken, World
from workers.messages import Failed
from workers.settings import WorkerSettings

RANK_FAULTS = ("kill", "freeze", "raise", "hang")
LINK_FAULTS = ("close-link", "mute-link", "cut-kv", "mute-kv")
FAULTS = (*RANK_FAULTS, "kill-node", "freeze-node", "drain", *LINK_FAULTS)
PHASES = (
    *("submit", "Hello", "Ask", "Grant", "Connect", "Built", "Join", "Meet", "Claim", "Forward"),
    *("Gather", "Offer", "Accept", "Transfer", "Scatter", "Commit", "Leave", "changing", "changed"),
)
"""A fault strikes, a role changes or a client leaves as a worker sends this op, gets this message,
or begins or ends a change of role."""
_CHANCES = dict.fromkeys(("Hello", "Ask", "Grant", "Connect", "Built", "Leave"), 3)
_CHANCES |= {"changing": 2, "changed": 2}
"""How often a history is likely to pass a phase, where that is under 12 times."""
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
        self.serial, self.recurrent = rng.random() < 0.5, seed % 3 == 2
        self.chooser = (
            rng.choices([None, "operator", "balancer"], [9, 7, 4])[0] if workers else None
        )
        """Who changes roles in this history."""
        self.checker, self.router = Checker(self), Router(self)
        self._start_registry()
        self.registry_faulted = False
        self.current, self.started, self.faults, self.changes = {}, [], [], []
        self._boots, self._names = itertools.count(), itertools.count()
        self._prefixes = [self._tokens(rng.randint(1, 16)) for _ in range(3)]
        self._seen, self._planned = Counter(), {}
        self._quiet_from = 0.0
        for role, number in itertools.product(("prefill", "decode"), range(1, workers + 1)):
            self.start(self._settings(role, number))

    def _start_registry(self):
        self.registry = Registry(self)
        if self.chooser == "balancer":
            roles.Balancing(self, self.registry)

    def _settings(self, role, number):
        rng = self._rng
        mode = "auto" if self.chooser == "balancer" and rng.random() < 0.7 else role
        tp_size, pp_size = rng.choice([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2), (2, 2)])
        return WorkerSettings(
            model_path="toy",
            disaggregation_mode=mode,
            host=f"{mode}{number}" if mode == role else f"auto{len(self.started)}",
            port=rng.randrange(30000, 30100),  # This varies the order of the workers' ids.
            tp_size=tp_size,
            pp_size=pp_size,
            dist_init_addr="leader:1",
            watchdog_timeout=4,
            link_timeout=6,
            room_timeout=10,
            drain_timeout=rng.choice([120, 120, 0.6]),
            disable_overlap_schedule=rng.random() < 0.25,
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

    def _arrive(self, name=None):
        rng, name = self._rng, name or f"request{next(self._names)}"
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

    # Roles

    def _change_role(self, worker, phase):
        if self._rng.random() < 0.3 or worker.roles.next:
            worker = self._rng.choice(list(self.current.values()))
        roles.swap_by_hand(self, worker, phase)

    def change_begun(self, change):
        """Requests arrive while the old role is refused, and while routers learn of the new one."""
        self.changes.append(change)
        if self._rng.random() < 0.2:
            self._strike_registry()  # The router then goes on sending legs of the old role.
        for _ in range(5 if len(self.changes) <= 2 else 0):
            self._soon(self._rng.uniform(0.3, 1.0), self._arrive)

    def change_ended(self):
        self._soon(0, lambda: None)

    # Faults

    def _on_phase(self, phase, worker):
        self._seen[phase] += 1
        if phase == "Offer":
            self.checker.offered()
        for action in self._planned.pop((phase, self._seen[phase]), ()):
            self.world.after(self._rng.random() * 0.002, action, worker, phase)

    def _plan(self, action):
        phase = self._rng.choice(PHASES if self.chooser else PHASES[:-2])
        occasion = self._rng.randint(1, _CHANCES.get(phase, 12))
        self._planned.setdefault((phase, occasion), []).append(action)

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
        if self.registry_faulted:
            return
        self.registry_faulted, outage = True, self._rng.choice([0.3, 3, 6])
        self.world.note(f"the registry is away for {outage} s")
        if self._rng.random() < 0.5:
            self.registry.frozen = True
            self._soon(outage, self.registry.thaw)
        else:
            self.registry.alive = False
            self._soon(outage, self._start_registry)

    # The run

    def run(self):
        rng, world = self._rng, self.world
        world.on_phase = self._on_phase
        for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 4])):
            self._plan(self._strike)
        for _ in range(rng.choice([0, 2, 6])):
            self._plan(self._cancel)
        for _ in range(rng.choice([1, 2, 4]) if self.chooser == "operator" else 0):
            self._plan(self._change_role)
        if rng.random() < 0.15:
            world.after(START_S + rng.random(), self._strike_registry)
        # A burst, and then stragglers, who show where the router sends work after the faults.
        burst = rng.choice([0.01, 0.3, 1.0])
        arrivals = [rng.random() * burst for _ in range(16)] + [rng.random() * 7 for _ in range(5)]
        # A second burst comes once the scheduler has learnt enough to hold some of it.
        arrivals += [burst + rng.random() * 2] * rng.choice([0, 0, 16])
        for at in arrivals:
            world.after(START_S + at, self._arrive)
        world.run_until(START_S + max(arrivals))
        self._settle()
        world.on_phase = lambda phase, worker: None
        world.run_until(world.now + 1.0)
        self._settle()
        self.checker.at_the_end()
        return self

    def _settle(self):
        world = self.world
        while True:
            busy = [request.name for request in self.router.requests if not request.ends]
            busy += [str(w) for w in self.current.values() if w.alive and w.roles.next]
            lacks_a_role = self.chooser == "balancer" and roles.lacks_a_role(self)
            if not (busy or lacks_a_role or world.now < self._quiet_from):
                return
            if world.now >= DEADLINE_S:
                require(not lacks_a_role, BALANCE, "a role that had no worker was given none")
                raise Broken(1, f"{busy or 'the changes of role'} hung")
            world.run_until(world.now + 0.25)


def simulate(seed, echo=False):
    """Raises `Broken`. With `echo`, prints the history."""
    cluster = Cluster(seed)
    cluster.world.echo = echo
    return cluster.run()
