import asyncio

import pytest

from pdcore.errors import ApiError
from router.server.admission import Admission


def door(running=2, per_second=None):
    return Admission(running, most_waiting=8, most_bytes=100, per_second=per_second)


async def queue_up(admission, *weights):
    tasks = [asyncio.create_task(admission.wait(weight, 60)) for weight in weights]
    await asyncio.sleep(0)
    return tasks


async def test_a_heavy_request_is_not_overtaken_and_runs_alone_if_it_must():
    admission = door()
    assert admission.enter(1) and not admission.enter(5)
    heavy, light = await queue_up(admission, 5, 1)
    assert not admission.enter(1)
    admission.leave(1)
    await heavy
    assert (admission.running, admission.waiting) == (5, 1)
    admission.leave(5)
    await light
    assert (admission.running, admission.waiting) == (1, 0)


@pytest.mark.parametrize("cancel_first", [True, False])
async def test_a_cancel_that_crosses_its_turn_passes_the_place_on(cancel_first):
    admission = door(running=1)
    assert admission.enter(1)
    first, second = await queue_up(admission, 1, 1)
    steps = [first.cancel, lambda: admission.leave(1)]
    for step in steps if cancel_first else reversed(steps):
        step()
    await second
    assert first.cancelled() and (admission.running, admission.waiting) == (1, 0)


async def test_a_wait_ends_in_a_429():
    admission = door(running=1)
    assert admission.enter(1)
    with pytest.raises(ApiError, match="waited in its queue") as refusal:
        await admission.wait(1, 0.01)
    assert (refusal.value.status, admission.running, admission.waiting) == (429, 1, 0)


async def test_over_the_rate_a_request_waits_for_credit_though_nothing_leaves():
    admission = door(running=10**6, per_second=50)
    burst = 0
    while admission.enter(1):
        burst += 1
    assert 50 <= burst < 1000
    await asyncio.gather(*await queue_up(admission, 1, 1, 1))
    assert admission.running == burst + 3


def test_the_bytes_held_are_bounded():
    admission = door()
    admission.hold(80)
    with pytest.raises(ApiError, match="limit of 100 bytes"):
        admission.hold(21)
    admission.let_go(80)
    admission.hold(100)
