"""Ways to harm the connections and the logs of our own processes."""

import asyncio
import contextlib
import ctypes
import itertools
import os
import socket
import subprocess
from functools import partial

import psutil

_PIDFD_GETFD = 438


def sever(pid, fd):
    """Shut a TCP connection of one of our own processes down, as a reset on the way would."""
    handle = os.pidfd_open(pid)
    copy = ctypes.CDLL(None, use_errno=True).syscall(_PIDFD_GETFD, handle, fd, 0)
    os.close(handle)
    if copy < 0:
        raise OSError(ctypes.get_errno(), "cannot reach into the process to cut its link")
    with socket.socket(fileno=copy) as connection:
        connection.shutdown(socket.SHUT_RDWR)


def connections_between(ours, theirs):
    """The TCP connections from one set of pids to another, each with its pid."""
    ends = {(connection.raddr, connection.laddr) for _, connection in _connections(theirs)}
    return [(pid, c) for pid, c in _connections(ours) if (c.laddr, c.raddr) in ends]


def _connections(pids):
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):  # Another fault may just have ended it.
            found += [(pid, c) for c in psutil.Process(pid).net_connections("tcp")]
    return [(pid, c) for pid, c in found if c.status == psutil.CONN_ESTABLISHED]


class LossyHost:
    """A network namespace for the whole run, in which chosen ports can lose every packet.

    Making one moves this thread into it. Each service must call `enter`.
    """

    def __init__(self, network):
        _, self.enter = network.add_host()
        self.enter()
        [self._name], self._numbers = self.enter.args, itertools.count()

    @contextlib.contextmanager
    def losing(self, port, other="1-65535"):
        """Lose the packets between two ports in silence, in both directions."""
        table = f"ip loss{next(self._numbers)}"
        drops = f"tcp sport {port} tcp dport {other} drop; tcp sport {other} tcp dport {port} drop;"
        self._nft(
            f"table {table} {{ chain lose {{ type filter hook input priority 0; {drops} }}; }}"
        )
        try:
            yield
        finally:
            self._nft(f"delete table {table}")

    def _nft(self, script):
        command = ["ip", "netns", "exec", self._name, "nft", "-f", "-"]
        subprocess.run(command, input=f"{script}\n".encode(), check=True, timeout=30)


class LogReader:
    """Copies a service's stderr from a pipe to its log, as a container's runtime does."""

    def __init__(self, path, then=None):
        os.mkfifo(path)
        self._pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self.prepare = partial(_log_to, path, then)
        self._log_path = None

    def copy_to(self, log_path):
        self._log_path = log_path
        asyncio.get_running_loop().add_reader(self._pipe, self._copy)

    def _copy(self):
        with open(self._log_path, "ab") as log:
            log.write(os.read(self._pipe, 2**16).replace(b"\0", b""))

    @contextlib.contextmanager
    def stalled(self):
        """Stop reading, and fill the pipe so that the very next line would block."""
        asyncio.get_running_loop().remove_reader(self._pipe)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(self._pipe, bytes(4096))
        try:
            yield
        finally:
            self.copy_to(self._log_path)

    def close(self):
        asyncio.get_running_loop().remove_reader(self._pipe)
        os.close(self._pipe)


def _log_to(path, then):
    os.dup2(os.open(path, os.O_WRONLY), 2)
    if then:
        then()
