"""Gathers a step's small arrays in pinned memory, so that they reach the device in one copy."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 16


class Uploads:
    """A pinned buffer and its twin on the device, both of which grow as needed."""

    def __init__(self, where: torch.device, size: int) -> None:
        self._where = where
        self._used = self._flushed = 0
        self._allocate(size)

    def add(self, array: NDArray[Any]) -> Tensor:
        """Return the tensor that will hold the array from the next `flush` until `reset`."""
        source, place = torch.from_numpy(array), self._take(array.nbytes)
        self._host_bytes[place] = array.reshape(-1).view("uint8")
        return self._device[place].view(source.dtype).view(source.shape)

    def flush(self) -> None:
        if self._flushed < self._used:
            new = slice(self._flushed, self._used)
            self._device[new].copy_(self._host[new], non_blocking=True)
            self._flushed = self._used

    def download(self, tensor: Tensor) -> Tensor:
        """Queue a copy into the pinned buffer. Pinning new memory could wait for the device."""
        self.flush()
        place = self._take(tensor.nbytes)
        self._flushed = self._used
        on_host = self._host[place].view(tensor.dtype).view(tensor.shape)
        return on_host.copy_(tensor, non_blocking=True)

    def reset(self) -> None:
        """Reuse the buffers. The device must have finished all work that reads them."""
        self._used = self._flushed = 0

    def _take(self, size: int) -> slice:
        if self._used + size > len(self._host):
            # torch keeps the old buffers for as long as a copy or a view still needs them.
            self.flush()
            self._allocate(2 * max(len(self._host), size))
        place = slice(self._used, self._used + size)
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return place

    def _allocate(self, size: int) -> None:
        size += -size % _ALIGNMENT
        self._host = torch.empty(size, dtype=torch.uint8).pin_memory()
        self._host_bytes = self._host.numpy()
        self._device = torch.empty(size, dtype=torch.uint8, device=self._where)
        self.reset()
