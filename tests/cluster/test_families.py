"""Latent and recurrent state in real clusters. `tests/workers/state` covers every family."""

import asyncio
import importlib
import time
from functools import partial

import pytest

from testing.cluster import Cluster, hand_off, prompts
from testing.models import reference, tiny_model
from tests.cluster.checks import in_mid_stream, reaches

pytestmark = pytest.mark.programs
SMALL = ("--page-size", 4, "--chunked-prefill-size", 32, "--handoff-piece-tokens", 24)
PRELOAD = {"prepare": partial(importlib.import_module, "workers.rank.models.library.shard")}
"""A node imports transformers before it forks its ranks, so that they need not each do it."""


def slow_steps():
    """Make an answer last long enough to be interrupted."""
    from workers.rank.runner import Runner

    PRELOAD["prepare"]()
    launch = Runner.launch
    Runner.launch = lambda runner, op: time.sleep(0.02) or launch(runner, op)


def assert_greedy(model, prompt, answer):
    assert answer.error is None and answer.finish_reason == "length"
    logits = reference(model).logits(prompt + answer.tokens[:-1])
    assert answer.tokens == logits[len(prompt) - 1 :].argmax(1).tolist()


async def test_latent_kv_is_sent_once_from_ranks_that_each_hold_all_of_it(tmp_path):
    with Cluster(tmp_path, tiny_model("deepseek_v3")) as cluster:
        prefill = cluster.add_worker("prefill", *SMALL, tp=2, **PRELOAD)
        decode = cluster.add_worker("decode", pp=2, **PRELOAD)
        await cluster.ready()
        batch = prompts(3, 60)

        legs = await asyncio.gather(*(hand_off(prefill, decode, prompt) for prompt in batch))

        for prompt, (_, answer) in zip(batch, legs, strict=True):
            assert_greedy(cluster.model, prompt, answer)
        token_bytes = 4 * (24 + 8) * 4  # layers, the latent and the rotated key, float32
        for worker in (prefill, decode):
            moved = await worker.metric("pdgate_kv_handoff_bytes_total")
            assert moved == sum(map(len, batch)) * token_bytes


async def test_a_hybrid_model_outlasts_a_small_pool_and_the_death_of_its_decode(tmp_path):
    with Cluster(tmp_path, tiny_model("qwen3_5")) as cluster:
        cluster.add_router()
        prefill = cluster.add_worker("prefill", *SMALL, pp=2, **PRELOAD)
        flags = ("--page-size", 8, "--max-total-tokens", 120)
        decodes = [cluster.add_worker("decode", *flags, prepare=slow_steps) for _ in range(2)]
        await cluster.ready()
        [words] = prompts(1, 200)

        # Both prompts fit the pool, and their answers do not.
        batch, held = [words[:40], words[40:80]], await prefill.arm(0, "hold", at="gather")
        legs = asyncio.gather(*(hand_off(prefill, decodes[0], prompt, 50) for prompt in batch))
        await reaches(decodes[0], "pdgate_engine_running", 2)
        prefill.disarm(held)
        for prompt, (_, answer) in zip(batch, await legs, strict=True):
            assert_greedy(cluster.model, prompt, answer)
        assert await decodes[0].metric("pdgate_engine_preemptions_total") >= 1

        prompt = words[10:90]
        running, answer = await in_mid_stream(partial(cluster.complete, prompt, 39))
        next(w for w in decodes if w.url == answer.headers["x-pdgate-decode"]).kill()
        await running
        assert_greedy(cluster.model, prompt, answer)
        assert await cluster.router.metric("pdgate_router_resumes_total") == 1
        assert await prefill.metric("pdgate_engine_cached_tokens_total") == 72
