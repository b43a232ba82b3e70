"""Simulated workers with no router, on virtual time."""

import itertools

from testing.simulation.scenario import Cluster
from workers.engine.jobs import Job, RoomAddress
from workers.settings import WorkerSettings


class Fleet:
    def __init__(self, serial=False):
        self.cluster, self._numbers = Cluster(0, workers=0), itertools.count(1)
        self.cluster.serial, self.world = serial, self.cluster.world
        self.world.latency = lambda: 0.0002

    def add(self, role, token_s=0.001, **flags):
        flags = {"max_total_tokens": 4096, "chunked_prefill_size": 100, "page_size": 4} | flags
        name = f"{role}{next(self._numbers)}"
        settings = WorkerSettings(model_path="toy", disaggregation_mode=role, host=name, **flags)
        worker = self.cluster.start(settings)
        worker.seconds_for = lambda op: (
            token_s * sum(c.end - c.start for c in op.chunks + op.decodes)
        )
        return worker

    def ask(self, prefill, decode, length=4, max_tokens=1):
        """The decode's replies, each with the seconds since the request."""
        room, sent, replies = next(self._numbers), self.world.now, []
        address = RoomAddress(str(prefill), 8998, room)
        job = Job([1] * length, max_tokens, cache_salt=str(room), room=address)
        prefill.submit(Leg(job, lambda _: None))
        decode.submit(Leg(job, lambda reply: replies.append((self.world.now - sent, reply))))
        return replies

    def wait(self, seconds):
        self.world.run_until(self.world.now + seconds)


class Leg:
    def __init__(self, job, reply):
        self.job, self.reply = job, reply
