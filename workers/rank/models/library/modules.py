"""The modules that take the place of transformers' own, to be faster or to hold only a share."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from workers.messages import Span
from workers.rank.linear import Linear, linear

Combine = Callable[[Tensor], Tensor]
"""Makes a whole result from this rank's part of it."""


class Function(nn.Module):
    """A function in the place of a module."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, x: Tensor) -> Tensor:
        return self._function(x)


class Product(nn.Module):
    """Takes the place of `nn.Linear`, with its weight in the device's fastest form."""

    def __init__(self, weight: Tensor, bias: Tensor | None, combine: Combine | None = None) -> None:
        super().__init__()
        self._product, self._combine = linear(weight, bias), combine
        self.weight = weight.new_empty(0)
        """Some layers ask a weight for its type and device."""

    def forward(self, x: Tensor) -> Tensor:
        product = self._product(x.reshape(-1, x.shape[-1]))
        return (self._combine(product) if self._combine else product).view(*x.shape[:-1], -1)


class Expert(NamedTuple):
    """One expert's two products. If it has a gate, `up` computes that too."""

    up: Linear
    down: Linear


class Experts(nn.Module):
    """This rank's experts of one layer. Each runs once, on all the rows that chose it."""

    def __init__(
        self,
        experts: list[Expert],
        share: Span,
        activate: Callable[[Tensor], Tensor],
        combine: Combine,
    ) -> None:
        super().__init__()
        self._experts, self._share = experts, share
        self._activate, self._combine = activate, combine

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` have a row for each token, and a column for each of its picks."""
        first, last = self._share
        counts = chosen.flatten().bincount(minlength=last).tolist()
        start, sizes = sum(counts[:first]), counts[first:last]
        busy = [expert for expert, size in zip(self._experts, sizes, strict=True) if size]
        sizes = [size for size in sizes if size]
        # The picks are summed in a fixed order, which scattered additions on a GPU would not keep.
        outputs = hidden.new_zeros(chosen.numel(), hidden.shape[1])
        if busy:
            picks = chosen.flatten().argsort(stable=True)[start : start + sum(sizes)]
            inputs = hidden.index_select(0, picks // chosen.shape[1]).split_with_sizes(sizes)
            inner = torch.cat([expert.up(x) for expert, x in zip(busy, inputs, strict=True)])
            inputs = self._activate(inner).split_with_sizes(sizes)
            outer = torch.cat([expert.down(x) for expert, x in zip(busy, inputs, strict=True)])
            outputs.index_copy_(0, picks, outer)
        weighted = outputs.view(*chosen.shape, -1).mul_(weights[..., None])
        return self._combine(weighted.sum(dim=1))
