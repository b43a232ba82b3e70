"""Real rank processes in tensor- and pipeline-parallel layouts, and KV moved between them."""

import contextlib

import pytest

from testing.models import reference, tiny_model
from tests.workers.rank.ranks import (
    GREEDY,
    Link,
    Ranks,
    deal_pages,
    generate,
    mask_of,
    random_prompts,
)
from workers.messages import Chunk, Forward, Part

# Three KV heads, and a vocabulary and an MLP that no layout splits evenly.
UNEVEN = {"num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 101}
MODEL = tiny_model(vocab_size=321, hidden_size=48, attention_bias=True, mlp_bias=True, **UNEVEN)
LAYOUTS = {(1, 1): 4, (2, 1): 16, (4, 1): 3, (1, 3): 1, (2, 2): 8}
"""(TP, PP), and a page size for each."""
PROMPTS = random_prompts(1, 7, 30)


@pytest.fixture(scope="module")
def workers():
    with contextlib.ExitStack() as stack:
        started = {
            layout: stack.enter_context(Ranks(MODEL, *layout, page_size=size))
            for layout, size in LAYOUTS.items()
        }
        yield {layout: worker.ready() for layout, worker in started.items()}


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_layout_gives_the_reference_tokens(workers, layout):
    answers = generate(workers[layout], PROMPTS, deal_pages(3), 6, step=9)
    assert answers == reference(MODEL).greedy_batch(PROMPTS, 6, ignore_eos=True)


def test_granites_fused_mlp_and_multipliers_survive_an_uneven_split():
    shape = UNEVEN | {"hidden_size": 48, "shared_intermediate_size": 101, "vocab_size": 321}
    model, prompt = tiny_model("granitemoehybrid", tie_word_embeddings=True, **shape), PROMPTS[2]
    with Ranks(model, 2, 2) as worker:
        [outcome] = worker.ready().forward([Chunk(0, prompt, deal_pages(1)[0], None, prompt[1:])])
    expected = reference(model).logits(prompt).log_softmax(1)[range(29), prompt[1:]]
    assert [s.logprob for s in outcome.scores] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_mask_reaches_every_share_of_the_vocabulary_and_none_of_its_padding(workers, layout):
    tokens = [0, 160, 161, 320]
    chunks = [
        Chunk(0, PROMPTS[1], pages, GREEDY, mask=mask_of([token, 321, 351], 352))
        for token, pages in zip(tokens, deal_pages(4), strict=True)
    ]
    assert [outcome.token.id for outcome in workers[layout].forward(chunks)] == tokens


def test_every_rank_takes_part_in_scoring_a_prompt(workers):
    prompt = PROMPTS[2]
    [outcome] = workers[2, 2].forward([Chunk(0, prompt, deal_pages(1)[0], targets=prompt[1:])])
    expected = reference(MODEL).logits(prompt).log_softmax(1)[range(29), prompt[1:]]
    assert [s.logprob for s in outcome.scores] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_pipeline_takes_several_plans_at_once(workers):
    prompt, [pages], pipeline = PROMPTS[2], deal_pages(1, seed=5), workers[1, 3]
    for start in range(0, 30, 3):
        pipeline.plan(Forward([Chunk(start, prompt[start : start + 3], pages, GREEDY)]))
    tokens = [pipeline.outcomes()[0].token.id for _ in range(10)]
    assert tokens == reference(MODEL).logits(prompt).argmax(1)[2::3].tolist()


@pytest.mark.parametrize(
    ("source", "target"),
    [((1, 1), (2, 1)), ((2, 1), (4, 1)), ((4, 1), (1, 3)), ((1, 3), (2, 2)), ((2, 2), (1, 1))],
    ids=str,
)
def test_kv_moves_from_any_layout_and_page_size_to_any_other(workers, source, target):
    prefill, decode = workers[source], workers[target]
    prompts = random_prompts(21, 5, 13, seed=sum(source) * 10 + sum(target))
    here, there = deal_pages(3, seed=1), deal_pages(3, seed=2)
    firsts = generate(prefill, prompts, here, 1)
    link = Link(prefill, decode).connect()
    link.carry([Part((0, 10), here[0])], [Part((0, 10), there[0])])
    spans = [(10, 21), (0, 5), (0, 13)]
    # The middle room has closed at the decode, which must skip its part.
    link.carry(list(map(Part, spans, here)), list(map(Part, spans, [there[0], [], there[2]])))
    link.disconnect()

    started = [prompt + first for prompt, first in zip(prompts, firsts, strict=True)]
    rest = generate(decode, started, there, 5, computed=map(len, prompts))
    expected = reference(MODEL).greedy_batch(prompts, 6, ignore_eos=True)
    assert [firsts[i] + rest[i] == expected[i] for i in range(3)] == [True, False, True]
