"""The leader's side of the grammar processes: one for each grammar that is in use.

Sequences with equal grammars share a process, so a grammar is compiled once. A matcher's state
follows from its tokens alone, so a lost process is replaced by sending the tokens again.
"""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from pdcore.errors import ApiError, describe
from pdcore.tasks import Tasks
from workers.grammar import limits
from workers.grammar.forks import ForkServer
from workers.grammar.messages import Advance, Compile, Mask, Refused, Release, Started, Tokens
from workers.grammar.spec import Grammar, refusal
from workers.messages import FRAME_LENGTH, frame

log = logging.getLogger(__name__)

_TICK_S = 0.05
_STUCK_S = 0.5
_answers = msgspec.msgpack.Decoder(Started | Mask | Refused)
_TOO_COMPLEX = (
    "it is too complex to enforce: the grammar library crashed on it, or took over "
    f"{limits.CPU_LIMIT_S:g} s or {limits.MEMORY_LIMIT_BYTES >> 20} MiB"
)

Deliver = Callable[[int, bytes | ApiError], None]
"""Takes a sequence's key, and its next mask or the reason why it has none."""


@dataclass(eq=False, slots=True)
class _Process:
    grammar: Grammar
    unsent: list[bytes]
    task: asyncio.Task[None] = field(init=False)
    writer: asyncio.StreamWriter | None = None
    keys: dict[int, None] = field(default_factory=dict)
    """The sequences that it serves."""
    owed: dict[int, None] = field(default_factory=dict)
    """The keys that it has yet to answer, in the order in which it will."""
    silent_s: float = 0.0
    cpu_before_s: float | None = None
    """Its CPU time when it was first seen at work on the answer that it owes."""
    demoted: bool = False
    pid: int | None = None
    """Known from when it has started until it has ended."""
    started: bool = False
    compiled: bool = False
    refused: bool = False


@dataclass(slots=True)
class _Output:
    """One sequence's tokens, kept for a replay."""

    process: _Process
    tokens: list[int] = field(default_factory=list)
    sent: int = 0
    """How many of them the process has."""
    suspect: bool = False
    """A process has died on its present mask. A second death shows that it was no accident."""


class GrammarPool:
    """Computes masks without blocking the loop. No method calls `deliver` before it returns."""

    def __init__(self, tokens: Callable[[], Tokens], deliver: Deliver, tasks: Tasks) -> None:
        self._forks, self._deliver, self._tasks = ForkServer(tokens), deliver, tasks
        self._processes: dict[Grammar, _Process] = {}
        self._idle: OrderedDict[_Process, None] = OrderedDict()
        self._unflushed: dict[_Process, None] = {}
        self._outputs: dict[int, _Output] = {}
        self._watcher: asyncio.Task[None] | None = None

    def advance(self, key: int, grammar: Grammar, tokens: list[int]) -> None:
        """Add tokens to a sequence and ask for its next mask, once its last has been delivered."""
        if key not in self._outputs:
            self._outputs[key] = _Output(self._join(key, grammar))
        self._outputs[key].tokens += tokens
        self._ask(key)

    def release(self, key: int) -> None:
        """Forget a sequence. Nothing more is delivered for it."""
        if (output := self._outputs.pop(key, None)) is None:
            return
        process = output.process
        del process.keys[key]
        self._send(process, Release(key))
        if process.keys:
            return
        if process.owed or process.refused:  # It may be slow, or hold much memory, for nobody.
            self._end(process)
            return
        self._idle[process] = None
        if len(self._idle) > limits.IDLE_PROCESSES:
            self._end(next(iter(self._idle)))

    def flush(self) -> None:
        """Send what has been asked for, in one write to each process."""
        for process in self._unflushed:
            if process.writer and not process.writer.is_closing():
                process.writer.write(b"".join(process.unsent))
                process.unsent.clear()
        self._unflushed.clear()

    def _ask(self, key: int) -> None:
        output = self._outputs[key]
        output.process.owed[key] = None
        self._send(output.process, Advance(key, output.tokens[output.sent :]))
        output.sent = len(output.tokens)

    def _send(self, process: _Process, order: Advance | Release) -> None:
        process.unsent.append(frame(order))
        self._unflushed[process] = None

    def _join(self, key: int, grammar: Grammar) -> _Process:
        if (process := self._processes.get(grammar)) is None:
            process = self._processes[grammar] = _Process(grammar, [frame(Compile(grammar))])
            process.task = self._tasks.start(self._run(process), "grammar process")
            self._watcher = self._watcher or self._tasks.start(self._watch(), "watch grammars")
        self._idle.pop(process, None)
        process.keys[key] = None
        return process

    def _end(self, process: _Process) -> None:
        del self._processes[process.grammar]
        self._idle.pop(process, None)
        process.task.cancel()
        if process.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)

    async def _run(self, process: _Process) -> None:
        try:
            reader = await self._connect(process)
            self._unflushed[process] = None
            self.flush()
            while True:
                [size] = FRAME_LENGTH.unpack(await reader.readexactly(FRAME_LENGTH.size))
                self._answered(process, _answers.decode(await reader.readexactly(size)))
        except (OSError, asyncio.IncompleteReadError) as error:
            if not process.started:
                log.warning("a grammar process did not start: %s", describe(error))
            process.pid = None
            self._replace(process)
        finally:
            if process.writer:
                process.writer.transport.abort()

    async def _connect(self, process: _Process) -> asyncio.StreamReader:
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                await self._forks.fork(theirs)
        except BaseException:
            ours.close()
            raise
        reader, process.writer = await asyncio.open_unix_connection(sock=ours)
        return reader

    def _answered(self, process: _Process, answer: Started | Mask | Refused) -> None:
        process.silent_s, process.cpu_before_s = 0.0, None
        if isinstance(answer, Started):
            process.started, process.pid = True, answer.pid
            return
        process.compiled = True
        del process.owed[answer.key]
        if (output := self._outputs.get(answer.key)) is None:
            return
        output.suspect = False
        if isinstance(answer, Mask):
            self._deliver(answer.key, answer.bits)
        else:
            process.refused = True
            problem = f"it cannot be enforced: {answer.problem}"
            self._deliver(answer.key, refusal(process.grammar.param, problem))

    def _replace(self, process: _Process) -> None:
        """Move a lost process's sequences to a new one, except those that have now killed two."""
        self._end(process)
        at_fault = list(process.owed)[: 1 if process.compiled else None]
        failed = []
        for key in process.keys:
            output = self._outputs[key]
            if key in at_fault and output.suspect:
                del self._outputs[key]
                failed.append(key)
                continue
            output.suspect |= key in at_fault
            output.process, output.sent = self._join(key, process.grammar), 0
            if key in process.owed:
                self._ask(key)
        for key in failed:
            if process.started:
                self._deliver(key, refusal(process.grammar.param, _TOO_COMPLEX))
            else:
                message = "the worker could not start a process for the grammar; see its log"
                self._deliver(key, ApiError(503, "grammar_unavailable", message))

    async def _watch(self) -> None:
        """Counting ticks, and not reading a clock, leaves out time for which we were frozen."""
        try:
            while True:
                await asyncio.sleep(_TICK_S)
                for process in self._processes.values():
                    process.silent_s = process.silent_s + _TICK_S if process.owed else 0.0
                    _demote_if_slow(process)
                self._shed_slow()
                self._replace_frozen()
        finally:
            self._forks.stop()

    def _shed_slow(self) -> None:
        slow = [p for p in self._processes.values() if p.demoted and p.silent_s >= _STUCK_S]
        message = "the worker is busy with other grammars that are as slow as this one"
        for process in slow[limits.SLOW_PROCESSES :]:
            self._end(process)
            for key in process.keys:
                del self._outputs[key]
                error = ApiError(429, "overloaded", message, headers={"Retry-After": "1"})
                self._deliver(key, error)

    def _replace_frozen(self) -> None:
        for process in list(self._processes.values()):
            if process.silent_s >= limits.ANSWER_TIMEOUT_S:
                log.warning("a grammar process was silent for %.0f s", process.silent_s)
                if not process.started:
                    self._forks.stop()
                self._replace(process)


def _demote_if_slow(process: _Process) -> None:
    """The child cannot do this itself: no Python code runs during its calls into the library."""
    if process.demoted or not (process.pid and process.owed):
        return
    with contextlib.suppress(OSError):  # It has just ended, or this is not Linux.
        fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
        cpu_s = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")  # user and system
        if process.cpu_before_s is None:
            process.cpu_before_s = cpu_s
        elif cpu_s - process.cpu_before_s >= limits.FULL_PRIORITY_S:
            process.demoted = True
            os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + limits.SLOW_NICENESS)
