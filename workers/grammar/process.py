"""The programs that a leader starts for grammars: a fork server, and one child for each grammar.

The fork server loads the tokenizer once and never reads a grammar. A new child therefore costs
only a fork, and a child's crash harms no other grammar. Each of them ends when its socket to
the leader closes.
"""

import contextlib
import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
from llguidance import LLMatcher

from pdcore.processes import child_environment, die_with_parent, settle_heap
from workers.grammar.compiler import Compiler, GrammarError, next_mask
from workers.grammar.limits import CPU_LIMIT_S, MEMORY_LIMIT_BYTES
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
from workers.grammar.spec import Grammar
from workers.messages import FRAME_LENGTH, frame

_orders = msgspec.msgpack.Decoder(Compile | Advance | Release)


def serve_forks(control: socket.socket, tokens: Tokens) -> None:
    """Fork a child for each socket that arrives on `control`."""
    compiler: Compiler | str
    try:
        compiler = Compiler(tokens)
    except ValueError as error:
        compiler = f"this model's tokenizer does not work with grammars: {error}"
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    os.environ.update(child_environment())
    settle_heap()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        # If the fork fails, the leader sees the channel close.
        with socket.socket(fileno=descriptors[0]) as channel, contextlib.suppress(OSError):
            if os.fork() == 0:
                try:
                    control.close()
                    _confine()
                    _serve_grammar(channel, compiler)
                finally:
                    os._exit(0)


def _confine() -> None:
    """Bound what this child can take from the rest of the machine."""
    die_with_parent()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Crash output would garble the leader's log.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # A lower limit is already in force.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    with contextlib.suppress(OSError):  # If memory runs out, Linux should kill this before a rank.
        Path("/proc/self/oom_score_adj").write_text("1000")
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # By default it ends the process.


def _serve_grammar(channel: socket.socket, compiler: Compiler | str) -> None:
    channel.sendall(frame(Started(os.getpid())))
    start: LLMatcher | str = "no grammar was given"
    matchers: dict[int, LLMatcher] = {}
    for order in _read(channel):
        # This timer counts CPU time, so a busy machine does not make a grammar fail.
        signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_S)
        match order:
            case Compile(grammar):
                start = _compile(compiler, grammar)
                channel.sendall(frame(Compiled()))
            case Advance(key) if isinstance(start, str):
                channel.sendall(frame(Refused(key, start)))
            case Advance(key, tokens) if not isinstance(start, str):
                if key not in matchers:
                    matchers[key] = start.deep_copy()
                try:
                    channel.sendall(frame(Mask(key, next_mask(matchers[key], tokens))))
                except GrammarError as error:
                    channel.sendall(frame(Refused(key, str(error))))
            case Release(key):
                matchers.pop(key, None)


def _compile(compiler: Compiler | str, grammar: Grammar) -> LLMatcher | str:
    """A matcher, or the reason why there is none."""
    try:
        return compiler if isinstance(compiler, str) else compiler.compile(grammar)
    except GrammarError as error:
        return str(error)


def _read(channel: socket.socket) -> Iterator[Compile | Advance | Release]:
    with channel.makefile("rb") as stream:
        while header := stream.read(FRAME_LENGTH.size):
            yield _orders.decode(stream.read(FRAME_LENGTH.unpack(header)[0]))


if __name__ == "__main__":
    die_with_parent()
    serve_forks(
        socket.socket(fileno=int(sys.argv[1])),
        msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Tokens),
    )
