"""Workers under a load that is given in workers' worth of each role, on virtual time."""

import random

from bootstrap.records import Load, ModelDemand, Worker
from bootstrap.roles.balancer import Balancer, BalanceRules

RATE, PLACES, CHANGE_S = 10_000, 100, 3


class Fleet:
    """`roles` has a letter for each worker. Every balancer sees it all, and is obeyed."""

    def __init__(self, roles, mode=None, balancers=("",), seed=0, **fields):
        self.workers, self.now, self.changes = {}, 0, []
        self.balancers = [Balancer(BalanceRules(mode), own_id) for own_id in balancers]
        self.held_tokens, self.gap, self.reports, self.obeys = 0, 0.0, True, True
        self.places, self.waiting = PLACES, 0
        self._ends, self._dice = {}, random.Random(seed)
        for letter in roles:
            self.add(letter, **fields)

    def add(self, letter, **fields):
        name = f"w{len(self.workers)}"
        about = {"model": "m", "dialect": "native", "state": "ready"}
        about |= {"auto_role": True, "can_change_role": True} | fields
        role = {"p": "prefill", "d": "decode", "b": "both"}[letter]
        self.workers[name] = Worker(id=name, url=f"http://{name}", role=role, **about)

    def set(self, *names, **fields):
        for name in names:
            self.workers[name] = self.workers[name].model_copy(update=fields)

    def ready(self, role):
        return [w.id for w in self.workers.values() if w.role == role and w.routable]

    @property
    def split(self):
        return len(self.ready("prefill")), len(self.ready("decode"))

    @property
    def advice(self):
        return self.balancers[0].advice[0]

    def run(self, seconds, prefill=0.0, decode=0.0, noise=0.0):
        """With `noise`, each role's load strays by about that share, anew every 10 s."""
        for second in range(seconds):
            self.now += 1
            if second % 10 == 0:
                loads = [each * self._dice.gauss(1, noise) for each in (prefill, decode)]
            for name in [name for name, at in self._ends.items() if at <= self.now]:
                del self._ends[name]
                self.set(name, role=self.workers[name].next_role, next_role=None, state="ready")
            demands = self._apply(*loads)
            view = dict(self.workers)
            for balancer in self.balancers:
                for change in balancer.step(view, demands, self.now):
                    self._deliver(balancer, change)
        return self

    def _apply(self, prefill, decode):
        prefills, decodes = self.ready("prefill"), self.ready("decode")
        busy = [name for n, name in enumerate(prefills) if self._dice.random() < prefill - n]
        for name in prefills:
            self.set(name, load=Load(running=name in busy, waiting_tokens=8000 * (name in busy)))
        for name in decodes:
            running = min(self.places, round(self.places * decode / len(decodes)))
            room = {"max_running": self.places, "total_tokens": 10**6}
            self.set(name, load=Load(running=running, waiting=self.waiting, **room))
        demand = ModelDemand(
            held_tokens=self.held_tokens,
            computing=dict.fromkeys(busy, 8000),
            prefill_rate=RATE,
            token_gaps=dict.fromkeys(decodes, self.gap),
        )
        return [{"m": demand}] if self.reports else []

    def _deliver(self, balancer, change):
        name, role = change.worker.id, change.request.role
        self.changes.append((self.now, name, role))
        if not self.obeys:
            balancer.refused(change, self.now)
        elif name not in self._ends:
            self._ends[name] = self.now + CHANGE_S
            self.set(name, state="starting", next_role=role)
