"""Groups and the KV channel on Gloo, for CPUs."""

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from workers.rank.distributed.channel import RECEIVER, SENDER, TAG, Group, time_left
from workers.rank.distributed.store import RelayStore
from workers.rank.node import start_thread


def gloo_group(store: RelayStore, rank: int, size: int, timeout: timedelta, host: str) -> Group:
    """Blocks until the other ranks have connected. Listens on `host` alone."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host, lazy_init=False)]
    options._timeout, options._threads = timeout, 1
    return gloo(store, rank, size, options)


class GlooChannel:
    """A `Channel` whose calls all run on the link's thread, so that it blocks no step."""

    on_compute_thread = False
    transport = "tcp"

    def __init__(self, host: str, sending: bool) -> None:
        self._host, self._sending = host, sending
        self._rank, self._peer = (SENDER, RECEIVER) if sending else (RECEIVER, SENDER)
        self._pairs: list[tuple[Group, RelayStore, Tensor]] = []
        self._posted: list[dist.Work] = []

    def connect(self, store: RelayStore, staging: Tensor) -> None:
        group = gloo_group(store, self._rank, 2, time_left(store.relay.deadline), self._host)
        self._pairs.append((group, store, staging))

    def post(self, sizes: list[int]) -> None:
        for (group, _, staging), size in zip(self._pairs, sizes, strict=True):
            if self._sending:
                self._posted.append(group.send([staging[:size]], self._peer, TAG))
            else:  # Offer the whole buffer, since a longer message than expected kills Gloo.
                self._posted.append(group.recv([staging], self._peer, TAG))

    def wait(self, deadline: float) -> None:
        for work in self._posted:
            if not work.wait(time_left(deadline)):
                raise ConnectionAbortedError("the transfer was aborted")
        self._posted.clear()

    def interrupt(self) -> None:
        pairs = list(self._pairs)
        start_thread("interrupt", lambda: self._hang_up(pairs))

    def close(self) -> None:
        self._hang_up(self._pairs)
        self._posted.clear()
        self._pairs.clear()

    def _hang_up(self, pairs: list[tuple[Group, RelayStore, Tensor]]) -> None:
        # Gloo's abort does nothing, but a wait that times out closes the group and wakes the rest.
        for group, _, _ in pairs:
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1)], self._peer, TAG + 1).wait(timedelta(milliseconds=1))
