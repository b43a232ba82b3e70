"""Each parameter gives the same result on one worker, through a hand-off and through a resume."""

import asyncio
import functools

import httpx
import pytest

from testing.cluster import Cluster
from testing.models import reference
from testing.waiting import until
from tests.serving.cases import (
    CASES,
    GREEDY,
    TEXT,
    ask,
    comparable,
    nearly,
    on_one_worker,
    path_of,
    sent,
)
from tests.serving.counters import counting
from tests.serving.stall import stall_after
from tests.workers.api.answers import COMPLETIONS, events_of
from tests.workers.api.edge import ids_of


@pytest.fixture(scope="module")
def alone(_shared):
    return asyncio.run(on_one_worker(_shared.alone.leader))


@pytest.mark.parametrize("name", CASES)
async def test_a_hand_off_changes_nothing(shared, alone, name):
    body, expected = alone[name]
    async with counting(shared.prefill, shared.decode) as (prefill, decode):
        assert await ask(shared.router, body, stream=False) == nearly(expected)
        assert await ask(shared.router, body, stream=True) == nearly(expected)
    assert decode.computed == 0
    assert prefill.generated == decode.handoffs == 2 * len(expected["choices"])


@pytest.mark.parametrize("name", ["n with a prompt list", "chat with n", "/generate"])
async def test_a_router_that_splits_nothing_may_give_all_choices_one_room(shared, alone, name):
    body, expected = alone[name]
    body = body | shared.prefill.room()
    async with counting(shared.decode) as (decode,):
        legs = (ask(worker.leader, body) for worker in (shared.prefill, shared.decode))
        first_tokens, answer = await asyncio.gather(*legs)
    assert answer == nearly(expected)
    assert [choice["token_ids"] for choice in first_tokens["choices"]] == [
        choice["token_ids"][:1] for choice in expected["choices"]
    ]
    assert (decode.handoffs, decode.computed) == (len(expected["choices"]), 0)


class Stream:
    """A reply that can be watched as it grows."""

    def __init__(self, http, body):
        self.data = b""
        self.task = asyncio.create_task(self._read(http, body))

    async def _read(self, http, body):
        async with http.stream("POST", path_of(body), json=sent(body, stream=True)) as reply:
            async for data in reply.aiter_bytes():
                self.data += data
        whole = httpx.Response(reply.status_code, headers=reply.headers, content=self.data)
        return comparable(body, whole)

    @property
    def tokens(self):
        """An echo's chunk has none."""
        return self.data.count(b"\n\n") - self.data.count(b'"token_ids":[]')


@pytest.mark.parametrize("cut", [1, 5])
async def test_a_resume_changes_nothing(_shared, alone, tmp_path, cut):
    lengths = {name: [len(c["token_ids"]) for c in alone[name][1]["choices"]] for name in CASES}
    with Cluster(tmp_path, _shared.model) as cluster:
        router = cluster.add_router()
        cluster.add_worker("prefill")
        doomed = cluster.add_worker("decode", prepare=functools.partial(stall_after, cut))
        await cluster.ready()
        async with httpx.AsyncClient(base_url=router.url, timeout=120, trust_env=False) as http:
            streams = {name: Stream(http, alone[name][0]) for name in CASES}
            spare = cluster.add_worker("decode", start=False)
            for name, stream in streams.items():
                due = sum(min(cut, length) for length in lengths[name])
                await until(lambda s=stream, due=due: s.tokens >= due or s.task.done(), name)
            await cluster.ready(spare.start())
            async with counting(spare) as (resumed,):
                doomed.kill()
                answers = {name: await stream.task for name, stream in streams.items()}
        fallbacks = await router.metric("pdgate_router_fallbacks_total")
    for name, answer in answers.items():
        assert answer == nearly(alone[name][1]), name
    unfinished = sum(length > cut for name in CASES for length in lengths[name])
    assert fallbacks == 1  # the /generate with logprobs, which a decode must score for itself
    assert resumed.handoffs == unfinished - 1 > 40


async def test_logprobs_through_a_hand_off_are_transformers(shared):
    model = reference(shared.model)
    answer = await ask(shared.router, GREEDY | {"echo": True, "logprobs": 1})
    ids = model.encode(TEXT) + model.greedy(TEXT, GREEDY["max_tokens"])
    rows = model.logits(ids).log_softmax(-1)
    expected = [None] + [rows[place, token].item() for place, token in enumerate(ids[1:])]
    assert answer["choices"][0]["logprobs"]["token_logprobs"] == nearly(expected)


async def test_continuous_usage_counts_up_through_a_hand_off(shared):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = sent(GREEDY | {"max_tokens": 5, "stream_options": options}, stream=True)
    for service in (shared.alone.leader, shared.router):
        events = events_of(await service.post(COMPLETIONS, body))
        assert [event["usage"]["completion_tokens"] for event in events] == [1, 2, 3, 4, 5, 5]
    plain = events_of(await shared.router.post(COMPLETIONS, body | {"stream_options": None}))
    assert len(plain) == 5 and not any(event.get("usage") for event in plain)


async def test_samples_with_no_seed_differ(shared):
    body = GREEDY | {"n": 4, "temperature": 2, "top_k": -1, "ignore_eos": True}
    choices = (await ask(shared.router, body))["choices"]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 4


async def test_an_answer_that_ends_on_a_stop_string_is_counted_as_finished(shared):
    async def counts():
        name, outcomes = "pdgate_engine_requests_total", ("finished", "cancelled")
        return [await shared.decode.metric(name, outcome=outcome) for outcome in outcomes]

    finished, cancelled = await counts()
    forced = {"logit_bias": {ids_of("a")[0]: 100}, "stop": "aaa"}
    answer = await shared.complete("Hello", max_tokens=50, **forced)
    assert (answer.finish_reason, len(answer.tokens)) == ("stop", 3)
    await shared.decode.at_rest()
    assert await counts() == [finished + 1, cancelled]
