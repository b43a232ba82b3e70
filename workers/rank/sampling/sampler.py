"""Picks tokens by Gumbel-max, with noise that follows from (seed, position, token) alone.

So a draw depends on neither the batch, the layout nor the device, and no state is handed over.
Everything that a step's draws need is worked out on the host beforehand and uploaded with the
batch, and nothing here reads a tensor back.
"""

import hashlib
import math
import struct
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from workers.messages import Draw, Sampling
from workers.rank.device import Device
from workers.rank.sampling.masks import TokenMasks

_GREEDY_BELOW = 1e-5
"""A lower temperature is greedy, since dividing by it can overflow."""


class Sampler:
    """One step's draws, each with the position of the token that it picks.

    `masks` has a grammar's bit mask, or None, for each draw.
    """

    def __init__(
        self, draws: list[tuple[Draw, int]], device: Device, masks: Sequence[bytes | None] = ()
    ) -> None:
        vocab = device.setup.config.vocab_size
        scales: dict[int, float] = {}
        shifts: dict[int, float] = {}
        for row, (draw, _) in enumerate(draws):
            if (penalty := draw.sampling.repetition_penalty) != 1:
                scales |= {row * vocab + token: penalty for token in {*draw.prompt, *draw.output}}
            shifts |= {row * vocab + token: shift for token, shift in _shifts(draw, vocab).items()}
        self._scales, self._shifts = _sparse(scales, device), _sparse(shifts, device)
        by_row = {row: mask for row, mask in enumerate(masks) if mask is not None}
        self._masks = TokenMasks(by_row, device) if by_row else None

        sampled = [
            row for row, (draw, _) in enumerate(draws) if draw.sampling.temperature >= _GREEDY_BELOW
        ]
        limits = [_limits(draws[row][0].sampling, vocab) for row in sampled]
        keys = [_key(draws[row][0].sampling.seed, draws[row][1]) for row in sampled]
        self._ranked = any(top_k < vocab or top_p < math.inf for _, top_k, top_p, _ in limits)
        self._sampled = None
        if sampled:
            self._sampled = device.upload(np.array(sampled, dtype=np.int64))
            self._limits = device.upload(np.array(limits, dtype=np.float32))
            self._keys = device.upload(np.array(keys, dtype=np.int32))

    def pick(self, logits: Tensor) -> Tensor:
        """Pick one token for each row of float32 logits. The logits are overwritten."""
        flat = logits.view(-1)
        if self._scales:
            places, penalties = self._scales
            seen = flat[places]
            flat[places] = torch.where(seen > 0, seen / penalties, seen * penalties)
        if self._shifts:
            flat.index_add_(0, *self._shifts)
        if self._masks:
            self._masks.apply(logits)
        if self._sampled is not None:
            logits[self._sampled] = self._perturb(logits[self._sampled])
        return logits.argmax(dim=1)

    def _perturb(self, logits: Tensor) -> Tensor:
        temperature, top_k, top_p, floor = self._limits[:, :, None].unbind(1)
        scores = logits.sub_(logits.amax(dim=1, keepdim=True)).div_(temperature)
        if self._ranked:
            floor = torch.maximum(floor, _least_kept(scores, top_k, top_p))
        scores.masked_fill_(scores < floor, -torch.inf)
        return scores.add_(gumbel_noise(self._keys, scores.shape[1]))


def gumbel_noise(keys: Tensor, vocab: int) -> Tensor:
    """Noise from integer hashing, which unlike a generator gives the same bits on every device."""
    tokens = _mix(torch.arange(vocab, dtype=torch.int32, device=keys.device))
    bits = _mix((tokens * keys[:, :1]).add_(keys[:, 1:])).bitwise_and_(2**31 - 1)
    # The largest noise comes from values near 0, where float32 is most precise.
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix(bits: Tensor) -> Tensor:
    """MurmurHash3's finaliser, in place. The masks make int32's shifts unsigned."""
    for shift, factor in ((16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32)):
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)).mul_(factor)
    return bits.bitwise_xor_((bits >> 16).bitwise_and_(2**16 - 1))


def _key(seed: int, position: int) -> tuple[int, int]:
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    factor, offset = struct.unpack("<ii", digest)
    return factor | 1, offset  # With an odd factor, no two tokens get the same bits.


def _limits(sampling: Sampling, vocab: int) -> tuple[float, float, float, float]:
    """The temperature, top-k, top-p, and the least score that min-p allows."""
    top_k = sampling.top_k if 0 < sampling.top_k < vocab else vocab
    # A top-p of 1 keeps every token, even if rounding takes the running sum to 1 early.
    top_p = sampling.top_p if sampling.top_p < 1 else math.inf
    floor = math.log(sampling.min_p) if sampling.min_p else -math.inf
    return min(sampling.temperature, 1e30), top_k, top_p, floor


def _least_kept(scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Each row's lowest score within top-k and then top-p. Tokens that tie with it are kept."""
    if scores.is_cpu:  # numpy's sort is vectorised, and tens of times faster
        ranked = torch.from_numpy(np.sort(scores.neg().numpy())).neg_()
    else:
        ranked = scores.sort(descending=True).values
    kth = ranked.gather(1, top_k.long() - 1)
    mass = ranked.masked_fill(ranked < kth, -torch.inf).softmax(dim=1).cumsum_(dim=1)
    last = (mass < top_p).sum(dim=1, keepdim=True).clamp_(max=scores.shape[1] - 1)
    return torch.maximum(kth, ranked.gather(1, last))


def _shifts(draw: Draw, vocab: int) -> dict[int, float]:
    """What is added to the logits of some tokens."""
    sampling, shifts = draw.sampling, dict(draw.sampling.logit_bias)
    for token, count in Counter(draw.output).items() if draw.output else ():
        penalty = sampling.presence_penalty + count * sampling.frequency_penalty
        shifts[token] = shifts.get(token, 0) - penalty
    shifts |= dict.fromkeys(draw.banned, -math.inf)
    # A token beyond the vocabulary would land in the next row, which is another request's.
    return {token: shift for token, shift in shifts.items() if 0 <= token < vocab}


def _sparse(values: dict[int, float], device: Device) -> tuple[Tensor, Tensor] | None:
    """Upload flat indices into the logits, and a value for each."""
    if not values:
        return None
    places = np.fromiter(values, np.int64, len(values))
    amounts = np.fromiter(values.values(), np.float64, len(values))
    with np.errstate(over="ignore"):
        return device.upload(places), device.upload(amounts.astype(np.float32))
