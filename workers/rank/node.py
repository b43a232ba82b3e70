"""A rank's connection to its node process, and the progress that it reports there."""

import os
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec

from workers.messages import BEAT_INTERVAL_S, FRAME_LENGTH, Beat, Order, Report, frame

Reporter = Callable[[Report], None]


@dataclass
class RankProgress:
    """Where the compute thread is now. The heartbeat thread reports it."""

    phase: str = "load"
    plan: int = 0
    layer: int = 0
    collectives: int = 0
    waiting: bool = False


class CollectiveError(Exception):
    """A collective of the worker's own ranks failed, probably because another rank did."""


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread. An error in it ends the process, which must not look healthy."""

    def run() -> None:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


class NodeConnection:
    """The socket to the node. When it closes the process exits, even if other threads are stuck."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(True)
        self._socket.set_inheritable(False)
        self._sending = threading.Lock()

    def report(self, message: Report) -> None:
        data = frame(message)
        try:
            with self._sending:
                self._socket.sendall(data)
        except ConnectionError:
            os._exit(0)

    def orders(self) -> Iterator[Order]:
        decoder = msgspec.msgpack.Decoder(Order)
        stream = self._socket.makefile("rb")

        def read(size: int) -> bytes:
            try:
                data = stream.read(size)
            except ConnectionError:
                os._exit(0)
            if len(data) < size:
                os._exit(0)
            return data

        while True:
            yield decoder.decode(read(*FRAME_LENGTH.unpack(read(FRAME_LENGTH.size))))

    def beat(self, progress: RankProgress) -> None:
        while True:
            self.report(Beat(**vars(progress)))
            time.sleep(BEAT_INTERVAL_S)
