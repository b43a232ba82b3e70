"""The sampler against transformers' logits processors and against the laws of chance."""

import math

import pytest
import torch
import transformers

from testing.models import reference, tiny_model
from tests.workers.rank.ranks import (
    Local,
    deal_pages,
    generate,
    make_setup,
    mask_of,
    random_prompts,
)
from workers.messages import Chunk, Draw, Sampling
from workers.rank.device import Device
from workers.rank.sampling.sampler import Sampler, gumbel_noise

LOGITS = torch.randn(320, generator=torch.Generator().manual_seed(0)) * 2
DRAWS = 4000


@pytest.fixture(scope="module")
def pick():
    device = Device(make_setup(tiny_model()))

    def pick(draws, logits=LOGITS, masks=()):
        return Sampler(draws, device, masks).pick(logits.repeat(len(draws), 1))

    return pick


def expected_shares(sampling):
    warpers = [transformers.TemperatureLogitsWarper(sampling.temperature)]
    warpers += [transformers.TopKLogitsWarper(sampling.top_k or 320)]
    warpers += [transformers.TopPLogitsWarper(sampling.top_p)]
    warpers += [transformers.MinPLogitsWarper(sampling.min_p)]
    return transformers.LogitsProcessorList(warpers)(None, LOGITS[None]).softmax(dim=1)[0]


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.5},
        {"temperature": 2.0, "top_k": 7},
        {"temperature": 1.0, "top_p": 0.6},
        {"temperature": 1.0, "min_p": 0.2},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.8, "min_p": 0.1},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_gives(pick, options, varying):
    keys = [(i, 5) if varying == "seed" else (2**64 - 1, i) for i in range(DRAWS)]
    tokens = pick([(Draw(Sampling(seed=seed, **options)), position) for seed, position in keys])
    counts = tokens.bincount(minlength=320)
    expected = expected_shares(Sampling(**options)) * DRAWS
    assert not counts[expected == 0].any()
    assert counts[expected > 15].all()
    common = expected > 5
    chi_square, cells = ((counts - expected)[common] ** 2 / expected[common]).sum(), common.sum()
    assert chi_square < cells + 4 * math.sqrt(2 * cells)


def test_the_noise_has_gumbels_moments_and_no_infinity():
    keys = torch.tensor([[1, 0], [-77, 12345], [2**31 - 1, -(2**31)]], dtype=torch.int32)
    noise = gumbel_noise(keys, 150_000)
    assert noise.isfinite().all()
    assert noise.mean(dim=1).tolist() == pytest.approx([0.5772] * 3, abs=0.02)
    assert noise.var(dim=1).tolist() == pytest.approx([math.pi**2 / 6] * 3, abs=0.05)
    assert (noise.corrcoef() - torch.eye(3)).abs().max() < 0.02


def test_a_draw_does_not_depend_on_its_batch(pick):
    kinds = [{}, {"top_p": 0.5}, {"top_k": 3}, {"temperature": 0.0}, {"logit_bias": {5: 9.0}}]
    draws = [(Draw(Sampling(**{"temperature": 1.0} | kinds[i % 5], seed=i)), i) for i in range(50)]
    assert pick(draws).tolist() == [pick([draw]).item() for draw in draws]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-30},
        {"temperature": 1e-5},
        {"temperature": 1e9, "top_k": 1},
        {"temperature": 1.0, "top_p": 1e-300},
        {"temperature": 1.0, "min_p": 1.0},
    ],
    ids=str,
)
def test_extreme_limits_leave_the_best_token(pick, options):
    draws = [(Draw(Sampling(seed=seed, **options)), 0) for seed in range(20)]
    assert set(pick(draws).tolist()) == {LOGITS.argmax().item()}


@pytest.mark.parametrize(
    ("options", "fields", "winner"),
    [
        ({}, {}, 0),
        ({}, {"banned": [0, 1]}, 2),
        ({"logit_bias": {0: 100.0}}, {"banned": [0]}, 1),
        ({"logit_bias": {2: 2.5}}, {}, 2),
        ({"presence_penalty": 0.6}, {"output": [0, 0]}, 0),
        ({"presence_penalty": 1.1}, {"output": [0]}, 1),
        ({"presence_penalty": 1.1}, {"prompt": [0]}, 0),
        ({"frequency_penalty": 0.6}, {"output": [0]}, 0),
        ({"frequency_penalty": 0.6}, {"output": [0, 0]}, 1),
        ({"repetition_penalty": 1.4}, {"prompt": [0, 0], "output": [0]}, 0),
        ({"repetition_penalty": 1.6}, {"prompt": [0]}, 1),
        ({"repetition_penalty": 4.0}, {"prompt": [0, 9], "output": [1]}, 2),
        ({"logit_bias": {325: 100.0, -3: 100.0}}, {"banned": [320, 10**9]}, 0),
    ],
    ids=str,
)
def test_penalties_and_biases_touch_their_own_row_alone(pick, options, fields, winner):
    logits = torch.tensor([3.0, 2.0, 1.0] + [-1.0] * 317)
    plain = (Draw(Sampling()), 0)
    draws = [plain, (Draw(Sampling(**options), **fields), 0), plain]
    assert pick(draws, logits).tolist() == [0, winner, 0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.0},
        {"temperature": 1e30},
        {"temperature": 2.0, "top_k": 3},
        {"temperature": 2.0, "top_k": 200},
        {"temperature": 1.0, "top_p": 0.6, "min_p": 0.1},
    ],
    ids=str,
)
def test_a_mask_comes_before_every_limit_and_touches_its_own_row_alone(pick, options):
    allowed = LOGITS.argsort()[:40].tolist()  # The model likes these least.
    others = sorted(set(range(320)) - set(allowed))
    samplings = [Sampling(seed=seed, **options) for seed in range(60)]
    masks = [mask_of(allowed) if row % 3 else None for row in range(60)]
    found = pick([(Draw(sampling), 0) for sampling in samplings], masks=masks).tolist()
    banning = [
        (Draw(s, others if mask else []), 0) for s, mask in zip(samplings, masks, strict=True)
    ]
    assert found == pick(banning).tolist()
    assert all(token in allowed for token, mask in zip(found, masks, strict=True) if mask)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize(
    ("options", "fields", "mask"),
    [
        ({}, {"banned": [9]}, mask_of([9])),
        ({}, {"banned": [8]}, mask_of([8, 9])),
        ({"logit_bias": {5: 1e300, 9: -100.0}}, {}, mask_of([9])),
        ({"logit_bias": {319: 100.0}}, {}, mask_of([9], vocab=32)),
        ({}, {}, mask_of([9, 320, 400], vocab=512)),
    ],
    ids=["all banned", "one banned", "infinite bias", "short mask", "long mask"],
)
def test_nothing_gets_a_token_past_its_mask(pick, temperature, options, fields, mask):
    draw = Draw(Sampling(temperature, **options), **fields)
    assert pick([(draw, 0)] * 2, masks=[mask] * 2).tolist() == [9, 9]


def test_a_mask_follows_its_chunk_and_leaves_logprobs_as_the_model_gave_them():
    model, prompts, draw = tiny_model(), random_prompts(9, 5, 3, 1), Draw(Sampling(logprobs=2))
    extras = [(draw, mask_of([7])), (None, None), (draw, None), (draw, mask_of([300]))]
    chunks = [
        Chunk(0, prompt, pages, own_draw, mask=mask)
        for prompt, pages, (own_draw, mask) in zip(prompts, deal_pages(4), extras, strict=True)
    ]
    first, _, third, fourth = (outcome.token for outcome in Local(model).forward(chunks))
    logprobs = [reference(model).logits(prompt)[-1].log_softmax(dim=0) for prompt in prompts]
    assert (first.id, third.id, fourth.id) == (7, logprobs[2].argmax(), 300)
    assert first.logprob == pytest.approx(logprobs[0][7].item(), abs=1e-3)
    assert [token for token, _ in first.top] == logprobs[0].topk(2).indices.tolist()


def test_logprobs_are_the_models_own_and_go_to_the_chunks_that_asked():
    model, prompts = tiny_model(), random_prompts(9, 1, 140, 5)
    biased = Sampling(temperature=0.3, logit_bias={7: 100.0}, logprobs=2)
    extras = [
        (Draw(biased),),
        (Draw(Sampling()),),
        (Draw(Sampling(logprobs=0)), prompts[2][1:], 3),
        (),
    ]
    chunks = [
        Chunk(0, prompt, pages, *extra)
        for prompt, pages, extra in zip(prompts, deal_pages(4, 256), extras, strict=True)
    ]
    first, second, third, fourth = Local(model, 256).forward(chunks)
    logprobs = [reference(model).logits(prompt).log_softmax(dim=1) for prompt in prompts]
    assert first.token.id == 7
    assert first.token.logprob == pytest.approx(logprobs[0][-1, 7].item(), abs=1e-3)
    assert [token for token, _ in first.token.top] == logprobs[0][-1].topk(2).indices.tolist()
    assert (second.token.id, second.token.logprob) == (logprobs[1][-1].argmax(), None)
    assert third.token.logprob == pytest.approx(logprobs[2][-1].max().item(), abs=1e-3)
    assert third.token.top == [] and {len(score.top) for score in third.scores} == {3}
    scores = logprobs[2][range(139), prompts[2][1:]].tolist()
    assert [score.logprob for score in third.scores] == pytest.approx(scores, abs=1e-3)
    assert (fourth.token, fourth.scores) == (None, [])


def test_a_seeded_answer_goes_on_the_same_after_its_kv_is_recomputed():
    worker, [prompt] = Local(tiny_model()), random_prompts(12)
    draws = [Draw(Sampling(temperature=1.0, top_p=0.95, seed=7))]
    [whole] = generate(worker, [prompt], deal_pages(1), 12, draws=draws)
    assert generate(worker, [prompt + whole[:5]], deal_pages(1), 7, draws=draws) == [whole[5:]]
    assert generate(worker, [prompt], deal_pages(1), 12) != [whole]
