"""Reads one rank's share of a checkpoint's tensors, and nothing else."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from workers.checkpoint import weight_files
from workers.messages import Span
from workers.rank.device import Device
from workers.rank.linear import Linear, linear
from workers.rank.models.rope import pair_up

_ROTATED = ("q_proj", "k_proj", "q_norm", "k_norm")


class Weights:
    """Reads slices of safetensors files onto the device, in its type."""

    def __init__(self, device: Device) -> None:
        self._device, self._config = device, device.setup.config
        folder = Path(device.setup.model_dir)
        self._files: dict[str, Any] = {}
        for name in weight_files(folder):
            file: Any = safe_open(folder / name, framework="pt")
            self._files |= dict.fromkeys(file.keys(), file)

    def read(self, name: str, *spans: Span) -> Tensor:
        """A tensor, or some rows and columns of it."""
        stored = self._files[name].get_slice(name)
        part: Tensor = stored[tuple(slice(*span) for span in spans) or slice(None)]
        # A view of the mapped file would change or fault if the file changed, so this copies.
        part = part.to(self._device.where, self._device.dtype, copy=True).contiguous()
        return pair_up(part, self._config.head_dim) if name.split(".")[-2] in _ROTATED else part

    def split_by_output(self, prefix: str, parts: dict[str, Span]) -> Linear:
        """Some rows of several projections of one input, fused into one product."""

        def fuse(kind: str) -> Tensor:
            return torch.cat([self.read(f"{prefix}.{p}.{kind}", rows) for p, rows in parts.items()])

        return linear(fuse("weight"), fuse("bias") if parts.keys() & self._config.biased else None)

    def split_by_input(self, prefix: str, part: str, columns: Span) -> Linear:
        """Some columns of a projection. The ranks' results are summed, so one adds the bias."""
        weight = self.read(f"{prefix}.{part}.weight", (0, self._config.hidden_size), columns)
        biased = part in self._config.biased and self._device.setup.shard.tp_rank == 0
        return linear(weight, self.read(f"{prefix}.{part}.bias") if biased else None)
