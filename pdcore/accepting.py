"""Accepts connections from a listener, many at a time.

uvloop's own server takes one in each turn of the loop. A turn that streams to thousands of clients
is long, and new requests and health probes would wait in the backlog for many seconds.
"""

import asyncio
import contextlib
import logging
import math
import resource
import socket
import ssl
from collections.abc import Callable

from pdcore.errors import OWN_LIMITS, describe
from pdcore.tasks import Tasks

log = logging.getLogger(__name__)

MOST_AT_ONCE = 256
CROWDED = 0.75
"""Idle connections are closed once this share of the limit on open files is in use. The rest is
kept for health checks and for the service's own outgoing connections."""
REST_S = 0.1
"""At a limit such as that of open files, connections are left in the backlog for this long."""


class Acceptor:
    """Starts at once, and owns the listener. `tasks` owns the connections not yet set up.

    `make_room` closes connections that can be spared, and returns how many.
    """

    def __init__(
        self,
        listener: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
        tasks: Tasks,
        make_room: Callable[[], int] = lambda: 0,
    ) -> None:
        self._listener, self._protocol, self._tls, self._tasks = listener, protocol, tls, tasks
        self._loop = asyncio.get_running_loop()
        self._rest: asyncio.TimerHandle | None = None
        self._make_room, self._made_room_at, self._warned_at = make_room, -math.inf, -math.inf
        self._handshakes: dict[asyncio.Task[None], None] = {}  # The oldest comes first.
        listener.setblocking(False)
        self._watch()

    def close(self) -> None:
        if self._rest:
            self._rest.cancel()
        self._loop.remove_reader(self._listener)
        self._listener.close()

    def next_socket(self) -> socket.socket:
        """Raises OSError if there is none."""
        return self._listener.accept()[0]

    def set_up(self, connection: socket.socket, protocol: asyncio.Protocol) -> asyncio.Task[None]:
        task = self._tasks.start(self._connect(connection, protocol), "a new connection")
        if self._tls:
            self._handshakes[task] = None
            task.add_done_callback(self._handshakes.pop)
        return task

    def _watch(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        for _ in range(MOST_AT_ONCE):
            try:
                connection = self.next_socket()
            except OSError as error:  # Usually none is waiting, or one has already left.
                if error.errno in OWN_LIMITS:
                    self._relieve(f"cannot take a connection for now: {describe(error)}")
                    self._loop.remove_reader(self._listener)
                    self._rest = self._loop.call_later(REST_S, self._watch)
                return
            self.set_up(connection, self._protocol())
            # The kernel gives out the lowest free descriptor, so its number counts the open files.
            if 0 < CROWDED * limit < connection.fileno():
                self._relieve(f"most of the limit of {limit} open files is in use")
                return

    def _relieve(self, why: str) -> None:
        now = self._loop.time()
        if now - self._made_room_at >= REST_S / 2:
            # A client that never finishes its TLS handshake is not yet one of the server's.
            stalled = list(self._handshakes)[: len(self._handshakes) // 2]
            for task in stalled:
                task.cancel()
            self._made_room_at, closed = now, len(stalled) + self._make_room()
            if now - self._warned_at > 10:
                self._warned_at = now
                log.warning("%s; %d idle connections were closed", why, closed)

    async def _connect(self, connection: socket.socket, protocol: asyncio.Protocol) -> None:
        with contextlib.suppress(OSError):  # A failed TLS handshake closes the socket itself.
            await self._loop.connect_accepted_socket(lambda: protocol, connection, ssl=self._tls)
