"""This node's rank processes: starting them, talking to them and seeing how they end."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Protocol

import msgspec

from pdcore.processes import child_environment, describe_exit, python_command, usable_cores
from pdcore.tasks import Tasks
from workers.messages import FRAME_LENGTH, Order, Report, Setup, frame
from workers.node.model import Model
from workers.node.processes.last_words import LastWords
from workers.settings import WorkerSettings

log = logging.getLogger(__name__)

STDERR_GRACE_S = 0.2
"""A dead rank's stderr is read to its end, unless a child of the rank holds it open."""
KILL_TIMEOUT_S = 5.0
_reports = msgspec.msgpack.Decoder(Report)


class Listener(Protocol):
    """The node, which is told of each rank's reports and of its exit."""

    def reported(self, rank: int, report: Report) -> None: ...

    def lost(self, rank: int, error: str, last_words: str) -> None: ...


def spawn(channel: int, stderr: int) -> int:
    """Start a rank process, and return its pid."""
    os.set_inheritable(channel, True)
    command = python_command("workers.rank", str(channel))
    redirections = [(os.POSIX_SPAWN_DUP2, stderr, 1), (os.POSIX_SPAWN_DUP2, stderr, 2)]
    return os.posix_spawn(command[0], command, child_environment(), file_actions=redirections)


class _Channel(asyncio.Protocol):
    """Hands each report over as it arrives: a task in between would delay every step."""

    def __init__(self, deliver: Callable[[Report], None]) -> None:
        self._deliver, self._buffer = deliver, bytearray()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= FRAME_LENGTH.size:
            end = FRAME_LENGTH.size + FRAME_LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            report = _reports.decode(buffer[FRAME_LENGTH.size : end])
            del buffer[:end]
            self._deliver(report)


class _RankProcess:
    def __init__(self, number: int, listener: Listener) -> None:
        self.number, self._listener = number, listener
        self._socket, channel = socket.socketpair()
        self._stderr, stderr = socket.socketpair()
        with channel, stderr:
            self.pid = spawn(channel.fileno(), stderr.fileno())
        self._words = LastWords()
        self.transport: asyncio.WriteTransport | None = None
        self.exit: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self.dismissed = False
        threading.Thread(target=self._reap, args=(self.exit.get_loop(),), daemon=True).start()

    async def connect(self) -> None:
        channel = _Channel(lambda report: self._listener.reported(self.number, report))
        loop = asyncio.get_running_loop()
        self.transport, _ = await loop.create_unix_connection(lambda: channel, sock=self._socket)

    def _reap(self, loop: asyncio.AbstractEventLoop) -> None:
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with contextlib.suppress(RuntimeError):  # The loop may have closed.
            loop.call_soon_threadsafe(self.exit.set_result, status)

    async def read_stderr(self) -> None:
        self._stderr.setblocking(False)
        with self._stderr:
            while True:
                # Small reads with a pause keep a flood of output from holding the loop.
                await asyncio.sleep(0)
                data = await asyncio.get_running_loop().sock_recv(self._stderr, 4096)
                for line in self._words.add(data, time.monotonic()):
                    log.warning("rank %d wrote: %s", self.number, line)
                if not data:
                    return

    async def watch(self, reading: asyncio.Task[None]) -> None:
        status = await asyncio.shield(self.exit)
        await asyncio.wait([reading], timeout=STDERR_GRACE_S)
        if not self.dismissed:
            headline, last_words = self._words.quote(time.monotonic())
            error = f"its process {describe_exit(status)}" + (headline and f" after: {headline}")
            self._listener.lost(self.number, error, last_words)


class LocalRanks:
    """All of this node's rank processes."""

    def __init__(self, settings: WorkerSettings, listener: Listener, tasks: Tasks) -> None:
        self._settings, self._listener, self._tasks = settings, listener, tasks
        self._ranks: list[_RankProcess] = []

    @property
    def pids(self) -> list[int]:
        return [rank.pid for rank in self._ranks]

    async def start(self) -> None:
        for number in self._settings.ranks_of(self._settings.node_rank):
            self._ranks.append(_RankProcess(number, self._listener))
        for rank in self._ranks:
            await rank.connect()
            reading = self._tasks.start(rank.read_stderr(), f"stderr of rank {rank.number}")
            self._tasks.start(rank.watch(reading), f"watch rank {rank.number}")

    def set_up(self, setup: Setup, model: Model, host: str) -> None:
        """Give each rank the leader's `setup`, with its own shard, device and address."""
        settings = self._settings
        for index, rank in enumerate(self._ranks):
            own = msgspec.structs.replace(
                setup,
                model_dir=str(model.checkpoint.folder),
                shard=model.layout.shard(rank.number),
                device_index=settings.base_gpu_id + index,
                threads=settings.threads or max(1, usable_cores() // len(self._ranks)),
                host=host,
            )
            self._write(rank, frame(own))

    def send(self, order: Order) -> None:
        data = frame(order)
        for rank in self._ranks:
            self._write(rank, data)

    def _write(self, rank: _RankProcess, data: bytes) -> None:
        # The watchdog bounds this buffer: a rank that stops reading ends the worker.
        if rank.transport and not rank.transport.is_closing():
            rank.transport.write(data)

    async def end(self) -> None:
        """Kill the ranks, since they hold nothing that must be saved and may be frozen."""
        for rank in self._ranks:
            rank.dismissed = True
            if not rank.exit.done():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(rank.pid, signal.SIGKILL)
        if self._ranks:
            await asyncio.wait([rank.exit for rank in self._ranks], timeout=KILL_TIMEOUT_S)
