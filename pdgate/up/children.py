"""Runs a service as a child process: relays its output, restarts it and stops it."""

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
_STABLE_S = 60.0
"""After a service has run this long, the pause before a restart is short again."""
_LONGEST_LINE = 2**16


class Child:
    """The supervisor of one service's process."""

    def __init__(self, service: Service, secrets: Mapping[str, str], label_lines: bool) -> None:
        self.service, self._secrets = service, secrets
        self._label = f"{service.name} | " if label_lines else ""
        self._process: asyncio.subprocess.Process | None = None
        self._fatal_error = ""
        self._stopping = self.muted = False
        self.restartable = False
        """False until the cluster is up, since a failure at start-up would only repeat."""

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
            pause = _FIRST_PAUSE_S if time.monotonic() - started > _STABLE_S else pause
            say(f"{ending}; starting it again in {pause:g} s")
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_S)

    async def _run_once(self) -> str:
        """Run the process to its end, and return a sentence on how it ended."""
        self._fatal_error = ""
        environment = child_environment(self._secrets)
        self._process = process = await asyncio.create_subprocess_exec(
            *python_command("pdgate", *self.service.arguments()),
            env={k: v for k, v in environment.items() if k not in self.service.hidden_variables},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,  # Only we get Ctrl-C, so that services stop in order.
        )
        if self._stopping:  # `stop` was called before there was a process to signal.
            self._signal(signal.SIGKILL)
        assert process.stdout
        rest = b""
        while data := await process.stdout.read(_LONGEST_LINE):
            *lines, rest = (rest + data).split(b"\n")
            if len(rest) > _LONGEST_LINE:
                lines, rest = [*lines, rest], b""
            for line in lines:
                self._relay(line)
        if rest:
            self._relay(rest)
        ending = f"{self.service.name} {describe_exit(await process.wait())}"
        return f"{ending}: {self._fatal_error}" if self._fatal_error else ending

    def _relay(self, raw: bytes) -> None:
        line, fatal = raw.decode(errors="replace"), f"pdgate {self.service.command}: "
        if line.startswith(fatal):  # This is shown once, with the exit status.
            self._fatal_error = line.removeprefix(fatal)
        elif not self.muted:
            with contextlib.suppress(OSError):  # A closed terminal must not stop the reading.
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
