"""Five faults, in each kind of rank, at each moment: the rank at fault is named, and no other."""

import asyncio
import os
import signal

import pytest

from testing.cluster import complete, hand_off, is_running
from testing.ranks import FAULTS, LAST_WORDS
from testing.waiting import until
from tests.cluster.checks import cancel, expected, fresh_prompt, reaches, serves

PLACES = {
    "leader": ({"tp": 2, "nnodes": 2}, 0),
    "follower": ({"tp": 2, "nnodes": 2}, 1),
    "middle-stage": ({"pp": 3}, 1),
}
MOMENTS = ("layer", "connect", "transfer")
SIGNS = {
    "kill": ("exit", "SIGKILL"),
    "freeze": ("silent", "frozen"),
    "raise": ("exception", "RuntimeError: the planted exception"),
    "hang": ("stuck", "no progress"),
    "abort": ("exit", f"SIGABRT after: what():  {LAST_WORDS}"),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("fault", FAULTS)
async def test_the_rank_at_fault_is_named_everywhere(cluster, fault, place):
    await cluster.add_registry().answers()
    layout, rank = PLACES[place]
    flags = ("--watchdog-timeout", 3) if fault == "hang" else ()
    trials = []
    # The moments run side by side, as most of a trial is waiting. The victim's role alternates.
    for turn, moment in enumerate(MOMENTS, FAULTS.index(fault) + list(PLACES).index(place)):
        role, other = (("prefill", "decode"), ("decode", "prefill"))[turn % 2]
        victim, peer = cluster.add_worker(role, *flags, **layout), cluster.add_worker(other)
        trials.append((victim, peer, moment))
    await cluster.ready()
    prompt = fresh_prompt()
    tokens = expected(prompt, 4)

    await asyncio.gather(*(trial(cluster, *each, rank, fault) for each in trials))

    for _, survivor, _ in trials:
        await survivor.at_rest()
        assert (await complete(survivor.url, prompt, 4)).tokens == tokens


async def trial(cluster, victim, peer, moment, rank, fault):
    prefill, decode = (victim, peer) if victim.role == "prefill" else (peer, victim)
    pids = await victim.rank_pids()
    await victim.arm(rank, fault, at=moment)
    rooms = [(fresh_prompt(), prefill.room()) for _ in range(4)]
    legs = {
        worker: [asyncio.create_task(complete(worker.url, p, 50, **room)) for p, room in rooms]
        for worker in (prefill, decode)
    }

    answers = await asyncio.gather(*legs[decode])
    await cancel(*legs[prefill])  # as a router does

    for answer in answers:
        assert answer.done and answer.finish_reason is None
    # A leg that comes after the end is refused, and cannot be told more than that.
    told = [answer.error for answer in answers if answer.error["code"] == "worker_crashed"]
    assert told, answers
    cause = told[0]["incident"]["cause"]
    assert (cause["rank"], cause["kind"]) == (rank, SIGNS[fault][0]), cause
    assert SIGNS[fault][1] in cause["error"] and told[0]["owner"] == victim.role
    assert all(error["incident"]["cause"] == cause for error in told)
    for node in victim.nodes:
        assert await node.exited() == 1
        last_line = node.log.splitlines()[-1]
        assert f"rank {rank} on node {cause['node_rank']}" in last_line
        assert cause["error"] in last_line
    assert not any(map(is_running, pids))
    [incident] = await incidents_of(cluster, victim)
    assert incident["cause"] == cause and not await incidents_of(cluster, peer)
    assert rank not in [other["rank"] for other in incident["consequences"]]


async def incidents_of(cluster, worker):
    listed = (await cluster.registries[0].get("/incidents")).json()["incidents"]
    return [incident for incident in listed if incident["worker"] == worker.url]


async def test_ranks_that_fail_because_of_another_are_listed_as_consequences(cluster):
    await cluster.add_registry().answers()
    worker = await cluster.add_worker("null", tp=2, nnodes=2).ready()
    await worker.arm(1, "kill")

    await complete(worker.url, fresh_prompt())

    await worker.leader.exited()
    [incident] = await incidents_of(cluster, worker)
    assert incident["cause"]["rank"] == 1
    assert [cause["rank"] for cause in incident["consequences"]] == [0]


async def test_a_rank_that_is_long_at_work_stays_healthy(cluster):
    timeouts = ("--watchdog-timeout", 2, "--rank-timeout", 2)
    prefill = cluster.add_worker("prefill", *timeouts, "--chunked-prefill-size", 20, tp=2)
    decode = cluster.add_worker("decode", *timeouts)
    await cluster.ready()
    prompt = list(range(3, 63))
    await prefill.arm(1, "slow:0.4")  # three chunks of four layers: over twice either timeout

    legs = asyncio.create_task(hand_off(prefill, decode, prompt))
    while not legs.done():
        assert (await prefill.leader.get("/health")).status_code == 200
        await asyncio.wait([legs], timeout=0.2)

    assert legs.result()[1].tokens == expected(prompt, 8)


async def test_an_idle_rank_that_freezes_turns_health_red(cluster):
    worker = await cluster.add_worker("null", tp=2, nnodes=2).ready()
    pid = (await worker.rank_pids())[1]

    os.kill(pid, signal.SIGSTOP)

    async def red():
        replies = [await node.get("/health") for node in worker.nodes]
        return all(reply.status_code == 503 for reply in replies) and replies

    for reply in await until(red, "both nodes to turn red"):
        assert "rank 1 on node 1" in reply.json()["error"]["message"]


def break_the_metrics():
    from prometheus_client import Counter, Histogram

    from workers.engine.pages import PagePool

    def fail(*_):
        raise RuntimeError("the planted metrics fault")

    Counter.inc = Histogram.observe = fail
    PagePool.cached = property(fail)


async def test_an_error_in_metrics_code_fails_no_request(cluster):
    worker = await cluster.add_worker("null", prepare=break_the_metrics).ready()
    prompt = fresh_prompt()

    for _ in range(2):
        assert (await complete(worker.url, prompt)).tokens == expected(prompt, 8)
        assert (await worker.leader.get("/metrics")).status_code == 200

    assert (await worker.leader.get("/health")).status_code == 200
    assert "could not update" in worker.leader.log and "could not collect" in worker.leader.log


def break_the_scheduler():
    from workers.engine.scheduler import Scheduler

    def record(*_):
        raise ZeroDivisionError("the planted scheduler fault")

    Scheduler.record = record


async def test_a_dead_scheduler_ends_the_worker_and_says_why(cluster):
    worker = await cluster.add_worker("null", prepare=break_the_scheduler).ready()

    answer = await complete(worker.url, fresh_prompt())

    assert answer.status == 503 and "the planted scheduler fault" in answer.error["message"]
    assert answer.error["incident"]["cause"]["rank"] is None
    assert await worker.leader.exited() == 1
    assert "the planted scheduler fault" in worker.leader.log.splitlines()[-1]


@pytest.mark.parametrize("slow", ["prefill", "decode"])
async def test_stages_that_learn_of_a_transfer_late_do_not_disagree(cluster, slow):
    flags = ("--handoff-piece-tokens", 16, "--chunked-prefill-size", 24)
    pair = {role: cluster.add_worker(role, *flags, pp=3) for role in ("prefill", "decode")}
    await cluster.ready()

    for stage in range(3):
        pid = await pair[slow].arm(stage, "slow:0.03", at="transfer")
        batch = [fresh_prompt() for _ in range(3)]
        legs = await asyncio.gather(*(hand_off(*pair.values(), prompt) for prompt in batch))
        assert [answer.tokens for _, answer in legs] == [expected(prompt, 8) for prompt in batch]
        await pair[slow].hit(pid)
        pair[slow].disarm(pid)

    await serves(*pair.values())
    await reaches(pair["decode"], "pdgate_kv_links_built_total", 1)
