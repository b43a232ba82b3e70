"""The sampler on a CPU. It takes a row at a time, so that its passes stay in the cache.

Nothing is sorted. Top-k needs only a partition. For top-p a token is drawn first, and one pass then
shows whether it lies in the nucleus. If not, it is struck out with all that are less likely, and
the next best is tried. That takes about 1 - ln(p) rounds.
"""

import functools
import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.rank.sampling.backend import PER_OUTPUT, Penalties, SamplingBackend, SamplingLimits
from workers.rank.sampling.noise import MIX_ROUNDS, gumbel_of

Floats = NDArray[np.float32]
Bits = NDArray[np.uint32]


class CpuSampling(SamplingBackend):
    """Uses numpy, whose `argmax` and `partition` are vectorised where torch's are not."""

    @np.errstate(all="ignore")
    def penalise(self, logits: Tensor, counts: Tensor, penalties: Penalties) -> None:
        all_logits, all_counts = logits.numpy(), counts.numpy()
        rows, slots = penalties.rows.tolist(), penalties.slots.tolist()
        for row, slot, amounts in zip(rows, slots, penalties.amounts.tolist(), strict=True):
            repetition, presence, frequency = amounts
            seen = np.flatnonzero(all_counts[slot] != 0)
            given, times = all_logits[row, seen], all_counts[slot, seen] // PER_OUTPUT
            scaled = np.where(given > 0, given / repetition, given * repetition)
            shifts = np.where(times > 0, presence + times * frequency, 0).astype(np.float32)
            all_logits[row, seen] = scaled - shifts

    def greedy(self, logits: Tensor) -> Tensor:
        return torch.from_numpy(logits.float().numpy().argmax(axis=1))

    @np.errstate(all="ignore")
    def sample(self, logits: Tensor, limits: SamplingLimits) -> Tensor:
        keys = limits.keys.numpy().view(np.uint32)
        rows = zip(logits.float().numpy(), limits.values.tolist(), keys, strict=True)
        return torch.tensor([_sample_row(row, key, *values) for row, values, key in rows])


def _sample_row(
    logits: Floats, key: Bits, temperature: float, top_k: float, top_p: float, floor: float
) -> int:
    best, vocab = int(logits.argmax()), len(logits)
    if not (temperature and math.isfinite(logits[best])):
        return best
    scores = logits - logits[best]
    scores /= temperature
    kth = np.partition(scores, -int(top_k))[-int(top_k)] if top_k < vocab else -math.inf
    # Top-p is a share of all that top-k keeps, so with a top-p, min-p must be applied later.
    least = max(kth, floor) if top_p > 1 else kth
    hashes = _token_hashes(vocab)
    if least == -math.inf:
        return _draw(scores, _noise(hashes, key), top_p, floor)
    kept = np.flatnonzero(scores >= least)
    return int(kept[_draw(scores[kept], _noise(hashes[kept], key), top_p, floor)])


def _draw(scores: Floats, noise: Floats, top_p: float, floor: float) -> int:
    """The index of the best noisy score among those that top-p and min-p keep."""
    noisy = np.add(noise, scores, out=noise)
    if floor > -math.inf:
        noisy[scores < floor] = -math.inf
    winner = int(noisy.argmax())
    if top_p > 1:
        return winner
    weights = np.exp(scores)
    nucleus = top_p * weights.sum()
    while scores[winner] < 0:
        likelier = scores > scores[winner]
        if (weights * likelier).sum() < nucleus:
            break
        noisy = np.where(likelier, noisy, -math.inf)
        winner = int(noisy.argmax())
    return winner


def _noise(hashes: Bits, key: Bits) -> Floats:
    bits = hashes * key[0]
    bits += key[1]
    return gumbel_of(torch.from_numpy(_mix(bits).view(np.int32))).numpy()


@functools.lru_cache(maxsize=1)
def _token_hashes(vocab: int) -> Bits:
    return _mix(np.arange(vocab, dtype=np.uint32))


def _mix(bits: Bits) -> Bits:
    for shift, factor in MIX_ROUNDS:
        bits ^= bits >> shift
        bits *= np.uint32(factor)
    bits ^= bits >> 16
    return bits
