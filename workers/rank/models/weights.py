"""Arranges one rank's share of a checkpoint's tensors for our own layers."""

import torch
from torch import Tensor

from workers.messages import Span
from workers.rank.device import Device
from workers.rank.linear import Linear, linear
from workers.rank.models.files import TensorFiles
from workers.rank.models.rope import pair_up

_ROTATED = ("q_proj", "k_proj", "q_norm", "k_norm")


class Weights:
    """Reads a Llama-family model's weights, with queries and keys in the order that RoPE wants."""

    def __init__(self, device: Device) -> None:
        self._device, self._config = device, device.setup.config
        self._files = TensorFiles(device)

    def has(self, name: str) -> bool:
        return name in self._files.names

    def read(self, name: str, *spans: Span) -> Tensor:
        """A tensor, or some rows and columns of it."""
        part = self._files.read(name, *spans)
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
