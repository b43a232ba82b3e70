"""In every layout, overlap changes no token and loses no page."""

import asyncio
from functools import partial

import pytest

from testing.cluster import complete, hand_off, prompts
from testing.models import reference
from tests.cluster.checks import cancel, in_mid_stream

LENGTH, OFF = 24, "--disable-overlap-schedule"
TIGHT = ("--page-size", 4, "--max-total-tokens", 160, "--chunked-prefill-size", 32)
SAMPLED = {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "seed": 7}
PENALTIES = {"presence_penalty": 0.6, "frequency_penalty": 0.3, "repetition_penalty": 1.2}
STOPS = {"stop_token_ids": list(range(3, 320, 6)), "ignore_eos": False}
KINDS = [
    {},
    {},
    SAMPLED | {"logprobs": 2},
    PENALTIES,
    SAMPLED | PENALTIES,
    STOPS,
    STOPS | {"min_tokens": 14},
    {"stop": ["e", "t"]},
    SAMPLED | {"regex": "([a-m][n-z][0-9]){5}", "ignore_eos": False},
    PENALTIES | {"regex": r"\[(\d, ){4}\d\]", "ignore_eos": False},
]
PROMPTS = prompts(len(KINDS), 20)


async def answers(worker, ask):
    """Ask for every kind at once, while the client of one more stream leaves."""
    leaving, _ = await in_mid_stream(partial(ask, PROMPTS[0], 120))
    asked = asyncio.gather(*(ask(p, LENGTH, **k) for p, k in zip(PROMPTS, KINDS, strict=True)))
    await cancel(leaving)
    got = await asked
    assert [answer.error for answer in got] == [None] * len(KINDS)
    await worker.at_rest()
    return [(answer.tokens, answer.text, answer.finish_reason) for answer in got]


@pytest.mark.parametrize(
    ("tp", "pp", "nnodes"),
    [
        (1, 1, 1),
        *(
            pytest.param(*layout, marks=pytest.mark.programs)
            for layout in [(2, 1, 2), (1, 2, 1), (2, 2, 1)]
        ),
    ],
)
async def test_tokens_are_the_same_with_and_without_overlap(cluster, tp, pp, nnodes):
    prefill = cluster.add_worker("prefill")
    layout = {"tp": tp, "pp": pp, "nnodes": nnodes}
    decodes = [cluster.add_worker("decode", *TIGHT, *off, **layout) for off in ([], [OFF])]
    await cluster.ready()

    async def handed_off(decode, *arguments, **fields):
        return (await hand_off(prefill, decode, *arguments, **fields))[1]

    runs = [await answers(decode, partial(complete, decode.url)) for decode in decodes]
    runs += [await answers(decode, partial(handed_off, decode)) for decode in decodes]

    assert runs[1:] == [runs[0]] * 3
    greedy = reference(cluster.model).greedy_batch(PROMPTS[:2], LENGTH, ignore_eos=True)
    assert [tokens for tokens, _, _ in runs[0][:2]] == greedy
    assert {runs[0][i][2] for i in (5, 7, 8, 9)} == {"stop"}
    for decode in decodes:
        assert await decode.metric("pdgate_engine_preemptions_total")
    await prefill.at_rest()
