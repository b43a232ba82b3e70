"""The sampler on a GPU, with one Triton kernel for each of its parts."""

import torch
from torch import Tensor

from workers.rank.sampling import kernels
from workers.rank.sampling.backend import Penalties, SamplingBackend, SamplingLimits
from workers.rank.sampling.masks import TokenMasks

_EDIT_BLOCK = 2048
SAMPLE_BLOCK = 4096
"""A top-k up to about this size is found among few tokens. A larger one reads its row 31 times."""


class FusedSampling(SamplingBackend):
    """Reads logits in the model's own type, and makes no tensor of their size but scratch space."""

    def penalise(self, logits: Tensor, counts: Tensor, penalties: Penalties) -> None:
        vocab = logits.shape[1]
        kernels.penalise[len(penalties.rows), -(-vocab // _EDIT_BLOCK)](
            logits, counts, penalties.rows, penalties.slots, penalties.amounts, vocab, _EDIT_BLOCK
        )

    def mask(self, logits: Tensor, masks: TokenMasks) -> None:
        vocab = logits.shape[1]
        kernels.forbid[len(masks.rows), -(-vocab // _EDIT_BLOCK)](
            logits, masks.rows, masks.packed, vocab, _EDIT_BLOCK
        )

    def sample(self, logits: Tensor, limits: SamplingLimits) -> Tensor:
        rows, vocab = logits.shape
        lists = torch.empty_like(logits, dtype=torch.int32)
        picked = logits.new_empty(rows, dtype=torch.int64)
        kernels.sample[(rows,)](
            logits, limits.values, limits.keys, lists, picked, vocab, SAMPLE_BLOCK, num_warps=16
        )
        return picked
