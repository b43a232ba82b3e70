"""Groups and the KV channel on NCCL.

A worker's own groups keep torch's watchdog, which ends the process on an error. A link's pairs must
not, since a peer's death is no reason to die: they have no watchdog, and every deadline is ours.
"""

import contextlib
import ipaddress
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from workers.messages import Setup
from workers.rank.distributed.channel import RECEIVER, SENDER, TAG, Group
from workers.rank.distributed.store import RelayStore
from workers.rank.node import start_thread

LINK_BYTES = 128 * 2**20
"""NCCL's own buffers for one link, outside torch's allocator: two pairs of `_PAIR_BLOCKS`."""
LAST_RESORT_S = 30.0
_PAIR_BLOCKS = 8
_WARM_UP_ELEMENTS = 4 * 2**20
_POLL_S = 0.0002


def _backend() -> Any:
    return getattr(dist, "ProcessGroupNCCL")  # noqa: B009 - builds for CPUs lack it


def version() -> str:
    return ".".join(map(str, _backend().get_runtime_nccl_version()))


def configure(setup: Setup) -> None:
    """Set the environment before the first group exists, since most of it is read only once."""
    # This one changes later. It is added now, since adding a variable races with NCCL's threads.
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


def worker_group(
    store: RelayStore, rank: int, size: int, timeout: float, where: torch.device
) -> Group:
    options = _backend().Options()
    options._timeout, options.config.blocking = timedelta(seconds=timeout), 1
    group = _backend()(store, rank, size, options)
    group.eager_connect_single_device(where)
    return group


class NcclChannel:
    """The compute thread issues every operation. The link's thread only polls and aborts."""

    on_compute_thread = True

    def __init__(self, where: torch.device, sending: bool) -> None:
        self._where, self._sending = where, sending
        self._pairs: list[tuple[Group, RelayStore, Tensor]] = []
        self._posted: list[dist.Work] = []
        self._interrupted = threading.Event()

    def connect(self, store: RelayStore, staging: Tensor) -> None:
        # A group that is made with this set starts no watchdog and no monitor.
        os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
        options = _backend().Options(is_high_priority_stream=True)
        options._timeout = timedelta(seconds=LAST_RESORT_S)
        options.config.blocking = 0  # Only a non-blocking communicator can be aborted safely.
        options.config.max_ctas = _PAIR_BLOCKS
        group = _backend()(store, SENDER if self._sending else RECEIVER, 2, options)
        self._pairs.append((group, store, staging))
        group.eager_connect_single_device(self._where)
        # That call returns before the pair is built, and the first transfer on each of NCCL's
        # channels blocks the host. A large warm-up transfer gets both out of the way.
        self._start(group, staging[:_WARM_UP_ELEMENTS])

    def post(self, sizes: list[int]) -> None:
        for (group, _, staging), size in zip(self._pairs, sizes, strict=True):
            self._start(group, staging[:size])

    def wait(self, deadline: float) -> None:
        with _last_resort(deadline - time.monotonic(), "a poll of a link's transfer"):
            for work in self._posted:
                # Not `work.wait(timeout)`: it cannot be interrupted, and aborts one pair alone.
                while not work.is_completed():
                    if self._interrupted.wait(_POLL_S):
                        raise ConnectionAbortedError("the transfer was aborted")
                    if time.monotonic() >= deadline:
                        raise TimeoutError("the peer did not finish the transfer in time")
                work.wait()  # a failed operation is complete too, and raises here
        self._posted.clear()

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        # One pair's abort can wait for another's stuck kernel, so all go at once. Grouping the
        # calls would do nothing: torch aborts on a new thread, and NCCL's groups are per thread.
        with _last_resort(0, "the abort of a link"):
            for thread in [start_thread("abort", group.abort) for group, _, _ in self._pairs]:
                thread.join()
            self._posted.clear()
            self._pairs.clear()

    def _start(self, group: Group, frame: Tensor) -> None:
        if self._sending:
            self._posted.append(group.send([frame], RECEIVER, TAG))
        else:
            self._posted.append(group.recv([frame], SENDER, TAG))


@contextlib.contextmanager
def _last_resort(expected: float, what: str) -> Iterator[None]:
    """A call that hangs inside NCCL leaves a kernel on the GPU that only our exit can end."""

    def give_up() -> None:
        print(f"NCCL is stuck in {what}, so this rank exits", file=sys.stderr, flush=True)
        os._exit(1)

    timer = threading.Timer(max(expected, 0) + LAST_RESORT_S, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
