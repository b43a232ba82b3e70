"""The sampler's state on the rank, and its tokens against the release's."""

import dataclasses
import math

import pytest
import torch

from tests.workers.rank.sampling_cases import answers, released_answers, setup_with
from workers.messages import Draw, Sampling
from workers.rank.cuda.device import CudaDevice
from workers.rank.device import Device
from workers.rank.sampling.backend import SamplingBackend
from workers.rank.sampling.cpu import CpuSampling
from workers.rank.sampling.slot_sampler import SlotSampler

BACKENDS = pytest.mark.parametrize("backend", [CpuSampling, SamplingBackend])
LOGITS = torch.tensor([3.0, 2.0, 1.0] + [-9.0] * 29)


@BACKENDS
@pytest.mark.parametrize(
    ("vocab", "rows", "steps", "dtype"),
    [(321, 200, 4, torch.float32), (321, 100, 2, torch.bfloat16), (49152, 8, 2, torch.float32)],
    ids=str,
)
def test_a_seed_gives_the_same_tokens_as_in_the_release(backend, vocab, rows, steps, dtype):
    device = Device(setup_with(vocab))
    draws, picked = answers(device, backend(), rows, steps, dtype)
    assert picked == released_answers(device, draws, steps, dtype)


def test_a_cpu_picks_what_the_plain_backend_does_under_masks():
    device = Device(setup_with(321))
    found = answers(device, None, 100, 2, masked=True)
    assert found == answers(device, SamplingBackend(), 100, 2, masked=True)


def run(sampler, slots, positions):
    return [
        sampler.pick(
            sampler.prepare(slots, [at] * len(slots)), LOGITS.repeat(len(slots), 1)
        ).tolist()
        for at in positions
    ]


def test_counts_follow_a_slot_from_row_to_row_and_end_with_its_sequence():
    sampler, shy = SlotSampler(Device(setup_with(32)), 3), Draw(Sampling(presence_penalty=2.5))
    sampler.put(2, shy)
    sampler.put(0, Draw(Sampling()))
    assert run(sampler, [2, 0], [0]) + run(sampler, [0, 2], [1, 2]) == [[0, 0], [0, 1], [0, 2]]
    sampler.put(2, Draw(shy.sampling, output=[1]))
    assert run(sampler, [0], [0]) + run(sampler, [2], [1, 2]) == [[0], [0], [2]]


def test_a_slot_keeps_nothing_of_its_last_sequence():
    sampler = SlotSampler(Device(setup_with(32)), 1)
    odd = Sampling(9.0, repetition_penalty=50, logit_bias={7: 99}, logprobs=2)
    sampler.put(0, Draw(odd, banned=[0], prompt=[0]))
    assert run(sampler, [0], [0]) == [[7]]
    sampler.put(0, Draw(Sampling()))
    assert run(sampler, [0], [0, 1]) == [[0], [0]]


@pytest.mark.parametrize(("bias", "tokens"), [({}, [1, 1, 0]), ({0: 5.0, 2: 1.5}, [2, 2, 0])])
def test_bans_end_at_their_position(bias, tokens):
    sampler = SlotSampler(Device(setup_with(32)), 1)
    sampler.put(0, Draw(Sampling(logit_bias=bias), banned=[0]), banned_until=12)
    assert run(sampler, [0], [10, 11, 12]) == [[token] for token in tokens]


@BACKENDS
@pytest.mark.parametrize(("value", "token"), [(math.nan, 5), (math.inf, 5), (-math.inf, 0)])
def test_logits_that_are_not_finite_still_give_a_token(backend, value, token):
    sampler, logits = SlotSampler(Device(setup_with(32)), 1), torch.full((1, 32), -math.inf)
    sampler.backend, logits[0, 5] = backend(), value
    sampler.put(0, Draw(Sampling(1.0, top_p=0.5, top_k=3, presence_penalty=1)))
    assert sampler.pick(sampler.prepare([0], [0]), logits).tolist() == [token]


def _ignoring(column, value):
    """A `sample` that leaves out one of the limits."""

    def sample(self, logits, limits):
        values = limits.values.clone()
        values[:, column] = value
        return CpuSampling.sample(self, logits, dataclasses.replace(limits, values=values))

    return {"sample": sample}


@pytest.mark.parametrize(
    ("faults", "problem"),
    [
        ({}, None),
        (_ignoring(0, 1.0), "the tokens drawn"),
        (_ignoring(1, 4000), "the tokens drawn"),
        (_ignoring(2, math.inf), "the tokens drawn"),
        (_ignoring(3, -math.inf), "the tokens drawn"),
        ({"mask": lambda *given: None}, "the masked logits"),
        ({"penalise": lambda *given: None}, "the penalised logits"),
        ({"sample": lambda *given: 1 / 0}, "division by zero"),
    ],
    ids=["sound", "temperature", "top-k", "top-p", "min-p", "mask", "penalties", "error"],
)
def test_a_gpu_falls_back_if_its_kernels_fail_their_check(fake_gpu, monkeypatch, faults, problem):
    fast = type("Fast", (CpuSampling,), faults)
    monkeypatch.setattr("workers.rank.sampling.slot_sampler.fused_backend", fast)
    sampler, notices = SlotSampler(CudaDevice(setup_with(4000, device="cuda")), 1), []
    sampler.use_kernels(notices.append)
    assert type(sampler.backend) is (SamplingBackend if problem else fast)
    assert [problem in notice for notice in notices] == ([True] if problem else [])
