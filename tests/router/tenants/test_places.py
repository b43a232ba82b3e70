"""The order of the router's own queue, and who is refused when it is full."""

import asyncio
from collections import Counter, deque
from dataclasses import replace

import pytest

from pdcore.errors import ApiError
from router.scheduler.shares import ANYONE, Share
from router.server.admission import Admission
from router.tenants.places import Places
from router.tenants.sections import TenantConfig
from router.tenants.table import Tenants

A, B, HEAVY = Share("a"), Share("b"), Share("heavy", weight=3)


def served(places, shares, turns):
    """Every tenant always has requests waiting, and the oldest running one ends each turn."""
    running, counts = deque(), Counter()
    for turn in range(turns):
        for share in shares:
            places.join((share, turn, 0), share, 1)
            places.join((share, turn, 1), share, 1)
        while waiter := places.next(turn):
            running.append(waiter[0])
            counts[waiter[0].name] += 1
        if running:
            places.leave(running.popleft(), 1)
    return counts


def test_tenants_that_wait_get_places_by_their_weights():
    counts = served(Places(20, None, 0), [ANYONE, A, HEAVY], 1000)

    assert counts["heavy"] / counts["a"] == pytest.approx(3, rel=0.1)
    assert counts[""] / counts["a"] == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("places", [(1, None), (100, 0.5)], ids=["one-place", "a-rate"])
def test_tenants_take_turns_when_little_runs(places):
    counts = served(Places(*places, 0), [A, B], 100)

    assert counts["a"] == counts["b"] >= 25


def test_a_higher_priority_goes_first_whatever_it_runs():
    places, urgent = Places(2, None, 0), Share("urgent", priority=1)
    assert places.enter(urgent, 1, 0)
    places.join("usual", A, 1)
    places.join("urgent", urgent, 1)

    assert [places.next(0), places.next(0)] == ["urgent", None]


def test_lower_priorities_get_one_place_in_twenty_between_them():
    lower = [Share("low", priority=-1), Share("lowest", priority=-2)]
    counts = served(Places(1, None, 0), [A, *lower], 1000)

    assert counts["low"] == counts["lowest"] == pytest.approx(25, abs=1)


def test_a_bodys_priority_orders_only_its_own_tenants_requests():
    places, order = Places(1, None, 0), []
    for priority in (-2, -1, 0):
        places.join(priority, Share("many", 1, priority, tenant_priority=0), 1)
        places.join(f"a{priority}", A, 1)
    for turn in range(6):
        order.append(places.next(0))
        places.leave(A if turn % 2 else Share("many"), 1)

    assert order == [0, "a-2", -1, "a-1", -2, "a0"]


def test_no_tenant_changes_its_level_by_a_bodys_priority():
    tenants = Tenants()
    tenants.configure({"a": TenantConfig(keys=["sk-a-long-enough-key"], priority=2)}, 0)
    shares = tenants.by_name["a"].share, tenants.default.share

    assert [replace(share, priority=-5).level for share in shares] == [2, 0]


async def test_a_full_queue_drops_the_newest_of_the_tenant_furthest_over_its_share():
    admission = Admission(1, most_waiting=7, most_bytes=100, per_second=None)
    assert admission.enter(1, HEAVY)

    async def join(*shares):
        tasks = [asyncio.create_task(admission.wait(1, 60, share)) for share in shares]
        await asyncio.sleep(0)
        return tasks

    waiting = await join(A, A, A, HEAVY, HEAVY, HEAVY, HEAVY)
    more_of_a, first_of_b = await join(A, B)

    for task, why in ((more_of_a, "queue of 7"), (waiting.pop(2), "furthest over its share")):
        with pytest.raises(ApiError, match=why):
            await task
    assert admission.waiting == 7 and not any(task.done() for task in [*waiting, first_of_b])
    admission.empty_queue()
    await asyncio.gather(*waiting, first_of_b)
    assert (admission.running, admission.waiting) == (8, 0)
