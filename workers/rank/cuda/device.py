"""One GPU. Plans run on its default stream, and nothing waits for the device as a whole."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from pdcore.errors import FatalError
from workers.messages import Setup
from workers.rank.cuda import nccl
from workers.rank.cuda.uploads import Uploads
from workers.rank.device import MOST_LAUNCHED, Device
from workers.rank.distributed.channel import Channel, Group
from workers.rank.distributed.store import RelayStore

_UPLOAD_BYTES = 16 * 2**20


class CudaDevice(Device):
    """Allocates memory, uploads a step's inputs and makes NCCL groups, on one GPU."""

    kind = "cuda"
    serial_links = True

    def __init__(self, setup: Setup) -> None:
        self.where = claim_gpu(setup.device_index)
        super().__init__(setup)
        nccl.configure(setup)
        # cuDNN builds and loads a kernel for each new shape, which would wait behind a transfer.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.backend = f"nccl-{nccl.version()}"
        self._uploads = deque(Uploads(self.where, _UPLOAD_BYTES) for _ in range(MOST_LAUNCHED))
        # All links share this stream. torch reuses 32 in turn, so more would collide with NCCL's.
        self._side_stream = torch.cuda.Stream(self.where)  # type: ignore[no-untyped-call]

    def _best_dtype(self) -> str:
        native = torch.cuda.get_device_capability(self.where) >= (8, 0)
        return "bfloat16" if native and self.setup.config.dtype != "float16" else "float16"

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.where)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return self._uploads[0].add(array)

    def flush(self) -> None:
        self._uploads[0].flush()

    def download(self, tensor: Tensor) -> Tensor:
        return self._uploads[0].download(tensor)

    def end_plan(self) -> Callable[[], bool]:
        self._uploads.rotate()
        self._uploads[0].reset()
        return self.mark()

    def mark(self) -> Callable[[], bool]:
        event = torch.cuda.Event()  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.where))
        return event.query

    def finish(self) -> None:
        torch.cuda.current_stream(self.where).synchronize()
        self._uploads[0].reset()

    def aside(self) -> AbstractContextManager[object]:
        torch.cuda.set_device(self.where)  # A new thread starts out on the first GPU.
        return torch.cuda.stream(self._side_stream)

    def group(self, store: RelayStore, rank: int, size: int) -> Group:
        return nccl.worker_group(store, rank, size, self.setup.timeout, self.where)

    def channel(self, sending: bool) -> Channel:
        return nccl.NcclChannel(self.where, sending)

    def spare_bytes(self, headroom: int) -> int:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.where)
        allowed = int(total * self.setup.memory_fraction) - torch.cuda.memory_allocated(self.where)
        return min(allowed, free - headroom)


def claim_gpu(index: int) -> torch.device:
    """Make that GPU the current one, or raise FatalError with the flags to change."""
    if not torch.cuda.is_available():
        reason = "it sees no GPU" if torch.version.cuda else "it is a build for CPUs"
        raise FatalError(f"--device cuda cannot be used with torch {torch.__version__}: {reason}")
    if index >= (count := torch.cuda.device_count()):
        raise FatalError(
            f"a rank needs GPU {index}, but only {count} can be seen: lower --base-gpu-id, "
            "--tp-size or --pp-size, or raise --nnodes"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
