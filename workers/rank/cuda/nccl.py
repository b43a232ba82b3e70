"""Groups and the KV channel on NCCL.

A worker's own groups keep torch's watchdog, which ends the process on an error. A link's pairs must
not, since a worker outlives its peers. They have no watchdog, and we enforce their deadlines.
"""

import contextlib
import ipaddress
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from workers.messages import Setup
from workers.rank.cuda import nccl_log
from workers.rank.distributed.channel import RECEIVER, SENDER, TAG, Group
from workers.rank.distributed.store import RelayStore
from workers.rank.node import start_thread

LINK_BYTES = 128 * 2**20
"""NCCL's own buffers for one link, outside torch's allocator: two pairs of `_PAIR_BLOCKS`."""
LAST_RESORT_S = 30.0
_PAIR_BLOCKS = 8
_WARM_UP_ELEMENTS = 4 * 2**20
_POLL_S = 0.0002
_POLL_GRACE_S = 1.0
"""How long after a deadline the polling thread has to notice it, before a timer aborts for it."""
_SUCCESS = 0
"""The value of torch's `WorkResult.SUCCESS`."""


def _backend() -> Any:
    return getattr(dist, "ProcessGroupNCCL")  # noqa: B009 - builds for CPUs lack it


def version() -> str:
    return ".".join(map(str, _backend().get_runtime_nccl_version()))


def configure(setup: Setup) -> None:
    """Set the environment before the first group exists, since most of it is read only once."""
    # `connect` changes this. Adding a new variable at that point would race with NCCL's threads.
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "0"
    defaults = {
        "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(math.ceil(setup.link_timeout)),
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",
        # Communicators that share a device may deadlock unless they start in the host's order.
        "NCCL_LAUNCH_ORDER_IMPLICIT": "1",
    }
    with contextlib.suppress(ValueError):  # The host may be a name.
        if ipaddress.ip_address(setup.host).is_loopback:
            defaults["NCCL_SOCKET_IFNAME"] = "lo"
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    if setup.max_links:
        nccl_log.capture()


def worker_group(
    store: RelayStore, rank: int, size: int, timeout: float, where: torch.device
) -> Group:
    options = _backend().Options()
    options._timeout, options.config.blocking = timedelta(seconds=timeout), 1
    group = _backend()(store, rank, size, options)
    group.eager_connect_single_device(where)
    return group


class NcclChannel:
    """A link's pairs. The compute thread issues every operation, and the link's thread polls.

    A poll can block inside CUDA, so `interrupt` and the deadline abort from threads of their own.
    """

    on_compute_thread = True

    def __init__(self, where: torch.device, sending: bool) -> None:
        self._where, self._sending = where, sending
        self._pairs: list[tuple[Group, RelayStore, Tensor]] = []
        self._posted: list[dist.Work] = []
        self._aborted = threading.Event()
        self._issuing, self._aborting = threading.Lock(), threading.Lock()
        self._log_start = nccl_log.forget()

    @property
    def transport(self) -> str:
        """A worker builds one link at a time, so the log's new lines are about this one."""
        return nccl_log.transport_since(self._log_start) if self._pairs else ""

    def connect(self, store: RelayStore, staging: Tensor) -> None:
        # A group that is made with this set starts no watchdog and no monitor.
        os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
        options = _backend().Options(is_high_priority_stream=True)
        options._timeout = timedelta(seconds=LAST_RESORT_S)
        options.config.blocking = 0  # Only a non-blocking communicator can be aborted safely.
        options.config.max_ctas = _PAIR_BLOCKS
        with self._issuing:
            self._raise_if_aborted()
            group = _backend()(store, SENDER if self._sending else RECEIVER, 2, options)
            self._pairs.append((group, store, staging))
            group.eager_connect_single_device(self._where)
            # That call returns before the pair is built, and the first transfer on each of NCCL's
            # channels blocks the host. A large warm-up transfer gets both out of the way.
            self._start(group, staging[:_WARM_UP_ELEMENTS])

    def post(self, sizes: list[int]) -> None:
        with self._issuing:
            self._raise_if_aborted()
            for (group, _, staging), size in zip(self._pairs, sizes, strict=True):
                self._start(group, staging[:size])

    def wait(self, deadline: float) -> None:
        left = max(deadline - time.monotonic(), 0)
        with (
            _timer(left + _POLL_GRACE_S, self.interrupt),
            _last_resort(left + _POLL_GRACE_S, "a poll of a link's transfer"),
        ):
            # An aborted operation counts as complete, so the flag is read after the poll.
            while not self._poll() or self._aborted.is_set():
                if time.monotonic() >= deadline:
                    raise TimeoutError("the peer did not finish the transfer in time")
                self._raise_if_aborted()
                self._aborted.wait(_POLL_S)
        self._posted.clear()

    def interrupt(self) -> None:
        self._aborted.set()
        start_thread("interrupt", self._abort)

    def close(self) -> None:
        self._aborted.set()
        self._abort()
        self._posted.clear()

    def _start(self, group: Group, frame: Tensor) -> None:
        if self._sending:
            self._posted.append(group.send([frame], RECEIVER, TAG))
        else:
            self._posted.append(group.recv([frame], SENDER, TAG))

    def _poll(self) -> bool:
        """Whether every operation has completed. Raises ConnectionError if one has failed.

        This never calls `work.wait()`. On an error that aborts its own pair alone, and the abort
        then waits for the kernels of the other pairs, which nobody is left to abort.
        """
        completed = [work.is_completed() for work in self._posted]
        if any(_has_failed(work) for work in self._posted):
            raise ConnectionError("NCCL reported an error, which is in the rank's log")
        return all(completed)

    def _raise_if_aborted(self) -> None:
        if self._aborted.is_set():
            raise ConnectionAbortedError("the transfer was aborted")

    def _abort(self) -> None:
        """Abort every pair. A second caller waits until the first has finished."""
        with self._aborting:
            with self._issuing:  # No call may be issuing on a group when it is aborted.
                pairs, self._pairs = self._pairs, []
            # One pair's abort waits for the others' kernels, so all go at once. A group call
            # would not help, since torch aborts on a new thread and NCCL's groups are per thread.
            with _last_resort(0, "the abort of a link"):
                for thread in [start_thread("abort", group.abort) for group, _, _ in pairs]:
                    thread.join()
                pairs.clear()  # Destroying a group can hang too.


def _has_failed(work: Any) -> bool:
    """`is_completed()` is true after an error too, but it then puts the error in this future."""
    result = work.get_future_result()
    return bool(result.done() and result.value() != _SUCCESS)


def _last_resort(expected: float, what: str) -> contextlib.AbstractContextManager[None]:
    """Exit if a call hangs inside NCCL, since nothing else can end its kernel on the GPU."""

    def give_up() -> None:
        print(f"NCCL is stuck in {what}, so this rank exits", file=sys.stderr, flush=True)
        os._exit(1)

    return _timer(expected + LAST_RESORT_S, give_up)


@contextlib.contextmanager
def _timer(seconds: float, action: Callable[[], None]) -> Iterator[None]:
    """Run `action` on another thread if the block takes longer than that."""
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
