"""Running the agents that `make agents` installs, cut off from this machine's network and home."""

import asyncio
import contextlib
import ctypes
import multiprocessing.forkserver
import os
import signal
import socket
import subprocess
from functools import partial
from pathlib import Path

import pytest

from testing.namespaces import enter

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pdgate/agents")
_PROGRAMS = {
    "codex": "lib/*/site-packages/codex_cli_bin/bin/codex",
    "claude": "lib/*/site-packages/claude_agent_sdk/_bundled/claude",
    "python": "bin/python",
}
_CLONE_NEWNET = 0x40000000


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, timeout=30)


@contextlib.contextmanager
def only_loopback():
    """Moves this thread to a new network. Gives a function that moves a new process there."""
    name = f"pdgate-{os.getpid()}-agents"
    multiprocessing.forkserver.ensure_running()  # or it would start there, and outlive the test
    try:
        _ip("netns", "add", name)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"network namespaces cannot be made here: {error}")
    with contextlib.ExitStack() as stack:
        stack.callback(_ip, "netns", "delete", name)
        _ip("-n", name, "link", "set", "lo", "up")
        before = stack.enter_context(open("/proc/thread-self/ns/net"))
        stack.callback(ctypes.CDLL(None).setns, before.fileno(), _CLONE_NEWNET)
        enter(name)
        yield partial(enter, name)


async def run_agent(program, *arguments, folder, environment):
    """Its exit status and output. It works in `folder`/work, and has `folder`/home for a home."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "the network is not cut off"
    path = next(_CACHE.glob(_PROGRAMS[program]), None)
    assert path, f"{program} is not installed: run `make agents`"
    own = {"HOME": str(folder / "home"), "TMPDIR": str(folder / "tmp"), "PATH": "/usr/bin:/bin"}
    process = await asyncio.create_subprocess_exec(
        path,
        *map(str, arguments),
        cwd=folder / "work",
        env=own | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        output, log = await asyncio.wait_for(process.communicate(), 50)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    print(log.decode(errors="replace")[-3000:])  # pytest shows this if the test fails
    return process.returncode, output.decode(errors="replace")
