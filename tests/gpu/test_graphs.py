"""Whole steps on a real GPU: graphs, sampling and waits."""

import pytest
import torch

from testing.models import FAMILIES, reference, tiny_model
from tests.gpu import REHEARSAL
from tests.workers.rank.ranks import (
    GREEDY,
    Local,
    deal_pages,
    generate,
    mask_of,
    random_prompts,
)
from workers import messages as m

pytestmark = pytest.mark.gpu
MODEL, PROMPTS = tiny_model(), random_prompts(3, 30, 8, 21, 12, 1, 40)
PART = m.Part((0, 40), deal_pages(1)[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_give_the_reference_tokens_in_every_bucket(family):
    model = tiny_model(family)
    worker = Local(model, device="cuda")
    assert worker.runner.graphs and not worker.reports
    expected = reference(model).greedy_batch(PROMPTS, 8, ignore_eos=True)
    for count in (7, 1, 5, 2, 3):
        assert generate(worker, PROMPTS[:count], deal_pages(count), 8, step=16) == expected[:count]


def test_bfloat16_stays_close_through_flash_attention_and_graphs():
    worker, prompt, found = Local(MODEL, device="cuda", dtype="auto"), PROMPTS[6], []
    assert worker.runner.graphs and not worker.reports
    for start, end in ((0, 20), (20, 36), (36, 37), (37, 38), (38, 39)):
        chunk = m.Chunk(start, prompt[start:end], PART.pages, None, prompt[start + 1 : end + 1])
        found += [score.logprob for score in worker.forward([chunk])[0].scores]
    expected = reference(MODEL).logits(prompt).log_softmax(1)[range(39), prompt[1:]]
    assert (torch.tensor(found) - expected).abs().mean() < 0.2


def test_a_seeded_answer_is_the_one_that_a_cpu_gives():
    draws = [m.Draw(m.Sampling(temperature=1.0, top_p=0.9, top_k=50, seed=7))]
    on_cpu, on_gpu = (
        generate(Local(MODEL, device=device), PROMPTS[:1], deal_pages(1), 16, draws=draws)
        for device in ("cpu", "cuda")
    )
    assert on_gpu == on_cpu


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_mask_leaves_only_its_token_and_touches_its_own_row_alone(temperature):
    worker, draw = Local(MODEL, device="cuda"), m.Draw(m.Sampling(temperature, top_k=1))
    masks = [mask_of([7]), None, mask_of([319])]
    chunks = [
        m.Chunk(0, PROMPTS[0], pages, draw, mask=mask)
        for pages, mask in zip(deal_pages(3), masks, strict=True)
    ]
    [free] = reference(MODEL).greedy(PROMPTS[0], 1)
    assert [outcome.token.id for outcome in worker.forward(chunks)] == [7, free, 319]


@pytest.mark.skipif(REHEARSAL, reason="only CUDA can count its waits")
@pytest.mark.parametrize("length", [1, 9])
def test_a_step_waits_only_for_its_one_result_and_its_end(length):
    worker = Local(MODEL, device="cuda", dtype="auto")
    chunks = [m.Chunk(0, [5] * length, pages, GREEDY) for pages in deal_pages(3)]
    worker.forward(chunks)
    with pytest.warns(UserWarning, match="synchroniz") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            worker.forward(chunks)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) <= 2
