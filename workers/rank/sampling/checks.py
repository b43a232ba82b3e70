"""Compares a fast sampling backend with the plain one, on random logits of the model's width."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from workers.rank.device import Device
from workers.rank.sampling.backend import Penalties, SamplingBackend, SamplingLimits
from workers.rank.sampling.masks import TokenMasks

_LIMITS = (
    # temperature, top-k, top-p, min-p's floor
    (0.0, math.inf, math.inf, -math.inf),
    (1.0, math.inf, math.inf, -math.inf),
    (2.0, 5, math.inf, -math.inf),
    (2.0, math.inf, 0.2, -math.inf),
    (2.0, math.inf, math.inf, -1.0),
    (1.5, 50, 0.5, -3.0),
)
"""Each limit cuts off most of its row's mass, so a backend that ignores it picks another token."""


def check_sampling(fast: SamplingBackend, device: Device) -> None:
    """Raise ValueError, naming the operation, if `fast` differs from the plain backend.

    This runs every variant of the kernels, so that none is compiled while serving.
    """
    expected = dict(_results(SamplingBackend(), device))
    for name, found in _results(fast, device):
        if not torch.allclose(found.double(), expected[name].double(), rtol=1e-6, atol=1e-5):
            raise ValueError(f"{name} differ")


def _results(backend: SamplingBackend, device: Device) -> Iterator[tuple[str, Tensor]]:
    vocab, rows, rng = device.setup.config.vocab_size, len(_LIMITS), np.random.default_rng(0)
    values = np.array(_LIMITS, dtype=np.float32)
    values[:, 1] = values[:, 1].clip(max=vocab)
    keys = rng.integers(-(2**31), 2**31, (rows, 2), dtype=np.int32) | 1
    limits = SamplingLimits(device.upload(values), device.upload(keys), ranked=True)
    parts = np.array([1, 4]), np.array([2, 0]), np.array([[1.3, 0.5, 0.1], [0.7, -1.0, -0.2]])
    penalties = Penalties(*map(device.upload, parts))
    counts = device.upload(rng.integers(0, 6, (3, vocab), dtype=np.int32))
    masks = TokenMasks({row: rng.bytes(-(-vocab // 8)) for row in (0, 5)}, device)
    logits = device.upload(2 * rng.standard_normal((rows, vocab), dtype=np.float32))
    device.flush()

    yield "the tokens drawn", backend.sample(logits.to(device.dtype), limits)
    backend.mask(logits, masks)
    yield "the masked logits", logits.clone()
    yield "the tokens drawn under masks", backend.sample(logits, limits)
    backend.penalise(logits, counts, penalties)
    yield "the penalised logits", logits.clone()
    device.finish()
