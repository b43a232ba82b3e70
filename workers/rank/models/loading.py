"""Chooses between our own layers and transformers' for a model."""

from typing import Protocol

from torch import Tensor

from workers.rank.attention.backend import AttentionBackend
from workers.rank.device import Device
from workers.rank.groups import Collectives
from workers.rank.models.model import ModelShard
from workers.rank.node import RankProgress


class StageModel(Protocol):
    """This rank's share of one pipeline stage. `ModelShard` describes each member."""

    first: bool
    last: bool
    capturable: bool

    def forward(
        self, backend: AttentionBackend, hidden: Tensor | None, rows: Tensor | None = None
    ) -> Tensor: ...

    def logits(self, hidden: Tensor) -> Tensor: ...


def load_model(device: Device, groups: Collectives, progress: RankProgress) -> StageModel:
    if not device.setup.config.library:
        return ModelShard(device, groups, progress)
    # Importing transformers takes seconds, which our own families need not pay.
    from workers.rank.models.library.shard import LibraryShard

    return LibraryShard(device, groups, progress)
