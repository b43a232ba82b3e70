"""Applies grammars' token masks to logits.

A mask has one bit for each token, least significant bit first, and a set bit allows the token.
Masks go to the device packed, and a lookup table expands them there a byte at a time.
"""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from workers.rank.device import Device

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_BIASES = np.where(_BITS, 0, -np.inf).astype(np.float32)
"""For each value of a mask's byte, what to add to the logits of its eight tokens."""


class TokenMasks:
    """The masks of one step, by row of the logits. Tokens past a mask's end are forbidden."""

    def __init__(self, masks: dict[int, bytes], device: Device) -> None:
        width = -(-device.setup.config.vocab_size // 8)
        rows = sorted(masks)
        packed = bytearray().join(masks[row][:width].ljust(width, b"\0") for row in rows)
        self.packed = device.upload(np.frombuffer(packed, np.uint8).reshape(len(masks), width))
        self.rows = device.upload(np.array(rows, dtype=np.int64))
        self._biases = device.upload(_BIASES)

    def apply(self, logits: Tensor) -> None:
        """Set the logits of forbidden tokens to minus infinity, in place."""
        biases = F.embedding(self.packed.int(), self._biases).flatten(1)[:, : logits.shape[1]]
        every_row = len(self.rows) == len(logits)
        masked = logits if every_row else logits.index_select(0, self.rows)
        # The logits are made finite first, so that an allowed token wins even if all are banned.
        masked.nan_to_num_().add_(biases)
        if not every_row:
            logits.index_copy_(0, self.rows, masked)
