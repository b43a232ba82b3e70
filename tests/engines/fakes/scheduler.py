"""A fake's scheduler is a child process, so that it can be frozen while HTTP goes on."""

import asyncio
import contextlib
import os
import socket
import time


def start_rank(leader=None):
    """Forks a rank that echoes each step, to this process or to the `leader` address."""
    ours, theirs = socket.socketpair()
    if os.fork():
        theirs.close()
        return ours
    try:
        ours.close()
        link = _dial(leader) if leader else theirs
        while step := link.recv(1):
            link.send(step)
    finally:
        os._exit(1)


def _dial(address):
    while True:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(address)
        time.sleep(0.02)


def crash(reason):
    print(f"the engine crashed: {reason}", flush=True)
    os._exit(1)


class Scheduler:
    """A step needs every rank, and the loss of one ends the engine."""

    def __init__(self):
        self._ranks = []
        self._next = None
        self._turn = asyncio.Lock()

    def add(self, link):
        link.setblocking(False)
        echoes = asyncio.Queue()

        def read():
            with contextlib.suppress(ConnectionError):
                if echo := link.recv(1):
                    return echoes.put_nowait(echo)
            return crash("a rank is gone")

        asyncio.get_running_loop().add_reader(link, read)
        self._ranks.append((link, echoes))

    async def step(self):
        self._next = self._next or asyncio.create_task(self._step())
        await asyncio.shield(self._next)

    async def _step(self):
        async with self._turn:
            self._next = None
            for link, echoes in self._ranks:
                link.send(b".")
                await echoes.get()
