"""Held requests, slow workers and refusals, through a real router."""

import asyncio
import signal

import pytest

from testing.waiting import until
from tests.router.puppets import CHAT, MODEL, answer, hold

TOOLS = [{"type": "function", "function": {"name": "f"}}]


async def with_a_queue(stage, *flags):
    """A worker that has been seen to take seconds has two long prompts, and three more wait.

    The second is the router's probe of whether the worker runs two at once.
    """
    [worker] = await stage.start(*flags, layout="B")
    for number in range(4):
        await stage.ask(prompt=f"quick {number}", stream=True)
    worker.script = lambda leg: asyncio.get_running_loop().call_later(1, answer, leg)
    await stage.ask(prompt="slow", stream=True)
    worker.script, worker.legs = hold, []
    calls = [stage.ask(prompt=str(number) * 2**20, stream=True) for number in range(5)]

    async def three_wait():
        return len(worker.legs) == 2 and await stage.metric("requests_held", model=MODEL) == 3

    await until(three_wait, "three requests to be held")
    return worker, calls


async def test_a_short_request_overtakes_and_a_cancelled_one_is_never_sent(stage):
    worker, calls = await with_a_queue(stage)
    sent = {leg.body["prompt"][0] for leg in worker.legs}
    left = next(call for number, call in enumerate(calls) if str(number) not in sent)
    left.task.cancel()
    calls.remove(left)
    calls.append(stage.ask(prompt="short", stream=True))

    async def is_queued():
        gone = await stage.metric("requests_total", status="499")
        return gone and await stage.metric("requests_held", model=MODEL) == 3

    await until(is_queued, "the queue to change")
    worker.script = answer
    for leg in worker.legs:
        answer(leg)
    assert [(await call).text for call in calls] == ["ok"] * 5
    assert len(worker.legs) == 5
    assert "short" in [leg.body["prompt"] for leg in worker.legs[2:4]]
    await stage.serves()


async def test_the_wait_counts_under_the_first_token_deadline(stage):
    _, calls = await with_a_queue(stage, "--first-token-timeout-secs", 2, "--disable-retries")
    errors = [(await call).error for call in calls]
    assert {error["code"] for error in errors} == {"first_token_timeout"}
    assert any("busy with other requests" in error["message"] for error in errors)
    await stage.serves()


async def test_a_drain_ends_held_requests(stage):
    worker, calls = await with_a_queue(stage, "--shutdown-grace-period-secs", 0)
    stage.router.signal(signal.SIGTERM)
    assert {(await call).error["code"] for call in calls} == {"draining"}
    assert len(worker.legs) == 2


async def test_a_slow_decode_is_named_in_the_status_and_the_metrics(stage):
    _, slow, fast = await stage.start(layout="PDD")

    def stream(leg, gap_s, left=8):
        if leg.hung_up or not left:
            return leg.finish()
        leg.say("a")
        return asyncio.get_running_loop().call_later(gap_s, stream, leg, gap_s, left - 1)

    slow.script, fast.script = lambda leg: stream(leg, 0.1), lambda leg: stream(leg, 0)

    async def is_found():
        await asyncio.gather(*(stage.ask(prompt=str(n), stream=True) for n in range(12)))
        return await stage.metric("worker_slowdown", worker=slow.url) >= 2

    await until(is_found, "the slow decode to be found")
    async with stage.http.get(stage.url + "/status") as reply:
        status = await reply.json()
    [shown] = [worker for worker in status["workers"] if worker["id"] in status["slow"]]
    assert shown["url"] == slow.url and "times slower than its peers" in shown["reason"]


async def test_tools_go_to_the_one_worker_that_takes_them(stage):
    *others, _ = await stage.start(layout="BBB")
    why = '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
    for worker in others:
        worker.script = lambda leg: leg.refuse(400, why)
    for number in range(12):
        messages = [{"role": "user", "content": str(number)}]
        assert (await stage.ask(CHAT, messages=messages, tools=TOOLS)).status == 200
    assert [len(worker.legs) for worker in others] == [1, 1]
    stage.script("null", lambda leg: leg.refuse(400, why))
    call = await stage.ask(CHAT, tools=TOOLS)
    assert (call.status, call.error["message"], len(stage.legs)) == (400, why, 15)


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_refusal_for_size_is_tried_only_on_larger_workers(stage, role):
    await stage.add("decode" if role == "prefill" else "prefill")
    *small, large = [await stage.add(role) for _ in range(3)]
    for puppet in stage.puppets:
        length = 1000 if puppet in small else 8000
        puppet.routes["/v1/models"]["data"][0]["max_model_len"] = length
        puppet.script = hold if puppet.role != role else puppet.script
    await stage.start(layout="")

    def respond(leg):
        says = leg.body["prompt"]
        if says == "mistake":
            leg.refuse(400, "temperature must be positive")
        elif leg.puppet in small or says == "too long":
            leg.refuse(400, "The input is longer than the model's context length")
        else:
            answer(leg)

    def partner(leg):
        """It answers only a room whose other leg went to the large worker."""

        def check():
            room = leg.body["bootstrap_room"]
            if any(other.body["bootstrap_room"] == room for other in large.legs):
                answer(leg)
            elif not leg.hung_up:
                asyncio.get_running_loop().call_later(0.005, check)

        if leg.body["prompt"].startswith("dense"):
            check()

    stage.puppets[0].script = partner
    stage.script(role, respond)
    assert {(await stage.ask(prompt=f"dense {n}")).status for n in range(12)} == {200}
    assert 0 < sum(len(puppet.legs) for puppet in small) <= 12
    for prompt, most in (("mistake", 1), ("too long", 2)):
        assert (await stage.ask(prompt=prompt)).status == 400
        sent = [leg for leg in stage.legs if leg.body["prompt"] == prompt]
        assert sum(leg.puppet.role == role for leg in sent) <= most
