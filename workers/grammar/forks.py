"""The leader's handle on the fork server, which it starts when the first grammar arrives."""

import asyncio
import contextlib
import logging
import socket
import subprocess
import tempfile
from collections.abc import Callable

import msgspec

from pdcore.processes import child_environment, describe_exit, python_command
from workers.grammar.messages import Tokens
from workers.grammar.usage import usage_of

log = logging.getLogger(__name__)

_RETRY_S = 0.02


class ForkServer:
    """Starts grammar processes. If the server has ended, the next fork starts another."""

    def __init__(self, tokens: Callable[[], Tokens]) -> None:
        self._tokens = tokens
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._turn = asyncio.Lock()

    async def fork(self, channel: socket.socket) -> None:
        """Have a new process serve `channel`. Raises OSError. The caller sets the deadline."""
        async with self._turn:
            if self._process and (status := self._process.poll()) is not None:
                log.warning("the fork server for grammars %s", describe_exit(status))
                self.stop()
            control = self._control or await self._start()
            while True:
                with contextlib.suppress(BlockingIOError):
                    socket.send_fds(control, [b"f"], [channel.fileno()])
                    return
                await asyncio.sleep(_RETRY_S)

    async def _start(self) -> socket.socket:
        tokens = await asyncio.to_thread(lambda: msgspec.msgpack.encode(self._tokens()))
        ours, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as file:  # Unlike a pipe, a file never blocks.
            file.write(tokens)
            file.seek(0)
            self._process = subprocess.Popen(
                python_command("workers.grammar.process", str(theirs.fileno())),
                stdin=file,
                pass_fds=[theirs.fileno()],
                env=child_environment(),
                process_group=0,  # A Ctrl-C starts a drain, during which masks are still needed.
            )
        ours.setblocking(False)
        self._control = ours
        return ours

    def resident_bytes(self) -> int:
        """The server's memory, which its children share and also report as theirs."""
        return usage_of(self._process.pid).resident_bytes if self._process else 0

    def stop(self) -> None:
        """End the server, and with it all of its children."""
        if self._process and self._control:
            self._control.close()
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0.1)
        self._process = self._control = None
