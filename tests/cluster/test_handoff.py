"""The hand-off under pressure, cancels and wrong input. No router is there to hide a failure."""

import asyncio
import random
from functools import partial

import psutil
import pytest

from testing.cluster import complete, hand_off, prompts
from testing.models import reference, tiny_model
from testing.waiting import until
from tests.cluster.checks import (
    ENDLESS,
    cancel,
    expected,
    fresh_prompt,
    in_mid_stream,
    reaches,
    serves,
)


async def pair(cluster, *flags, prefill=(), decode=(), **layout):
    workers = [
        cluster.add_worker(role, *flags, *own, **layout)
        for role, own in (("prefill", prefill), ("decode", decode))
    ]
    await cluster.ready()
    return workers


async def test_a_hundred_at_once_finish_in_pools_that_hold_two(cluster):
    prefill, decode = await pair(cluster, "--max-total-tokens", 128)
    batch = [prompt[:40] for prompt in prompts(100, 80)]

    legs = await asyncio.gather(*(hand_off(prefill, decode, prompt, 12) for prompt in batch))

    tokens = reference(cluster.model).greedy_batch(batch, 12, ignore_eos=True)
    assert [answer.tokens for _, answer in legs] == tokens
    assert await decode.metric("pdgate_kv_handoffs_total") == 100
    await serves(prefill, decode)


async def test_a_link_left_idle_past_every_timeout_still_works(cluster):
    names = ("rank", "watchdog", "link", "room", "request")
    prefill, decode = await pair(cluster, *[w for n in names for w in (f"--{n}-timeout", 3)])
    await serves(prefill, decode)

    # An idle worker sends one plan a second, which is the clock here.
    plans = await decode.metric("pdgate_engine_plans_total")

    async def idle_long_enough():
        return await decode.metric("pdgate_engine_plans_total") >= plans + 6

    await until(idle_long_enough)
    await serves(prefill, decode)
    assert await decode.metric("pdgate_kv_links_built_total") == 1


async def test_a_decode_that_runs_out_of_pages_recomputes_by_itself(cluster):
    prefill, decode = await pair(cluster, decode=("--max-total-tokens", 160))
    batch = prompts(8, 16)

    legs = await asyncio.gather(*(hand_off(prefill, decode, prompt, 60) for prompt in batch))

    tokens = reference(cluster.model).greedy_batch(batch, 60, ignore_eos=True)
    assert [answer.tokens for _, answer in legs] == tokens
    assert await decode.metric("pdgate_engine_preemptions_total") > 0
    _, alone = await hand_off(prefill, decode, batch[0], 500)
    assert (alone.finish_reason, len(batch[0] + alone.tokens)) == ("length", 160)
    await serves(prefill, decode)


async def test_legs_that_arrive_in_opposite_orders_do_not_deadlock(cluster):
    prefill, decode = await pair(cluster, "--max-total-tokens", 80)
    (a, room_a), (b, room_b) = [(prompt[:50], prefill.room()) for prompt in prompts(2, 100)]
    firsts = [
        asyncio.create_task(complete(prefill.url, a, **room_a)),
        asyncio.create_task(complete(decode.url, b, **room_b)),
    ]
    await reaches(prefill, "pdgate_kv_rooms", 2)
    assert await prefill.metric("pdgate_kv_pages_in_use") == 0
    assert await decode.metric("pdgate_kv_pages_in_use") == 0

    answer_a, _, _, answer_b = await asyncio.gather(
        complete(decode.url, a, **room_a), complete(prefill.url, b, **room_b), *firsts
    )

    assert (answer_a.tokens, answer_b.tokens) == (expected(a, 8), expected(b, 8))


async def test_legs_with_different_rooms_both_expire_and_say_so(cluster):
    prefill, decode = await pair(cluster, "--room-timeout", 2)
    prompt = fresh_prompt()

    legs = await asyncio.gather(
        *(complete(worker.url, prompt, **prefill.room()) for worker in (prefill, decode))
    )

    assert [(leg.status, leg.error["code"]) for leg in legs] == [(504, "room_expired")] * 2
    assert "the decode leg never joined room" in legs[0].error["message"]
    assert "the prefill leg never joined room" in legs[1].error["message"]
    await serves(prefill, decode)


async def test_no_token_comes_from_the_kv_of_another_prompt_or_a_used_room(cluster):
    prefill, decode = await pair(cluster)
    room = prefill.room()

    legs = await asyncio.gather(
        *(complete(worker.url, fresh_prompt(), **room) for worker in (prefill, decode))
    )

    assert [(leg.error["code"], leg.tokens) for leg in legs] == [("prompt_mismatch", [])] * 2
    await serves(prefill, decode, **(room := prefill.room()))
    legs = await hand_off(prefill, decode, fresh_prompt(), **room)
    assert [(leg.status, leg.error["code"]) for leg in legs] == [(409, "room_in_use")] * 2


@pytest.mark.parametrize(
    ("flags", "values"),
    [
        (lambda: ("--dtype", "bfloat16"), ("float32", "bfloat16")),
        (lambda: ("--model-path", tiny_model(seed=1)), ("model-",)),
    ],
    ids=["dtype", "weights"],
)
async def test_workers_whose_kv_differs_refuse_to_link_and_name_both(cluster, flags, values):
    prefill, decode = await pair(cluster, decode=flags())

    answer = await complete(decode.url, fresh_prompt(), **prefill.room())

    assert (answer.error["code"], answer.tokens) == ("link_broken", [])
    for worker in (prefill, decode):
        assert (await worker.account())["worker"]["kv_format"] in answer.error["message"]
    assert all(value in answer.error["message"] for value in values)


async def test_a_link_needs_the_cluster_token(cluster):
    prefill, decode = await pair_with_tokens(cluster, "first-secret", "other-secret")
    headers = {"Authorization": "Bearer other-secret"}

    answer = await complete(decode.url, fresh_prompt(), headers=headers, **prefill.room())

    assert answer.error["code"] == "link_broken" and "--cluster-token" in answer.error["message"]
    assert (await complete(decode.url, fresh_prompt())).status == 401
    assert "-secret" not in prefill.leader.log + decode.leader.log + str(answer)


async def pair_with_tokens(cluster, first, second):
    flag = "--cluster-token"
    return await pair(cluster, prefill=(flag, first), decode=(flag, second))


async def test_a_cancel_during_a_transfer_frees_pages_and_spoils_no_later_request(cluster):
    prefill, decode = await pair(cluster, decode=("--max-total-tokens", 80))
    await serves(prefill, decode)
    first, second = (prompt[:50] for prompt in prompts(2, 100))
    pid = await prefill.arm(0, "hold", at="transfer")
    cancelled = asyncio.create_task(hand_off(prefill, decode, first))
    await prefill.hit(pid)

    await cancel(cancelled)

    await decode.at_rest()
    await prefill.at_rest()
    later = asyncio.create_task(hand_off(prefill, decode, second))
    await reaches(decode, "pdgate_engine_running", 1)  # it holds the very same pages
    prefill.disarm(pid)
    assert (await later)[1].tokens == expected(second, 8)


async def test_a_full_pool_empties_unaided_when_all_are_cancelled(cluster):
    prefill, decode = await pair(cluster, "--max-total-tokens", 256)
    await serves(prefill, decode)
    pid = await prefill.arm(0, "hold")
    tasks = [asyncio.create_task(hand_off(prefill, decode, p)) for p in prompts(12, 50)]
    await reaches(decode, "pdgate_kv_rooms", 12)
    await prefill.hit(pid)
    assert await decode.metric("pdgate_engine_waiting") > 0

    await cancel(*tasks)

    await prefill.at_rest()
    await decode.at_rest()
    prefill.disarm(pid)
    await serves(prefill, decode)


async def test_a_cancel_between_chunks_leaves_a_sound_prefix_cache(cluster):
    prefill, decode = await pair(cluster, "--max-total-tokens", 320, "--chunked-prefill-size", 32)
    prompt = fresh_prompt(200)[:120]
    pid = await prefill.arm(0, "hold")
    cancelled = asyncio.create_task(hand_off(prefill, decode, prompt))
    await prefill.hit(pid)
    await cancel(cancelled)
    await prefill.at_rest()
    prefill.disarm(pid)
    await serves(prefill, decode)

    _, answer = await hand_off(prefill, decode, prompt)

    assert answer.tokens == expected(prompt, 8)
    assert answer.usage["prompt_tokens_details"]["cached_tokens"] == 32


async def test_pipelines_survive_cancels_at_random_moments(cluster):
    flags = ("--max-total-tokens", 1024, "--chunked-prefill-size", 64, "--handoff-piece-tokens", 48)
    prefill, decode = await pair(cluster, *flags, pp=2)
    batch, rng = prompts(260), random.Random(0)
    tasks = [asyncio.create_task(hand_off(prefill, decode, prompt, 6)) for prompt in batch]
    kept = sorted(rng.sample(range(260), 60))
    doomed = [task for index, task in enumerate(tasks) if index not in kept]

    # Each answer is the cue to cancel a few that are next in line, in whatever phase they are.
    for answered in asyncio.as_completed([tasks[index] for index in kept]):
        await answered
        doomed = [task for task in doomed if not task.done()]
        await cancel(*rng.sample(doomed[:16], min(len(doomed), 4)))
    await cancel(*doomed)

    tokens = reference(cluster.model).greedy_batch([batch[i] for i in kept], 6, ignore_eos=True)
    assert [tasks[index].result()[1].tokens for index in kept] == tokens
    assert sum(task.cancelled() for task in tasks) > 50
    await serves(prefill, decode)


async def test_many_transfers_use_no_more_sockets_than_one(cluster):
    prefill, decode = await pair(cluster, "--handoff-piece-tokens", 2)
    await serves(prefill, decode)
    ranks = [psutil.Process((await worker.rank_pids())[0]) for worker in (prefill, decode)]
    before = [rank.num_fds() for rank in ranks]

    prompt = fresh_prompt(1200)[:600] * 2  # 600 transfers
    _, answer = await hand_off(prefill, decode, prompt, 2)

    assert answer.tokens == expected(prompt, 2)
    assert [rank.num_fds() for rank in ranks] == before


async def test_abort_request_ends_the_named_request_alone(cluster):
    prefill, decode = await pair(cluster)
    await decode.arm(0, "slow:0.005")
    start = partial(hand_off, prefill, decode, fresh_prompt(), ENDLESS)
    aborted, answer = await in_mid_stream(partial(start, rid="this-one"))
    other, _ = await in_mid_stream(partial(start, rid="another"))

    await decode.leader.post("/abort_request", {"rid": "this-one"})

    await aborted
    assert answer.error["code"] == "aborted" and not other.done()
    await decode.leader.post("/abort_request", {"abort_all": True})
    assert (await other)[1].error["code"] == "aborted"
    await decode.at_rest()
