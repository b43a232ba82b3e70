"""What a link needs of a backend. The rules are NCCL's, and Gloo keeps to them too."""

import re
import time
from datetime import timedelta
from typing import Any, Protocol

from torch import Tensor

from pdcore.errors import describe
from workers.rank.distributed.store import RelayStore

Group = Any
"""A `ProcessGroupGloo` or `ProcessGroupNCCL`, whose type stubs lack most of their methods."""

SENDER, RECEIVER = 0, 1
TAG = 0
"""NCCL ignores tags and matches by order, so we use only this one on Gloo too."""

_NOISE = re.compile(r"\[[^][]*\.(?:cc|cpp|h):\d+\] | This is typically caused.*")


class Channel(Protocol):
    """One rank's two-member groups on one link, each with its own staging buffer."""

    on_compute_thread: bool
    """Whether `connect` and `post` must run on the compute thread, and not on the link's."""

    @property
    def transport(self) -> str:
        """The slowest of `TRANSPORTS` among the pairs that were just built. Empty if unknown."""

    def connect(self, store: RelayStore, staging: Tensor) -> None:
        """Build one more pair, by the store's deadline."""

    def post(self, sizes: list[int]) -> None:
        """Start to move that many elements of each pair's buffer."""

    def wait(self, deadline: float) -> None:
        """Return only if all that was posted has really arrived or left."""

    def interrupt(self) -> None:
        """Make `wait` raise soon. Any thread may call this, and it never blocks."""

    def close(self) -> None:
        """Abort and free every pair."""


def describe_failure(error: BaseException) -> str:
    """Describe an error for clients, without Gloo's source paths and stock advice."""
    return _NOISE.sub("", describe(error))


def time_left(deadline: float) -> timedelta:
    """Return the time until a deadline. It is never zero, which torch takes for no limit."""
    return timedelta(seconds=max(deadline - time.monotonic(), 0.001))
