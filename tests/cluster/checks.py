"""What the cluster tests ask after a fault."""

import asyncio
import itertools

from testing.cluster import Answer, hand_off, prompts
from testing.models import reference, tiny_model
from testing.waiting import until

_seeds = itertools.count(1000)
ENDLESS = 1900
"""So many tokens that an answer is still running when the test acts."""


def expected(prompt, max_tokens):
    return reference(tiny_model()).greedy(prompt, max_tokens, ignore_eos=True)


def fresh_prompt(length=40):
    """One that no prefix cache has seen."""
    return prompts(1, length, next(_seeds))[0]


async def serves(prefill, decode, **fields):
    """A new request is handed off and gives reference tokens; then both ends hold nothing."""
    prompt, before = fresh_prompt(), await decode.metric("pdgate_kv_handoff_tokens_total")
    legs = await hand_off(prefill, decode, prompt, 6, **fields)
    assert [leg.error for leg in legs] == [None, None]
    assert legs[1].tokens == expected(prompt, 6)
    assert await decode.metric("pdgate_kv_handoff_tokens_total") >= before + len(prompt)
    await prefill.at_rest()
    await decode.at_rest()


async def reaches(service, name, value, **labels):
    async def equal():
        return await service.metric(name, **labels) == value

    await until(equal, f"{name} to be {value} at {service.url}")


async def cancel(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def in_mid_stream(start):
    """Call `start(answer=...)`, and give its task and answer once tokens have come."""
    answer = Answer()
    task = asyncio.create_task(start(answer=answer))
    await until(lambda: len(answer.tokens) > 1 or task.done(), "the first tokens")
    assert not answer.done, answer
    return task, answer
