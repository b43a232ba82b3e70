"""One edge process, as its parent sees it."""

import asyncio
import contextlib
import signal
import socket
import subprocess
from collections.abc import Callable, Iterator
from typing import Any

from pdcore.processes import child_environment, python_command
from router.processes import messages as m
from router.processes.channel import Channel, receive_socket, send_socket
from router.processes.edge import SETTINGS_VARIABLE

_FOR_THE_PARENT = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
"""A terminal and systemd send these to every process. An edge inherits them as blocked."""


class Child:
    """Starts the process. Raises OSError. Add to `handlers`, and then call `connect`."""

    def __init__(self, number: int, settings: str, on_close: Callable[["Child"], None]) -> None:
        self.number, self.connections = number, 0
        self.has_answered = self.is_lost = self.is_lagging = False
        self.pinged_at: float | None = None
        """When the ping that it has yet to answer was sent."""
        self.pong = asyncio.Event()
        self.cut_paths: set[str] = set()
        """The ids of the workers that it has said it cannot reach."""
        self.handlers: dict[type, Callable[[Any], object]] = {}
        self.channel = Channel(m.ToParent, self._handle, lambda: on_close(self))
        self._messages, their_messages = socket.socketpair()
        # The parent keeps both of these, so that it can take back what the edge has not taken.
        self.sockets, self._their_sockets = socket.socketpair()
        self.sockets.setblocking(False)
        self._their_sockets.setblocking(False)
        descriptors = their_messages.fileno(), self._their_sockets.fileno()
        command = python_command("router.processes", *map(str, (number, *descriptors)))
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FOR_THE_PARENT)
        try:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                env=child_environment({SETTINGS_VARIABLE: settings}),
                pass_fds=descriptors,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            their_messages.close()

    async def connect(self) -> None:
        await self.channel.connect(self._messages)

    @property
    def is_serving(self) -> bool:
        return self.has_answered and not self.is_lost

    def give(self, connection: socket.socket) -> bool:
        """False if the edge has too many connections that it has yet to take."""
        try:
            send_socket(self.sockets, connection)
        except OSError:
            return False
        self.connections += 1
        return True

    def take_back(self) -> Iterator[socket.socket]:
        """The connections that it was given and has not taken. Nothing of them has been read."""
        with contextlib.suppress(OSError):
            while True:
                connection, _ = receive_socket(self._their_sockets)
                self.connections -= 1
                yield connection

    def close_sockets(self) -> None:
        self.sockets.close()
        self._their_sockets.close()

    def _handle(self, message: m.Message) -> None:
        if not self.is_lost:
            self.handlers[type(message)](message)
