"""Gumbel noise that follows from (seed, position, token) alone.

It comes from integer hashing, which unlike a generator gives the same bits on every device. So a
draw depends on neither the batch, the layout nor the device, and no state is handed over.
"""

from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MIX_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))
"""The shifts and factors of MurmurHash3's finaliser, which ends with one more shift of 16."""


def noise_keys(seeds: NDArray[np.uint64], positions: NDArray[np.int64]) -> NDArray[np.int32]:
    """A factor and an offset for each draw, from which its tokens' noise is made."""
    pairs = np.column_stack([seeds, positions.astype(np.uint64)]).astype("<u8").tobytes()
    digests = [blake2b(pairs[i : i + 16], digest_size=8).digest() for i in range(0, len(pairs), 16)]
    keys = np.frombuffer(b"".join(digests), "<i4").reshape(-1, 2).astype(np.int32)
    keys[:, 0] |= 1  # With an odd factor, no two tokens get the same bits.
    return keys


def gumbel_noise(keys: Tensor, vocab: int) -> Tensor:
    """The noise of every token, for each row of `keys`."""
    tokens = _mix(torch.arange(vocab, dtype=torch.int32, device=keys.device))
    return gumbel_of(_mix((tokens * keys[:, :1]).add_(keys[:, 1:])))


def gumbel_of(bits: Tensor) -> Tensor:
    """Turn hashed int32 values into noise. They are overwritten."""
    # The largest noise comes from values near 0, where float32 is most precise.
    uniform = bits.bitwise_and_(2**31 - 1).float().add_(0.5).mul_(2.0**-31)
    return uniform.clamp_(max=1 - 2.0**-24).neg_().log1p_().neg_().log_().neg_()


def _mix(bits: Tensor) -> Tensor:
    """Hash int32 values in place. The masks make the shifts unsigned."""
    for shift, factor in MIX_ROUNDS:
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)).mul_(factor - 2**32)
    return bits.bitwise_xor_((bits >> 16).bitwise_and_(2**16 - 1))
