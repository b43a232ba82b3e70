"""Starting child processes that end with their parent, and tuning this process."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

_PARENT = "PDGATE_PARENT_PID"
_PR_SET_PDEATHSIG = 1


def python_command(module: str, *arguments: str) -> list[str]:
    """The command that runs one of our modules. `-P` keeps the current folder off the path."""
    return [sys.executable, "-P", "-m", module, *arguments]


def child_environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """The environment for a child that calls `die_with_parent`."""
    return {**os.environ, **(extra or {}), _PARENT: str(os.getpid())}


def die_with_parent() -> None:
    """If one of our processes started this one, end when it does, even by `kill -9`."""
    if not (parent := int(os.environ.pop(_PARENT, 0))):
        return
    if sys.platform == "linux":  # The kernel ends even a child that is frozen.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was ended by {signal.Signals(-status).name}"
    except ValueError:
        return f"was ended by signal {-status}"


def usable_cores() -> int:
    """The cores that this process may run on, or a container's quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # There is no such cgroup, or no limit.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return max(1, min(cores, quota // period))
    return cores


def settle_heap(threshold: int = 10_000) -> None:
    """Exempt start-up's objects from garbage collection, and collect less often from now on.

    The default threshold exceeds the number of objects that a few hundred open requests hold.
    """
    gc.freeze()
    gc.set_threshold(threshold)
