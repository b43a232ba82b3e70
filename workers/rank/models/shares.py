"""Which part of a weight each rank of a stage holds."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from workers.handoff.layout import split
from workers.messages import Setup, Span
from workers.rank.groups import Collectives


def times(span: Span, factor: int) -> Span:
    return span[0] * factor, span[1] * factor


def inner_share(size: int, setup: Setup) -> Span:
    """This rank's columns of an MLP, in blocks of 16 if it can, since aligned rows are faster."""
    block = math.gcd(size, 16) if size >= 16 * setup.tp_size else 1
    return times(split(size // block, setup.tp_size, setup.shard.tp_rank), block)


def vocabulary_share(setup: Setup) -> Span:
    """This rank's rows of the embeddings and of the head."""
    width, tp_rank = _vocabulary_width(setup), setup.shard.tp_rank
    return tp_rank * width, min((tp_rank + 1) * width, setup.config.vocab_size)


def padded_share(share: Tensor, setup: Setup) -> Tensor:
    """Pad the last rank's share of the vocabulary with zeros, so that all have as many rows."""
    missing = _vocabulary_width(setup) - len(share)
    return torch.cat([share, share.new_zeros(missing, *share.shape[1:])]) if missing else share


def embed_share(
    look_up: Callable[[Tensor], Tensor], tokens: Tensor, setup: Setup, groups: Collectives
) -> Tensor:
    """Embed tokens, given a function that looks rows up in this rank's share."""
    if setup.tp_size == 1:
        return look_up(tokens)
    width = _vocabulary_width(setup)
    elsewhere = tokens // width != setup.shard.tp_rank
    return groups.sum(look_up(tokens % width).masked_fill_(elsewhere[..., None], 0))


def _vocabulary_width(setup: Setup) -> int:
    return -(-setup.config.vocab_size // setup.tp_size)
