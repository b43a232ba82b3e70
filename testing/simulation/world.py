"""Virtual time, and processes that can be frozen or killed."""

import itertools
import random
import zlib
from collections import deque
from functools import partial
from heapq import heappop, heappush

from pdcore.tasks import AwakeClock

BALANCE = "to balance"
"""The balancer's promise has no number."""


class Broken(AssertionError):
    """A history broke a promise."""

    def __init__(self, promise, how):
        super().__init__(f"promise {promise}: {how}")
        self.promise = promise


class World:
    """The events of a history. A seed makes thousands, so each takes as few calls as it can."""

    def __init__(self, seed):
        self.rng, self.now = random.Random(seed), 0.0
        self.digest = 0
        """Of everything noted, with its time. Two runs of a seed must agree on it."""
        self.on_phase = lambda phase, worker: None
        self.echo = False
        self.order = itertools.count()
        self.timed = []
        """A heap of (time, order, process, pipe, action, arguments). The middle two may be None."""
        self.due = deque()
        """The (process, action, arguments) that run before time moves on."""
        self._latency = self.rng.choice([0.0002, 0.002, 0.01])

    def after(self, delay, action, *arguments):
        heappush(self.timed, (self.now + delay, next(self.order), None, None, action, arguments))

    def latency(self):
        """Mostly short, and now and then long enough to overtake or be overtaken."""
        slow = self.rng.random() < 0.02
        return self.rng.random() * (0.1 if slow else self._latency)

    def note(self, text):
        self.absorb(str(text).encode())
        if self.echo:
            print(f"{self.now:9.4f} {text}")

    def absorb(self, data):
        self.digest = zlib.crc32(data, self.digest ^ int(self.now * 1e6))

    def run_until(self, end):
        timed, due = self.timed, self.due
        while True:
            if due:
                process, action, arguments = due.popleft()
            elif timed and timed[0][0] <= end:
                self.now, _, process, pipe, action, arguments = heappop(timed)
                if pipe is not None and pipe.cut:
                    continue
            else:
                break
            if process is None:
                action(*arguments)
            elif process.frozen:
                process.held.append((process, action, arguments))
            elif process.alive:
                action(*arguments)
        self.now = end


class Process:
    """What comes for a frozen process waits for its thaw. What comes for a dead one is lost."""

    def __init__(self, world):
        self.world, self.alive, self.frozen = world, True, False
        self.clock = AwakeClock(source=partial(getattr, world, "now"))
        self.held = []

    def later(self, delay, action, *arguments):
        world = self.world
        if delay:
            heappush(
                world.timed, (world.now + delay, next(world.order), self, None, action, arguments)
            )
        else:
            world.due.append((self, action, arguments))

    def every(self, interval, action):
        def again():
            self.later(interval, again)
            action()

        self.later(self.world.rng.random() * interval, again)

    def thaw(self):
        self.world.due += self.held
        self.held, self.frozen = [], False


class Pipe:
    """One direction of a TCP connection: late, but in order, until it is cut."""

    def __init__(self, receiver, local=False):
        self._receiver, self._local, self._free_at, self.cut = receiver, local, 0.0, False

    def send(self, action, *arguments):
        world = self._receiver.world
        at = world.now + (world.rng.random() * 0.0002 if self._local else world.latency())
        self._free_at = at = (at if at > self._free_at else self._free_at) + 1e-9
        heappush(world.timed, (at, next(world.order), self._receiver, self, action, arguments))
