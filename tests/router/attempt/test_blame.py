"""A failure counts against a worker only if another worker does better with such a request."""

import asyncio

import pytest

from tests.router.puppets import answer


async def open_breakers(stage):
    return await stage.metric("worker_breaker_open")


async def test_workers_that_were_briefly_full_are_used_again_at_once(stage):
    full, other = await stage.start("--cb-failure-threshold", 2, "--policy", "random", layout="BB")
    error = {"object": "error", "message": "The request queue is full.", "code": 503}
    full.script = lambda leg: leg.reply(error, 503)

    while len(full.legs) < 6:
        assert (await stage.ask()).status == 200
    other.script = full.script
    calls = await asyncio.gather(*(stage.ask() for _ in range(12)))

    assert {call.status for call in calls} == {503} and not await open_breakers(stage)
    await stage.serves()


@pytest.mark.parametrize("flags", [("--retry-initial-backoff-ms", 1), ("--disable-retries",)])
async def test_requests_that_every_worker_fails_open_no_breaker(stage, flags):
    await stage.start("--cb-failure-threshold", 2, *flags, layout="BBBB")
    stage.script("null", lambda leg: leg.refuse(500, "cannot load the picture"))

    calls = await asyncio.gather(*(stage.ask(prompt=str(number)) for number in range(20)))

    assert {call.status for call in calls} == {500} and not await open_breakers(stage)
    await stage.serves()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("flags", [(), ("--disable-retries",)])
async def test_a_worker_that_fails_while_its_peers_succeed_leaves_routing(stage, flags, stream):
    breaker = ("--cb-failure-threshold", 3, "--cb-timeout-duration-secs", 600)
    _, bad, _ = await stage.start(*breaker, *flags, "--policy", "round_robin", layout="PDD")
    bad.script = lambda leg: leg.refuse(500)

    statuses = [(await stage.ask(stream=stream)).status for _ in range(30)]

    assert await stage.metric("worker_breaker_open", worker=bad.url) == 1
    assert 3 <= len(bad.legs) <= 4 and set(statuses[10:]) == {200}


async def test_a_worker_whose_breaker_is_open_is_the_last_resort(stage):
    breaker = ("--cb-failure-threshold", 1, "--cb-timeout-duration-secs", 600)
    bad, good = await stage.start(*breaker, "--policy", "round_robin", layout="BB")
    bad.script = lambda leg: leg.refuse(500)
    while not await open_breakers(stage):
        await stage.ask()

    bad.script = answer
    good.kill()

    assert (await stage.ask()).headers["x-pdgate-decode"] == bad.url


async def test_a_model_whose_worker_the_router_cannot_reach_is_shown_as_down(stage):
    (worker,) = await stage.start("--disable-health-check", layout="B")
    worker.kill()

    assert (await stage.ask()).status == 502

    await stage.router.answers("/readiness", 503)
    assert await stage.metric("model_ready") == 0
    assert not (await stage.router.get("/v1/models")).json()["data"][0]["serving"]
    assert not (await stage.router.get("/status")).json()["models"][0]["serving"]
    await worker.start()
    await stage.router.answers("/readiness")
    await stage.serves()


async def test_tokenizing_does_not_heal_a_worker_that_cannot_generate(stage):
    broken, _ = await stage.start(
        "--cb-failure-threshold", 3, "--cb-timeout-duration-secs", 600, layout="BB"
    )
    broken.script = lambda leg: leg.refuse(500)
    for puppet in stage.puppets:
        puppet.routes["/tokenize"] = {"tokens": [1], "count": 1}
    for number in range(30):
        assert (await stage.ask(prompt=str(number))).status == 200
        for _ in range(2):
            assert (await stage.ask("/tokenize", prompt="Hi")).status == 200
    assert any(leg.path == "/tokenize" for leg in broken.calls)
    assert await stage.metric("worker_breaker_open", worker=broken.url) == 1
