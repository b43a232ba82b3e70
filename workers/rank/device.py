"""Where a rank computes. This is the CPU; `cuda/device.py` changes what differs on a GPU."""

import contextlib
import ctypes
import math
import os
import platform
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdcore.errors import describe
from workers.messages import Setup
from workers.rank.distributed.channel import Channel, Group
from workers.rank.distributed.gloo import GlooChannel, gloo_group
from workers.rank.distributed.store import RelayStore

MOST_LAUNCHED = 4
"""How many plans may be queued on the device. Each has buffers of its own for its uploads."""
_CACHE_LINE = 64
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Device:
    """Allocates memory, uploads a step's inputs and makes process groups, on the CPU."""

    kind = "cpu"
    where = torch.device("cpu")
    backend = "gloo"
    serial_links = False
    """Whether transfers on different links wait for each other, as they do on NCCL."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.dtype_name = self._best_dtype() if setup.dtype == "auto" else setup.dtype
        self.dtype: torch.dtype = getattr(torch, self.dtype_name)

    def _best_dtype(self) -> str:
        # Without instructions for it, bfloat16 is slower than float32 as well as less precise.
        native = torch.cpu._is_avx512_bf16_supported()
        return "bfloat16" if native and self.setup.config.dtype == "bfloat16" else "float32"

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate a large buffer through numpy, which asks for huge pages where torch does not."""
        memory = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, dtype=np.uint8)
        aligned = memory[-memory.ctypes.data % _CACHE_LINE :][: len(memory) - _CACHE_LINE]
        return torch.from_numpy(aligned).view(dtype).view(shape)

    def upload(self, array: NDArray[Any]) -> Tensor:
        """The array as a tensor, which may be read from the next `flush` to the plan's end."""
        return torch.from_numpy(array)

    def flush(self) -> None:
        """Send the pending uploads to the device in one copy."""

    def download(self, tensor: Tensor) -> Tensor:
        """Queue a copy to the host, which may be read once the device has done the plan."""
        return tensor

    def mark(self) -> Callable[[], bool]:
        """Return a test of whether the device has done all that is queued now. Neither waits."""
        return lambda: True

    def end_plan(self) -> Callable[[], bool]:
        """Give the next plan its own buffers for uploads, and return a `mark`."""
        return self.mark()

    def finish(self) -> None:
        """Wait until the device has done all that is queued."""

    def aside(self) -> contextlib.AbstractContextManager[object]:
        """A context for other threads, in which their work does not queue behind the plan's."""
        return contextlib.nullcontext()

    def group(self, store: RelayStore, rank: int, size: int) -> Group:
        """Join one of the worker's tensor- or pipeline-parallel groups."""
        return gloo_group(store, rank, size, timedelta(seconds=self.setup.timeout), self.setup.host)

    def channel(self, sending: bool) -> Channel:
        """This rank's end of a new link."""
        return GlooChannel(self.setup.host, sending)

    def spare_bytes(self, headroom: int) -> int:
        """What is left for the pool and the staging buffers, if `headroom` is to stay free."""
        return int(_available_memory() * self.setup.memory_fraction) - headroom


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's caching allocator has an exception of its own for this.
    signs = ("out of memory", "allocate memory", "alloc_failed", "memoryerror")
    return any(sign in describe(error).lower() for sign in signs)


def keep_freed_memory() -> None:
    """Stop glibc from returning each layer's activations to Linux, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


def _available_memory() -> int:
    """The machine's free memory, or what is left under a container's limit if that is less."""
    amounts = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, KeyError):
        amounts.append(_read_table(Path("/proc/meminfo"))["MemAvailable:"] * 1024)
    for limit, used in (("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss")):
        path = Path("/sys/fs/cgroup", limit)
        with contextlib.suppress(OSError, KeyError, ValueError):  # no such cgroup, or no limit
            amounts.append(int(path.read_text()) - _read_table(path.with_name("memory.stat"))[used])
    return min(amounts)


def _read_table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
