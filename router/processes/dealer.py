"""Accepts the clients' connections in the parent, and spreads them evenly over the edges.

SO_REUSEPORT would place them by a hash, which is uneven when they are few and kept alive, and would
keep sending them to an edge that is frozen.
"""

import asyncio
import math
import socket
from collections import deque
from collections.abc import Iterable, Sequence

from pdcore.accepting import MOST_AT_ONCE, REST_S
from pdcore.errors import OWN_LIMITS
from router.processes.child import Child

UNEVEN = 1.1
"""An edge with more than this multiple of the mean gives up connections, each after a reply."""


class Dealer:
    """It accepts at once, and closes the listener. The caller keeps `children` up to date."""

    def __init__(self, listener: socket.socket, children: Sequence[Child]) -> None:
        self._listener, self._children = listener, children
        self._loop = asyncio.get_running_loop()
        self._undealt: deque[socket.socket] = deque()
        self._rest: asyncio.TimerHandle | None = None
        self._turn = 0
        listener.setblocking(False)
        self._loop.add_reader(listener, self._accept)

    def close(self) -> None:
        if self._rest:
            self._rest.cancel()
        self._loop.remove_reader(self._listener)
        self._listener.close()
        while self._undealt:
            self._undealt.pop().close()

    def deal(self, connections: Iterable[socket.socket]) -> None:
        """Give each to the edge that has fewest. If none can take it, accepting stops a while."""
        self._undealt += connections
        while self._undealt:
            if not any(child.give(self._undealt[0]) for child in self._in_order()):
                self._pause()
                return
            self._undealt.popleft()

    def spare(self, child: Child) -> int:
        """How many connections an edge has beyond its share, as after another's restart."""
        counts = [each.connections for each in self._children if _is_prompt(each)]
        mean = sum(counts) / len(counts) if counts else child.connections
        return max(0, child.connections - max(math.ceil(mean), int(UNEVEN * mean)))

    def _in_order(self) -> list[Child]:
        children, self._turn = self._children, self._turn + 1
        serving = (child for child in children if child.is_serving)
        return sorted(
            serving,
            key=lambda c: (c.is_lagging, c.connections, (c.number - self._turn) % len(children)),
        )

    def _accept(self) -> None:
        for _ in range(MOST_AT_ONCE):
            try:
                connection, _ = self._listener.accept()
            except OSError as error:  # usually BlockingIOError, since no connection is left
                if error.errno in OWN_LIMITS:
                    self._pause()
                return
            self.deal([connection])
            if self._rest:
                return

    def _pause(self) -> None:
        if self._rest is None:
            self._loop.remove_reader(self._listener)
            self._rest = self._loop.call_later(REST_S, self._resume)

    def _resume(self) -> None:
        self._rest = None
        self._loop.add_reader(self._listener, self._accept)
        self.deal([])


def _is_prompt(child: Child) -> bool:
    return child.is_serving and not child.is_lagging
