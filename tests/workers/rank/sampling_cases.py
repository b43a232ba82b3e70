"""Random requests and logits, on which the sampler's backends are compared with the release."""

import functools
import importlib.util
import random

import msgspec
import torch

from testing.models import tiny_model
from tests.compat import release
from tests.workers.rank.ranks import make_setup, mask_of
from workers.messages import Draw, Sampling
from workers.rank.cuda.device import CudaDevice
from workers.rank.sampling.backend import SamplingBackend
from workers.rank.sampling.slot_sampler import SlotSampler, fused_backend

CHOICES = {
    "temperature": (0.0, 1e-5, 0.3, 0.7, 1.0, 1.0, 2.0, 1e30),
    "top_k": (0, 0, 0, 1, 2, 20, 50, 300, 5000),
    "top_p": (1.0, 1.0, 0.95, 0.9, 0.5, 0.05, 1e-300),
    "min_p": (0.0, 0.0, 0.0, 0.02, 0.3, 1.0),
    "repetition_penalty": (1.0, 1.0, 1.3, 0.5),
    "presence_penalty": (0.0, 0.0, 0.7, -1.5),
    "frequency_penalty": (0.0, 0.0, 0.1, -2.0),
}


def setup_with(vocab, **changes):
    setup = make_setup(tiny_model(), **changes)
    return msgspec.structs.replace(
        setup, config=msgspec.structs.replace(setup.config, vocab_size=vocab)
    )


@functools.cache
def released_sampler():
    """The release's own `Sampler`, which takes each sequence's whole history at every step."""
    spec = importlib.util.spec_from_file_location(
        "released_sampler", release.source() / "workers/rank/sampler.py"
    )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Sampler


def random_draw(rng, likely):
    """Its history, biases and bans are among the likely tokens, so that they change the result."""
    options = {name: rng.choice(values) for name, values in CHOICES.items()}
    bias = {token: rng.uniform(-3, 3) for token in rng.sample(likely, rng.choice((0, 0, 3)))}
    return Draw(
        Sampling(seed=rng.getrandbits(64), logit_bias=bias, **options),
        banned=rng.sample(likely, rng.choice((0, 0, 2))),
        prompt=rng.choices(likely, k=6),
        output=rng.choices(likely, k=rng.choice((0, 5))),
    )


def random_logits(rows, vocab, seed):
    """Flat and peaked rows. Half have bfloat16's few values, so that tokens tie at every limit."""
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(rows, vocab, generator=generator)
    logits *= torch.rand(rows, 1, generator=generator) * 4
    logits[:, :: vocab // 12] += 6
    logits[::2] = logits[::2].bfloat16().float()
    return logits


def answers(device, backend, rows, steps, dtype=torch.float32, masked=False, seed=0):
    """Each step's tokens for random requests. `backend` None leaves the device's own."""
    vocab, rng = device.setup.config.vocab_size, random.Random(seed)
    sampler, slots = SlotSampler(device, rows + 3), rng.sample(range(rows + 3), rows)
    sampler.backend = backend or sampler.backend
    draws = [random_draw(rng, range(0, vocab, vocab // 12)) for _ in range(rows)]
    for slot, draw in zip(slots, draws, strict=True):
        sampler.put(slot, draw)
    picked = []
    for step in range(steps):
        allowed = {
            row: rng.sample(range(vocab), rng.choice((1, 9, 200))) for row in range(0, rows, 3)
        }
        masks = {row: mask_of(tokens, vocab) for row, tokens in allowed.items() if masked}
        prepared = sampler.prepare(slots, [step + row for row in range(rows)], masks)
        device.flush()
        logits = random_logits(rows, vocab, seed + step).to(device.where, dtype)
        picked.append(sampler.pick(prepared, logits).tolist())
        device.finish()
    return draws, picked


def released_answers(device, draws, steps, dtype=torch.float32, seed=0):
    vocab, picked = device.setup.config.vocab_size, []
    for step in range(steps):
        grown = [
            Draw(draw.sampling, draw.banned, draw.prompt, draw.output + [p[row] for p in picked])
            for row, draw in enumerate(draws)
        ]
        sampler = released_sampler()([(draw, step + row) for row, draw in enumerate(grown)], device)
        logits = random_logits(len(draws), vocab, seed + step).to(dtype).float()
        picked.append(sampler.pick(logits).tolist())
    return picked


@torch.inference_mode()
def check_kernels(vocab, rows, dtype, masked=False):
    """The kernels must pick the plain backend's tokens."""
    device = CudaDevice(setup_with(vocab, device="cuda", dtype=dtype))
    found, expected = (
        answers(device, backend, rows, 2, device.dtype, masked)[1]
        for backend in (fused_backend(), SamplingBackend())
    )
    assert found == expected
