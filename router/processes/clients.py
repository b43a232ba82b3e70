"""An edge's connections: taking them from the parent, and saying how many it has."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from functools import partial
from typing import cast

from aiohttp import web

from pdcore.accepting import Acceptor
from pdcore.connections import Connection, shed
from pdcore.errors import ApiError, describe
from pdcore.tasks import Tasks
from router.processes.channel import receive_socket
from router.processes.tunnel import LONGEST_S, Tunnel


class _Client(Connection):
    __slots__ = ("_on_lost", "is_counted", "tunnel")

    def __init__(self, server: web.Server, on_lost: Callable[["_Client"], None]) -> None:
        super().__init__(server)
        self._on_lost, self.is_counted = on_lost, True
        self.tunnel: Tunnel | None = None

    def connection_lost(self, error: BaseException | None) -> None:
        super().connection_lost(error)
        self._on_lost(self)


class Clients(Acceptor):
    """The parent counts each connection that it deals, and `report` corrects that count.

    A connection whose latest request was not for generation does not count. Workers' heartbeats
    would otherwise pass for load.
    """

    def __init__(
        self,
        parent: socket.socket,
        server: web.Server,
        tls: ssl.SSLContext | None,
        tasks: Tasks,
        report: Callable[[int], None],
    ) -> None:
        self.spare = 0
        """How many connections are to be closed after their next reply, so that they move."""
        self._parent, self._report = parent, report
        client = partial(_Client, server, self._forget)
        super().__init__(parent, client, tls, tasks, partial(shed, server))

    def next_socket(self) -> socket.socket:
        return receive_socket(self._parent)[0]

    def set_up(self, connection: socket.socket, protocol: asyncio.Protocol) -> asyncio.Task[None]:
        client, task = cast(_Client, protocol), super().set_up(connection, protocol)
        # After a failed TLS handshake, a protocol is told nothing.
        task.add_done_callback(lambda _: None if client.transport else self._forget(client))
        return task

    def keeps(self, request: web.BaseRequest) -> bool:
        """Call this for each generation request. False if its connection is to move."""
        client, is_kept = cast(_Client, request.protocol), self.spare <= 0
        if client.tunnel:
            self._forget(client)
        if not is_kept:
            self.spare -= 1
        self._count(client, is_kept)
        return is_kept

    async def forward(self, request: web.Request) -> web.Response:
        """The handler of every request that the parent answers."""
        client = cast(_Client, request.protocol)
        self._count(client, False)
        try:
            async with asyncio.timeout(LONGEST_S):
                if not (client.tunnel and client.tunnel.is_open):
                    self._forget(client)
                    client.tunnel = await Tunnel.open(self._parent, request)
                return await client.tunnel.exchange(request)
        except OSError as error:
            message = f"the router's main process did not answer: {describe(error)}"
            raise ApiError(503, "router_failed", message, owner="router") from None

    def _forget(self, client: _Client) -> None:
        self._count(client, False)
        if client.tunnel:
            client.tunnel.close()
            client.tunnel = None

    def _count(self, client: _Client, is_counted: bool) -> None:
        if client.is_counted != is_counted:
            client.is_counted = is_counted
            self._report(1 if is_counted else -1)
