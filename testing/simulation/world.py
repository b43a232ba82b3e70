"""Virtual time, and processes that can be frozen or killed."""

import heapq
import itertools
import random
import zlib

from pdcore.tasks import AwakeClock


class Broken(AssertionError):
    """A history broke one of the seven promises."""

    def __init__(self, promise, how):
        super().__init__(f"promise {promise}: {how}")
        self.promise = promise


class World:
    def __init__(self, seed):
        self.rng, self.now = random.Random(seed), 0.0
        self.digest = 0
        """Of everything noted, with its time. Two runs of a seed must agree on it."""
        self.on_phase = lambda phase, worker: None
        self.echo = False
        self._events, self._order = [], itertools.count()
        self._latency = self.rng.choice([0.0002, 0.002, 0.01])

    def after(self, delay, action, *arguments):
        heapq.heappush(self._events, (self.now + delay, next(self._order), action, arguments))

    def latency(self):
        """Mostly short, and now and then long enough to overtake or be overtaken."""
        slow = self.rng.random() < 0.02
        return self.rng.random() * (0.1 if slow else self._latency)

    def note(self, text):
        self.digest = zlib.crc32(f"{self.now:.6f} {text}".encode(), self.digest)
        if self.echo:
            print(f"{self.now:9.4f} {text}")

    def run_until(self, end):
        while self._events and self._events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = end


class Process:
    """What comes for a frozen process waits for its thaw. What comes for a dead one is lost."""

    def __init__(self, world):
        self.world, self.alive, self.frozen = world, True, False
        self.clock = AwakeClock(source=lambda: world.now)
        self._held = []

    def run(self, action, *arguments):
        if self.frozen:
            self._held.append((action, arguments))
        elif self.alive:
            action(*arguments)

    def later(self, delay, action, *arguments):
        self.world.after(delay, self.run, action, *arguments)

    def every(self, interval, action):
        def again():
            self.later(interval, again)
            action()

        self.later(self.world.rng.random() * interval, again)

    def thaw(self):
        held, self._held, self.frozen = self._held, [], False
        for action, arguments in held:
            self.run(action, *arguments)


class Pipe:
    """One direction of a TCP connection: late, but in order, until it is cut."""

    def __init__(self, receiver, local=False):
        self._receiver, self._local, self._free_at, self.cut = receiver, local, 0.0, False

    def send(self, action, *arguments):
        world = self._receiver.world
        delay = world.rng.random() * 0.0002 if self._local else world.latency()
        self._free_at = max(self._free_at, world.now + delay) + 1e-9
        world.after(self._free_at - world.now, self._arrive, action, arguments)

    def _arrive(self, action, arguments):
        if not self.cut:
            self._receiver.run(action, *arguments)
