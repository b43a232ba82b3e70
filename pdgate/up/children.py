"""One service as a child process: started, heard, started again when it dies, and stopped."""

import asyncio
import contextlib
import signal
import sys
import time
from collections.abc import Callable, Mapping

from pdcore.errors import FatalError
from pdcore.processes import child_environment, describe_exit, python_command
from pdgate.up.plan import Service

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 30.0
_STEADY_S = 60.0
"""A service that has run this long is not in a loop of crashes."""
_LONGEST_LINE = 2**16


class Child:
    def __init__(self, service: Service, secrets: Mapping[str, str], label_lines: bool) -> None:
        self.service, self._secrets = service, secrets
        self._label = f"{service.name} | " if label_lines else ""
        self._process: asyncio.subprocess.Process | None = None
        self._last_words = ""
        self._stopping = self.muted = False
        self.restartable = False
        """Off until the cluster has come up: a service that cannot start will not do so later."""

    async def supervise(
        self, say: Callable[[str], None], after: asyncio.Event | None = None
    ) -> None:
        """Run it until `stop`. Raises FatalError if it ends before it is restartable."""
        if after:
            await after.wait()
        pause = _FIRST_PAUSE_S
        while not self._stopping:
            started = time.monotonic()
            ending = await self._run_once()
            if self._stopping:
                return
            if not self.restartable:
                raise FatalError(ending)
            pause = _FIRST_PAUSE_S if time.monotonic() - started > _STEADY_S else pause
            say(f"{ending}; starting it again in {pause:g} s")
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_S)

    async def _run_once(self) -> str:
        """Returns how it ended, in words."""
        self._last_words = ""
        self._process = process = await asyncio.create_subprocess_exec(
            *python_command("pdgate", *self.service.arguments()),
            env=child_environment(self._secrets),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C reaches us alone, and we stop the services in order
        )
        if self._stopping:  # `stop` came while there was no process to signal
            self._signal(signal.SIGKILL)
        assert process.stdout
        rest = b""
        while data := await process.stdout.read(_LONGEST_LINE):
            *lines, rest = (rest + data).split(b"\n")
            if len(rest) > _LONGEST_LINE:
                lines, rest = [*lines, rest], b""
            for line in lines:
                self._hear(line)
        if rest:
            self._hear(rest)
        ending = f"{self.service.name} {describe_exit(await process.wait())}"
        return f"{ending}: {self._last_words}" if self._last_words else ending

    def _hear(self, raw: bytes) -> None:
        line, fatal = raw.decode(errors="replace"), f"pdgate {self.service.command}: "
        if line.startswith(fatal):  # told once, as part of its ending
            self._last_words = line.removeprefix(fatal)
        elif not self.muted:
            with contextlib.suppress(OSError):  # a closed terminal must not stop the reading
                print(self._label + line, file=sys.stderr, flush=True)

    async def stop(self, grace: float) -> None:
        """Let it drain for `grace` seconds, then kill it. Its ranks die with it."""
        self._stopping = True
        if self._process is None:
            return
        self._signal(signal.SIGTERM)
        try:
            await asyncio.wait_for(self._process.wait(), grace)
        except TimeoutError:
            self._signal(signal.SIGKILL)
            await self._process.wait()

    def _signal(self, number: int) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self._process.send_signal(number)
