"""Keeps each running sequence's sampling state on the rank, in a numbered slot.

A step's host work is all in `prepare`, and its device work is all in `pick`. On a GPU `pick` reads
nothing back, so the next step can be queued before this one's tokens are known.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdcore.errors import describe
from workers.messages import Draw, Sampling
from workers.rank.device import Device, is_out_of_memory
from workers.rank.sampling.backend import (
    IN_PROMPT,
    PER_OUTPUT,
    Penalties,
    SamplingBackend,
    SamplingLimits,
)
from workers.rank.sampling.checks import check_sampling
from workers.rank.sampling.cpu import CpuSampling
from workers.rank.sampling.masks import TokenMasks
from workers.rank.sampling.noise import noise_keys

Indices = NDArray[np.int64]
_GREEDY_BELOW = 1e-5
"""A lower temperature is greedy, since dividing by it can overflow."""
_NO_PENALTIES = (1.0, 0.0, 0.0)


@dataclass(frozen=True)
class _Shifts:
    """What is added to the logits of some tokens."""

    tokens: Indices
    amounts: NDArray[np.float32]


@dataclass(frozen=True)
class _FirstCounts:
    """The slots whose counts start afresh, and their tokens as flat indices into the table."""

    slots: Tensor
    prompts: Tensor
    outputs: Tensor


@dataclass(frozen=True)
class Draws:
    """What one step's `pick` needs on the device. A part is None if no row uses it."""

    first_counts: _FirstCounts | None
    penalties: Penalties | None
    shifts: tuple[Tensor, Tensor] | None
    """Flat indices into the logits, and what to add at each."""
    masks: TokenMasks | None
    limits: SamplingLimits | None


class SlotSampler:
    """The sampling parameters and penalty counts of up to `slots` sequences."""

    def __init__(self, device: Device, slots: int) -> None:
        self._device, self._vocab = device, device.setup.config.vocab_size
        self.backend = CpuSampling() if device.kind == "cpu" else SamplingBackend()
        self._seeds = np.zeros(slots, dtype=np.uint64)
        self._limits = np.full((slots, 4), _limits(Sampling(), self._vocab), dtype=np.float32)
        self._penalties = np.full((slots, 3), _NO_PENALTIES)
        self._penalised = np.zeros(slots, dtype=np.bool_)
        self._counts = device.empty((slots, self._vocab), torch.int32)
        self._uncounted: dict[int, Draw] = {}
        """The slots whose counts the next step must set up."""
        self._biased = np.zeros(slots, dtype=np.bool_)
        self._banned_until = np.zeros(slots)
        self._shifts: dict[int, tuple[_Shifts, _Shifts]] = {}
        """A slot's biases, without and with its banned tokens."""

    def use_kernels(self, notify: Callable[[str], None]) -> None:
        """On a GPU, switch to the Triton kernels if they pass their check."""
        if self._device.kind != "cuda":
            return
        try:
            fast = fused_backend()
            check_sampling(fast, self._device)
        except Exception as error:  # Triton's compiler can raise anything.
            if is_out_of_memory(error):
                raise
            notify(f"the sampler's kernels failed their check, so torch sorts: {describe(error)}")
        else:
            self.backend = fast

    def put(self, slot: int, draw: Draw, banned_until: float = math.inf) -> None:
        """Give a slot to a sequence. `draw.banned` holds at positions before `banned_until`."""
        sampling = draw.sampling
        self._seeds[slot] = sampling.seed
        self._limits[slot] = _limits(sampling, self._vocab)
        self._penalised[slot] = sampling.penalised
        if sampling.penalised:
            self._uncounted[slot] = draw
            self._penalties[slot] = (
                sampling.repetition_penalty,
                sampling.presence_penalty,
                sampling.frequency_penalty,
            )
        self._biased[slot] = bool(sampling.logit_bias)
        self._banned_until[slot] = banned_until if draw.banned else 0
        if sampling.logit_bias or draw.banned:
            with_bans = sampling.logit_bias | dict.fromkeys(draw.banned, -math.inf)
            self._shifts[slot] = self._shifts_of(sampling.logit_bias), self._shifts_of(with_bans)

    def prepare(
        self,
        slots: Sequence[int] | Indices,
        positions: Sequence[int] | Indices,
        masks: dict[int, bytes] | None = None,
    ) -> Draws:
        """Upload what a step needs. Every result must be passed to `pick`, in order.

        Each row of the logits has a slot, and the position of the token to pick. `masks` has the
        grammars' masks by row.
        """
        slots, positions = np.asarray(slots, np.int64), np.asarray(positions, np.int64)
        return Draws(
            self._upload_first_counts(),
            self._upload_penalties(slots),
            self._upload_shifts(slots, positions),
            TokenMasks(masks, self._device) if masks else None,
            self._upload_limits(slots, positions),
        )

    def pick(self, draws: Draws, logits: Tensor) -> Tensor:
        """Pick each row's token, and count it for its slot. float32 logits may be overwritten."""
        backend, counts, logits = self.backend, self._counts, logits.contiguous()
        if first := draws.first_counts:
            counts.index_fill_(0, first.slots, 0)
            counts.view(-1).index_fill_(0, first.prompts, IN_PROMPT)
            self._count(first.outputs)
        if draws.penalties or draws.shifts or draws.masks:
            logits = logits.float()
        if draws.penalties:
            backend.penalise(logits, counts, draws.penalties)
        if draws.shifts:
            logits.view(-1).index_add_(0, *draws.shifts)
        if draws.masks:
            backend.mask(logits, draws.masks)
        tokens = backend.sample(logits, draws.limits) if draws.limits else backend.greedy(logits)
        if penalties := draws.penalties:
            picked = tokens.index_select(0, penalties.rows)
            self._count(picked.add_(penalties.slots, alpha=self._vocab))
        return tokens

    def _count(self, places: Tensor) -> None:
        amounts = torch.full_like(places, PER_OUTPUT, dtype=torch.int32)
        self._counts.view(-1).index_add_(0, places, amounts)

    def _upload_first_counts(self) -> _FirstCounts | None:
        if not self._uncounted:
            return None
        draws, self._uncounted = self._uncounted, {}
        prompts = [self._places(slot, draw.prompt) for slot, draw in draws.items()]
        outputs = [self._places(slot, draw.output) for slot, draw in draws.items()]
        parts = np.fromiter(draws, np.int64), np.concatenate(prompts), np.concatenate(outputs)
        return _FirstCounts(*map(self._device.upload, parts))

    def _upload_penalties(self, slots: Indices) -> Penalties | None:
        if not len(rows := np.flatnonzero(self._penalised[slots])):
            return None
        parts = rows, slots[rows], self._penalties[slots[rows]]
        return Penalties(*map(self._device.upload, parts))

    def _upload_shifts(self, slots: Indices, positions: Indices) -> tuple[Tensor, Tensor] | None:
        banning = positions < self._banned_until[slots]
        if not len(rows := np.flatnonzero(banning | self._biased[slots])):
            return None
        chosen = zip(slots[rows].tolist(), banning[rows].tolist(), strict=True)
        shifts = [self._shifts[slot][bans] for slot, bans in chosen]
        places = np.concatenate([shift.tokens for shift in shifts])
        places += np.repeat(rows * self._vocab, [len(shift.tokens) for shift in shifts])
        amounts = np.concatenate([shift.amounts for shift in shifts])
        return self._device.upload(places), self._device.upload(amounts)

    def _upload_limits(self, slots: Indices, positions: Indices) -> SamplingLimits | None:
        values = self._limits[slots]
        temperature, top_k, top_p, _ = values.T
        if not len(sampled := np.flatnonzero(temperature)):
            return None
        keys = np.zeros((len(slots), 2), dtype=np.int32)
        keys[sampled] = noise_keys(self._seeds[slots[sampled]], positions[sampled])
        ranked = bool(((top_k < self._vocab) | (top_p < math.inf))[sampled].any())
        return SamplingLimits(self._device.upload(values), self._device.upload(keys), ranked)

    # A token beyond the vocabulary would land in the next row, which is another request's.

    def _places(self, slot: int, tokens: list[int]) -> Indices:
        given = np.array(tokens, dtype=np.int64)
        return given[(given >= 0) & (given < self._vocab)] + slot * self._vocab

    @np.errstate(over="ignore")
    def _shifts_of(self, amounts: dict[int, float]) -> _Shifts:
        tokens = [token for token in amounts if 0 <= token < self._vocab]
        exact = np.array([amounts[token] for token in tokens], dtype=np.float64)
        return _Shifts(np.array(tokens, dtype=np.int64), exact.astype(np.float32))


def fused_backend() -> SamplingBackend:
    from workers.rank.sampling.fused import FusedSampling  # Triton may be missing.

    return FusedSampling()


def _limits(sampling: Sampling, vocab: int) -> tuple[float, float, float, float]:
    """One row of `SamplingLimits.values`."""
    temperature = min(sampling.temperature, 1e30) if sampling.temperature >= _GREEDY_BELOW else 0
    top_k = sampling.top_k if 0 < sampling.top_k < vocab else vocab
    # A top-p of 1 keeps every token, even if rounding takes the running sum to 1 early.
    top_p = sampling.top_p if sampling.top_p < 1 else math.inf
    floor = math.log(sampling.min_p) if sampling.min_p else -math.inf
    return temperature, top_k, top_p, floor
