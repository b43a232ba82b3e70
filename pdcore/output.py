"""Standard output and error for services, which must never wait for whoever reads them.

A write to a full pipe blocks. On an event loop that would stop every request, heartbeat and
deadline, so text goes into a bounded queue, and a thread writes it out.
"""

import atexit
import contextlib
import io
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import TextIO, cast

MAX_QUEUED_BYTES = 2**20
STALLED_S = 1.0
"""A reader that has taken nothing for this long is not waited for at exit."""
DRAIN_TIMEOUT_S = 5.0


class QueuedStream(io.TextIOBase):
    """A text stream whose writes return at once.

    When the queue is full the oldest lines are dropped, since the last ones say why a process
    ended. `dropped` counts them, and the lines that the file refused.
    """

    def __init__(self, target: TextIO, max_bytes: int = MAX_QUEUED_BYTES) -> None:
        self._fd, self._encoding, self._max_bytes = target.fileno(), target.encoding, max_bytes
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # A fork copies no thread.

    def _reset(self) -> None:
        self.dropped = 0
        self._changed = threading.Condition()
        self._queue: deque[bytes] = deque()
        self._queued_bytes = 0
        self._unended_line = ""
        self._writing_since: float | None = None
        self._last_write_failed = False
        self._thread: threading.Thread | None = None

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._encoding

    @property
    def caught_up(self) -> bool:
        """Whether nothing is queued or being written, and the last write worked."""
        return not (self._queue or self._last_write_failed) and self._writing_since is None

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return os.isatty(self._fd)

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        with self._changed:
            self._unended_line += text
            if text.endswith("\n") or len(self._unended_line) > self._max_bytes:
                self.flush()
        return len(text)

    def flush(self) -> None:
        """Queue what has been written. Only `drain` waits for it to leave."""
        with self._changed:
            text, self._unended_line = self._unended_line, ""
            if not text:
                return
            data = text.encode(self._encoding, "backslashreplace")
            while self._queue and self._queued_bytes + len(data) > self._max_bytes:
                self.dropped += self._take().count(b"\n")
            self._queue.append(data)
            self._queued_bytes += len(data)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="output", daemon=True)
                self._thread.start()
            self._changed.notify_all()

    def drain(self, timeout: float = DRAIN_TIMEOUT_S) -> None:
        """Wait until the queue is written out, unless the reader has stalled."""
        self.flush()
        deadline = time.monotonic() + timeout
        with self._changed:
            while self._queue or self._writing_since is not None:
                now = time.monotonic()
                wait = min(deadline, (self._writing_since or now) + STALLED_S) - now
                if wait <= 0:
                    return
                self._changed.wait(wait)

    def _take(self) -> bytes:
        data = self._queue.popleft()
        self._queued_bytes -= len(data)
        return data

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                batch = self._take()
                # A pipe never mixes a write of up to PIPE_BUF bytes with another process's.
                while self._queue and len(batch) + len(self._queue[0]) <= select.PIPE_BUF:
                    batch += self._take()
                self._writing_since = time.monotonic()
            refused = _write_all(self._fd, batch)
            with self._changed:
                self.dropped += refused.count(b"\n")
                self._writing_since, self._last_write_failed = None, bool(refused)
                self._changed.notify_all()


def _write_all(fd: int, data: bytes) -> bytes:
    """Returns what could not be written, as on a full disk or a closed pipe.

    This bypasses `sys.stderr`, whose lock a blocked thread would hold while Python exits.
    """
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:  # Another process has made the pipe non-blocking.
            select.select([], [fd], [])
        except OSError:
            break
    return data


_streams: dict[TextIO, QueuedStream] = {}


def queued(stream: TextIO) -> TextIO:
    """The queue in front of the process's own stdout or stderr.

    Any other stream is returned as it is, since the program that put it there may close it.
    """
    if stream is None or stream not in (sys.__stdout__, sys.__stderr__):
        return stream
    if stream not in _streams:
        _streams[stream] = QueuedStream(stream)
    return cast(TextIO, _streams[stream])


def dropped_lines() -> int:
    return sum(stream.dropped for stream in _streams.values())


@atexit.register
def drain() -> None:
    """Give queued lines a bounded time to leave. Call this before `os._exit`."""
    for stream in _streams.values():
        stream.drain()


@contextlib.contextmanager
def never_blocking() -> Iterator[None]:
    """Queue whatever Python code prints, which includes warnings and libraries' progress bars."""
    try:
        with (
            contextlib.redirect_stdout(queued(sys.stdout)),
            contextlib.redirect_stderr(queued(sys.stderr)),
        ):
            yield
    finally:
        drain()
