"""The main job: the official client, the router, a hand-off and a real model's right answer."""

import asyncio

import openai
import pytest

from testing.cluster import MODEL_NAME, Cluster
from testing.models import DEFAULT_MODEL, reference
from tests.serving.counters import counting

MAX_TOKENS = 20
KV_BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 4  # layers, K and V, heads, head size, float32
QUESTIONS = [
    "What is the capital of France?",
    "Count from one to ten.",
    "Write a haiku about rain.",
    "Translate 'good morning' into Japanese (日本語).",
    "What is 12 times 12?",
    "Say hello.",
    "Why is the sky blue?",
    "Give me a Python function that adds two numbers.",
]
OPENINGS = [
    "Once upon a time",
    "def fibonacci(n):\n",
    "The three primary colours are",
    "1, 1, 2, 3, 5, 8,",
    "Café, naïve, façade 🙂 and",
    "A",
    "Water boils at one hundred degrees Celsius at sea level. On a high mountain, where the air "
    "is thinner and its pressure lower, it boils",
    "Dear Sir or Madam,\n\n",
]
PROMPTS = [[{"role": "user", "content": question}] for question in QUESTIONS] + OPENINGS


async def ask(client, prompt, stream, salt):
    """The answer's token ids, text, finish reason and usage."""
    options = {"model": MODEL_NAME, "max_tokens": MAX_TOKENS, "temperature": 0}
    options["extra_body"] = {"cache_salt": salt}
    if stream:
        options |= {"stream": True, "stream_options": {"include_usage": True}}
    if isinstance(prompt, str):
        reply = await client.completions.create(prompt=prompt, **options)
    else:
        reply = await client.chat.completions.create(messages=prompt, **options)
    chunks = [chunk async for chunk in reply] if stream else [reply]
    parts = [choice for chunk in chunks for choice in chunk.choices]
    texts = (
        part.text if isinstance(prompt, str) else (part.delta if stream else part.message).content
        for part in parts
    )
    usage = chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens
    ids = [token for part in parts for token in part.token_ids]
    return ids, "".join(texts), parts[-1].finish_reason, usage


def expected_answers(model):
    for prompt, ids in zip(PROMPTS, model.greedy_batch(PROMPTS, MAX_TOKENS), strict=True):
        finish = "stop" if ids[-1] == model.tokenizer.eos_token_id else "length"
        yield ids, model.decode(ids), finish, (len(model.encode(prompt)), len(ids))


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # OpenAI's, of completions
async def test_sixteen_answers_at_once_equal_transformers_token_for_token(tmp_path):
    with Cluster(tmp_path, DEFAULT_MODEL) as cluster:
        router = cluster.add_router()
        workers = cluster.add_worker("prefill"), cluster.add_worker("decode")
        expected = list(expected_answers(reference(DEFAULT_MODEL)))
        assert {finish for _, _, finish, _ in expected} == {"stop", "length"}
        prompt_tokens = sum(usage[0] for *_, usage in expected)
        await cluster.ready()

        client = openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="-", max_retries=0)
        async with client:
            assert [model.id async for model in client.models.list()] == [MODEL_NAME]
            for stream in (True, False):
                # A salt each, so that no prefix is shared and every prompt token has to cross.
                asks = [ask(client, p, stream, f"{stream} {n}") for n, p in enumerate(PROMPTS)]
                async with counting(*workers) as (prefill, decode):
                    assert await asyncio.gather(*asks) == expected
                assert (prefill.computed, decode.computed) == (prompt_tokens, 0)
                assert prefill.generated == decode.handoffs == 16
                assert prefill.bytes == decode.bytes == prompt_tokens * KV_BYTES_PER_TOKEN
