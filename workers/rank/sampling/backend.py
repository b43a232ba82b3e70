"""The sampler's passes over the logits, in plain torch.

This defines what the faster backends must compute, and a GPU falls back on it. It reads nothing
back from the device, and for that it has to sort whole rows.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from workers.rank.sampling.masks import TokenMasks
from workers.rank.sampling.noise import gumbel_noise

IN_PROMPT, PER_OUTPUT = 1, 2
"""A token's count is `IN_PROMPT` if the prompt has it, plus `PER_OUTPUT` for each time that the
output has it."""


@dataclass(frozen=True)
class Penalties:
    """The rows of one step that have penalties."""

    rows: Tensor
    slots: Tensor
    """Each of those rows' line in the table of counts."""
    amounts: Tensor
    """The repetition, presence and frequency penalties of each, in float64."""


@dataclass(frozen=True)
class SamplingLimits:
    """How each row of one step is sampled."""

    values: Tensor
    """The temperature, top-k, top-p, and the least score that min-p allows, in float32.

    A greedy row has a temperature of 0. With no limit, top-k is the vocabulary's size and top-p is
    infinite. A token's score is its logit less the row's largest, over the temperature.
    """
    keys: Tensor
    """The keys of each row's noise."""
    ranked: bool
    """Whether any row has a top-k or a top-p."""


class SamplingBackend:
    """Changes a step's logits, and picks a token from each row by Gumbel-max."""

    def penalise(self, logits: Tensor, counts: Tensor, penalties: Penalties) -> None:
        """Apply the penalties to float32 logits, in place."""
        repetition, presence, frequency = penalties.amounts[:, :, None].unbind(1)
        given, seen = logits[penalties.rows], counts[penalties.slots]
        scaled = torch.where(given > 0, given / repetition.float(), given * repetition.float())
        times = seen // PER_OUTPUT
        shifts = torch.where(times > 0, presence + times * frequency, 0).float()
        logits[penalties.rows] = torch.where(seen > 0, scaled, given) - shifts

    def mask(self, logits: Tensor, masks: TokenMasks) -> None:
        """Forbid tokens in float32 logits, in place."""
        masks.apply(logits)

    def greedy(self, logits: Tensor) -> Tensor:
        return logits.argmax(dim=1)

    def sample(self, logits: Tensor, limits: SamplingLimits) -> Tensor:
        """Pick each row's token. A row whose largest logit is not finite is greedy."""
        temperature, top_k, top_p, floor = limits.values[:, :, None].unbind(1)
        peaks = logits.amax(dim=1, keepdim=True).float()
        scores = (logits - peaks).div_(temperature)
        if limits.ranked:
            floor = torch.maximum(floor, _least_kept(scores, top_k, top_p))
        scores.masked_fill_(scores < floor, -torch.inf)
        drawn = scores.add_(gumbel_noise(limits.keys, scores.shape[1])).argmax(dim=1)
        return torch.where(((temperature > 0) & peaks.isfinite())[:, 0], drawn, self.greedy(logits))


def _least_kept(scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Each row's lowest score within top-k and then top-p. Tokens that tie with it are kept."""
    ranked = scores.sort(descending=True).values
    kth = ranked.gather(1, top_k.long() - 1)
    mass = ranked.masked_fill(ranked < kth, -torch.inf).softmax(dim=1).cumsum_(dim=1)
    last = (mass < top_p).sum(dim=1, keepdim=True).clamp_(max=scores.shape[1] - 1)
    return torch.maximum(kth, ranked.gather(1, last))
