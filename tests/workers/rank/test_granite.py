"""The trained Granite models against transformers, through a hand-off."""

import asyncio
import gc

import pytest

from testing.cluster import Cluster, hand_off
from testing.models import EXPERTS_MODEL, TOOL_MODEL, Reference

pytestmark = pytest.mark.programs
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}


async def test_greedy_tokens_equal_transformers_through_a_hand_off(tmp_path):
    flags = ("--context-length", 512, "--max-total-tokens", 1024, "--watchdog-timeout", 120)
    with Cluster(tmp_path, TOOL_MODEL) as cluster:
        prefill = cluster.add_worker("prefill", *flags, "--rank-timeout", 60)
        decode = cluster.add_worker("decode", *flags, "--rank-timeout", 60, tp=2)
        model = Reference(TOOL_MODEL)
        prompts = [
            model.encode([{"role": "user", "content": "How warm is Oslo now?"}], tools=[WEATHER]),
            model.encode("The three largest cities of Japan are"),
        ]
        expected = [model.greedy(prompt, 20, ignore_eos=True) for prompt in prompts]
        await cluster.ready()
        legs = await asyncio.gather(*(hand_off(prefill, decode, prompt, 20) for prompt in prompts))

    assert [(answer.error, answer.tokens) for _, answer in legs] == [(None, e) for e in expected]
    assert "get_weather" in model.decode(expected[0])


async def test_the_mixture_of_experts_equals_transformers_through_a_hand_off(tmp_path):
    flags = ("--context-length", 512, "--max-total-tokens", 1024, "--dtype", "float32")
    flags += ("--watchdog-timeout", 120, "--rank-timeout", 60)
    # A copy in float32 takes 5 GiB, so the reference is let go before the workers load theirs.
    model = Reference(EXPERTS_MODEL)
    question = {"role": "user", "content": "What is the capital of Norway?"}
    prompts = [
        model.encode([{"role": "system", "content": "Be brief."}, question]),
        model.encode("def fibonacci(n):"),
    ]
    expected = model.greedy_batch(prompts, 16, ignore_eos=True)
    assert "Oslo" in model.decode(expected[0])
    del model
    gc.collect()
    with Cluster(tmp_path, EXPERTS_MODEL) as cluster:
        prefill = cluster.add_worker("prefill", *flags, "--chunked-prefill-size", 16)
        decode = cluster.add_worker("decode", *flags, tp=2)
        await cluster.ready()
        legs = await asyncio.gather(*(hand_off(prefill, decode, prompt, 16) for prompt in prompts))

    assert [(answer.error, answer.tokens) for _, answer in legs] == [(None, e) for e in expected]
