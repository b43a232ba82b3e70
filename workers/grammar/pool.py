"""The leader's side of the grammar processes: one for each grammar that is in use.

Sequences with equal grammars share a process, so a grammar is compiled once. A matcher's state
follows from its tokens alone, so a lost process is replaced by sending the tokens again.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import socket
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from pdcore.errors import ApiError, describe
from pdcore.processes import usable_cores
from pdcore.tasks import Tasks
from workers.grammar import limits
from workers.grammar.forks import ForkServer
from workers.grammar.messages import (
    Advance,
    Compile,
    Compiled,
    Mask,
    Refused,
    Release,
    Started,
    Tokens,
)
from workers.grammar.spec import Grammar, refusal
from workers.grammar.usage import usage_of
from workers.messages import FRAME_LENGTH, frame

log = logging.getLogger(__name__)

_TICK_S = 0.05
_MEMORY_TICKS = 10
"""A process whose answers are quick has its memory read only once in this many ticks."""
_answers = msgspec.msgpack.Decoder(Started | Compiled | Mask | Refused)
_TOO_COMPLEX = (
    "it is too complex to enforce: the grammar library crashed on it, or took over "
    f"{limits.CPU_LIMIT_S:g} s or {limits.MEMORY_LIMIT_BYTES >> 20} MiB"
)

Deliver = Callable[[int, bytes | ApiError], None]
"""Takes a sequence's key, and its next mask or why it has none. It must not call the pool."""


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
    answer_cpu_s: float = 0.0
    """The CPU time that it has spent on that answer since."""
    own_bytes: int = 0
    """Its resident memory beyond the fork server's."""
    pid: int | None = None
    """Known from when it has started until it has ended."""
    started: bool = False
    compiled: bool = False
    queued: bool = True
    """Whether it is still waiting for its turn to start."""
    has_turn: bool = False

    @property
    def slow(self) -> bool:
        return self.answer_cpu_s >= (limits.SLOW_MASK_S if self.compiled else limits.SLOW_COMPILE_S)


@dataclass(slots=True)
class _Output:
    """One sequence's tokens, kept for a replay."""

    process: _Process
    tokens: list[int] = field(default_factory=list)
    sent: int = 0
    """How many of them the process has."""
    suspect: bool = False
    """Whether a process has already died while computing this sequence's next mask."""


class GrammarPool:
    """Computes masks without blocking the loop. No method calls `deliver` before it returns."""

    def __init__(self, tokens: Callable[[], Tokens], deliver: Deliver, tasks: Tasks) -> None:
        self._forks, self._deliver, self._tasks = ForkServer(tokens), deliver, tasks
        self._processes: dict[Grammar, _Process] = {}
        self._idle: OrderedDict[_Process, None] = OrderedDict()
        self._unflushed: dict[_Process, None] = {}
        self._outputs: dict[int, _Output] = {}
        self._watcher: asyncio.Task[None] | None = None
        # Nobody knows what a new grammar costs until its first mask, so only a few start at once.
        self._turns = asyncio.Semaphore(max(1, usable_cores() // 4))

    def advance(self, key: int, grammar: Grammar, tokens: list[int]) -> None:
        """Add tokens to a sequence, and ask for the mask that follows them.

        Wait for that mask before calling this again with the same key.
        """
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
        self._measure(process)
        # A process is kept for reuse only if it is small and has no abandoned work to finish.
        if process.owed or process.own_bytes > limits.IDLE_MEMORY_BYTES:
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
        await self._turns.acquire()
        process.queued, process.has_turn = False, True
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
            self._restart(process)
        finally:
            self._end_turn(process)
            if process.writer:
                process.writer.transport.abort()

    def _end_turn(self, process: _Process) -> None:
        if process.has_turn:
            process.has_turn = False
            self._turns.release()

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

    def _answered(self, process: _Process, answer: Started | Compiled | Mask | Refused) -> None:
        process.silent_s, process.cpu_before_s, process.answer_cpu_s = 0.0, None, 0.0
        if isinstance(answer, Started):
            process.started, process.pid = True, answer.pid
            return
        if isinstance(answer, Compiled):
            process.compiled = True
            return
        self._end_turn(process)
        del process.owed[answer.key]
        if (output := self._outputs.get(answer.key)) is None:
            return
        output.suspect = False
        if isinstance(answer, Mask):
            self._deliver(answer.key, answer.bits)
        else:
            problem = f"it cannot be enforced: {answer.problem}"
            self._deliver(answer.key, refusal(process.grammar.param, problem))

    def _restart(self, process: _Process) -> None:
        """Start a new process for the sequences of one that has died.

        The sequence that it was working on gets one more try, and fails if that process dies too.
        """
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
        """Enforce the limits. Time is counted in ticks, so it stands still if the leader does."""
        try:
            for tick in itertools.count():
                await asyncio.sleep(_TICK_S)
                for process in self._processes.values():
                    # A replacement may be asked for no mask, and must still give up its turn.
                    is_due = process.has_turn or (process.owed and not process.queued)
                    process.silent_s = process.silent_s + _TICK_S if is_due else 0.0
                    if process.slow or (process.started and process.silent_s > limits.TURN_S):
                        self._end_turn(process)
                    if process.owed or (process.keys and tick % _MEMORY_TICKS == 0):
                        self._measure(process)
                self._limit_slow()
                self._limit_memory()
                self._restart_frozen()
        finally:
            self._forks.stop()

    def _measure(self, process: _Process) -> None:
        usage = usage_of(process.pid)
        process.own_bytes = max(0, usage.resident_bytes - self._forks.resident_bytes())
        if process.owed and process.pid:
            if process.cpu_before_s is None:
                process.cpu_before_s = usage.cpu_s
            process.answer_cpu_s = usage.cpu_s - process.cpu_before_s

    def _limit_slow(self) -> None:
        slow = sorted((p for p in self._processes.values() if p.slow), key=lambda p: p.answer_cpu_s)
        for process in slow[: limits.SLOW_PROCESSES]:
            if process.pid:
                with contextlib.suppress(OSError):  # It has just ended.
                    os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + limits.SLOW_NICENESS)
        for process in slow[limits.SLOW_PROCESSES :]:
            self._shed(process, "too many slow grammars are running, and this is the slowest")

    def _limit_memory(self) -> None:
        processes = self._processes.values()
        while sum(process.own_bytes for process in processes) > limits.TOTAL_MEMORY_BYTES:
            largest = max(processes, key=lambda process: process.own_bytes)
            self._shed(largest, "grammars are taking too much memory, and this is the largest")

    def _shed(self, process: _Process, message: str) -> None:
        """End a process, and fail its sequences with a 429."""
        self._end(process)
        for key in process.keys:
            del self._outputs[key]
            self._deliver(key, ApiError(429, "overloaded", message, headers={"Retry-After": "1"}))

    def _restart_frozen(self) -> None:
        for process in list(self._processes.values()):
            if process.silent_s >= limits.ANSWER_TIMEOUT_S:
                log.warning("a grammar process was silent for %.0f s", process.silent_s)
                if not process.started:
                    self._forks.stop()
                self._restart(process)
