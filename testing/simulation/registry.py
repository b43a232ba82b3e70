"""The registry's real table, with simulated heartbeats and probes."""

import contextlib

from bootstrap.state.probe_results import ProbeResult
from bootstrap.state.rules import ProbeRules
from bootstrap.state.table import Table
from pdcore.errors import ApiError
from testing.simulation.router import host_of
from testing.simulation.world import Pipe, Process


class Registry(Process):
    def __init__(self, cluster):
        super().__init__(cluster.world)
        self._cluster, self._feed = cluster, Pipe(cluster.router)
        self.table = Table(ProbeRules(), self._changed, wall=lambda: self.world.now)
        self.heard_at = {}
        self.every(0.1, self._tick)

    def _changed(self, worker_id, worker):
        self._feed.send(self._cluster.router.worker_changed, worker_id, worker)

    def send(self, beat):
        """Heartbeats can overtake each other, and a last one can outlast its worker's restart."""
        late = self.world.rng.random() < (0.02 if beat.state == "ready" else 0.3)
        delay = self.world.rng.random() * 3 if late else self.world.latency()
        self.later(delay, self._heard, beat)

    def _heard(self, beat):
        self.heard_at[beat.worker.url] = self.world.now
        with contextlib.suppress(ApiError):
            self.table.heartbeat(beat, self.clock())

    def suspect(self, worker_id, incident=None):
        self.later(
            self.world.latency(), lambda: self.table.suspect(worker_id, self.clock(), incident)
        )

    def _tick(self):
        for probe in self.table.tick(self.clock()):
            self._probe(probe)

    def _probe(self, probe):
        worker, unanswered = self._cluster.current[host_of(probe.spec.url)], [probe]

        def report(result):
            if unanswered:
                self.table.report(unanswered.pop(), result, self.clock())

        def answer():
            self.later(
                self.world.latency(), report, ProbeResult("healthy", heartbeat=worker.heartbeat())
            )

        def expire():
            if (
                left := probe.started + probe.timeout - self.clock()
            ) > 0:  # it was frozen meanwhile
                self.later(left + 1e-6, expire)
            else:
                report(ProbeResult("silent", "no answer"))

        if worker.alive:
            worker.later(self.world.latency(), answer)
            self.later(probe.timeout, expire)
        else:
            self.later(self.world.latency(), report, ProbeResult("refused", "connection refused"))
