"""The balancer's rules."""

import itertools

import pytest

from bootstrap.records import Load
from tests.bootstrap.roles.fleet import CHANGE_S, RATE, Fleet

SGLANG = {"dialect": "sglang", "auto_role": False}


def gaps(fleet):
    return [later[0] - earlier[0] for earlier, later in itertools.pairwise(fleet.changes)]


@pytest.mark.parametrize("reports", [True, False], ids=["routers' figures", "workers' alone"])
def test_it_follows_the_load_one_worker_at_a_time_and_then_rests(reports):
    fleet = Fleet("ppppdddd")
    fleet.reports = reports
    assert fleet.run(200, prefill=4.2, decode=1.0).split == (6, 2)
    assert fleet.run(200, prefill=1.0, decode=4.0).split == (3, 5)
    assert len(fleet.changes) == 5 and min(gaps(fleet)) >= CHANGE_S
    assert fleet.advice.verdict == "balanced"
    assert fleet.advice.decode.needed == pytest.approx(4.0 / 0.8, rel=0.05)


@pytest.mark.parametrize("seed", range(10))
def test_a_steady_load_with_bursts_gets_no_change_once_it_has_settled(seed):
    fleet = Fleet("ppdddddd", seed=seed).run(300, prefill=2.6, decode=2.4, noise=0.15)
    assert (fleet.split, len(fleet.changes)) == ((4, 4), 2)
    assert len(fleet.run(900, prefill=2.6, decode=2.4, noise=0.15).changes) == 2


def test_a_load_that_swings_too_fast_to_follow_is_followed_less_and_less():
    fleet = Fleet("ppd")
    for _ in range(20):
        fleet.run(60, prefill=0.1, decode=2).run(60, prefill=2, decode=0.1)
    assert min(gaps(fleet)) >= 60
    early, late = ([at for at, *_ in fleet.changes if at // 600 == part] for part in (0, 3))
    assert len(early) >= 3 and len(late) <= 1


def test_a_role_keeps_its_last_worker_and_more_workers_are_advised():
    fleet = Fleet("ppdd").run(600, prefill=9)
    assert fleet.split == (3, 1)
    assert (fleet.advice.verdict, fleet.advice.is_for_operator) == ("add", True)
    assert fleet.advice.text.endswith("No move would help: add 2 prefills.")


def test_a_queue_behind_full_decodes_asks_for_decodes_and_for_workers_to_clear_it():
    fleet = Fleet("pppdd")
    fleet.held_tokens = 60 * RATE
    assert fleet.run(100, prefill=1, decode=9).split == (2, 3)
    assert fleet.advice.decode.needed == pytest.approx(2 * 3 / 0.8, rel=0.05)


@pytest.mark.parametrize(("fill", "gained"), [(0.2, ["decode"]), (0.02, [])])
def test_decodes_that_have_room_are_short_if_more_streams_have_made_them_slow(fill, gained):
    fleet = Fleet("pppd")
    fleet.gap = 0.01
    assert not fleet.run(100, prefill=0.5, decode=0.02).changes
    fleet.gap = 0.05
    assert [role for *_, role in fleet.run(100, prefill=0.5, decode=fill).changes[:1]] == gained


def test_a_long_queue_hastens_a_move_but_causes_none():
    def changes(held_tokens, decode):
        fleet = Fleet("ppddd")
        fleet.held_tokens = held_tokens
        return fleet.run(200, prefill=2, decode=decode).changes

    assert changes(60 * RATE, decode=1.5)[0][0] < changes(0, decode=1.5)[0][0] / 2
    assert not changes(60 * RATE, decode=2)


def test_decodes_that_are_filling_fast_get_a_worker_before_they_are_short():
    assert not Fleet("ppppdd").run(300, decode=1.7).changes
    fleet = Fleet("ppppdd").run(60, decode=0.5)
    for second in range(1, 13):
        fleet.run(1, decode=0.5 + second / 10)
    assert [role for *_, role in fleet.run(3, decode=1.7).changes] == ["decode"]


def test_decodes_that_are_emptying_give_up_a_worker_without_waiting_for_their_average():
    fleet = Fleet("ppdddd").run(60, prefill=2, decode=3.2)
    assert not fleet.changes
    assert [role for *_, role in fleet.run(7, prefill=2, decode=1.6).changes] == ["prefill"]


def test_a_few_prefills_keep_room_for_bursts():
    assert Fleet("ppdd").run(900, prefill=0.7, decode=2).split == (2, 2)
    assert Fleet("ppdd").run(900, prefill=0.1, decode=2).split == (1, 3)


@pytest.mark.parametrize(("places", "split"), [(8, (2, 2)), (400, (3, 1))])
def test_decodes_with_few_places_keep_room_for_bursts(places, split):
    fleet = Fleet("ppdd")
    fleet.places = places
    assert fleet.run(300, prefill=2, decode=0.75).split == split


def test_requests_that_wait_for_full_decodes_hasten_a_move_but_leave_the_need_alone():
    def after(waiting):
        fleet = Fleet("ppppdd")
        fleet.waiting = waiting
        return fleet.run(200, prefill=1.4, decode=1.84)

    calm, crowded = after(0), after(50)
    assert crowded.changes[0][0] < calm.changes[0][0]
    manual = Fleet("pdd", "advise")
    manual.waiting = 50
    assert manual.run(100, decode=2).advice.decode.needed == pytest.approx(2 / 0.8, rel=0.01)


def test_a_queue_that_empties_at_the_decodes_is_no_fall_in_their_load():
    fleet = Fleet("ppdddd")
    fleet.waiting = 100
    fleet.run(60, prefill=2, decode=4).waiting = 0
    assert not fleet.run(30, prefill=2, decode=3.5).changes


@pytest.mark.parametrize(("fields", "gained"), [(SGLANG, set()), ({}, {"decode"})])
def test_only_a_native_prefills_queue_may_be_waiting_for_full_decodes(fields, gained):
    fleet = Fleet("ppdd", "on", **fields)
    fleet.set("w0", "w1", load=Load(waiting_tokens=8000))
    fleet.set("w2", "w3", load=Load(running=10, max_running=10, total_tokens=10**6))
    [balancer] = fleet.balancers
    changes = [each for now in range(100) for each in balancer.step(fleet.workers, [], now)]
    assert {change.request.role for change in changes} == gained


def test_prefills_that_are_busy_with_small_batches_are_not_short():
    fleet = Fleet("ppdd").run(1)
    fleet.set("w0", "w1", load=Load(running=1, waiting_tokens=100))
    [balancer] = fleet.balancers
    assert not [each for now in range(2, 300) for each in balancer.step(fleet.workers, [], now)]
    assert fleet.advice.verdict == "balanced"


@pytest.mark.parametrize(
    ("mode", "fields", "moves", "remedy"),
    [
        (None, {}, True, ""),
        ("on", {}, True, ""),
        ("advise", {}, False, "run: pdgate role w1 prefill"),
        ("on", {"auto_role": False}, False, "run: pdgate role w1 prefill"),
        (None, SGLANG, False, "run: pdgate role w1 prefill"),
        ("on", SGLANG, True, ""),
        ("on", SGLANG | {"can_change_role": False}, False, "restart one in that role."),
    ],
)
def test_only_marked_workers_are_moved_and_the_rest_get_advice(mode, fields, moves, remedy):
    fleet = Fleet("pdd", mode, **fields).run(60, prefill=1, decode=0.2)
    assert bool(fleet.changes) == moves
    if not moves:
        said = "1 prefill is 97% busy and 2 decodes are 10% full, with 8,000 prompt tokens queued."
        assert fleet.advice.text.startswith(f"{said} One decode should become a prefill.")
        assert fleet.advice.text.endswith(remedy) and fleet.advice.is_for_operator


def test_off_gives_neither_changes_nor_advice():
    fleet = Fleet("ddd", "off").run(60)
    assert not fleet.changes and not fleet.balancers[0].advice


def test_a_lost_role_is_replaced_even_just_after_a_change_the_other_way():
    fleet = Fleet("ppdd").run(25, decode=2)
    assert fleet.split == (1, 3)
    fleet.set(*fleet.ready("prefill"), state="dead")
    assert fleet.run(10, decode=3).split == (1, 2)
    fleet.set(*fleet.ready("prefill"), fleet.ready("decode")[0], state="dead")
    assert fleet.run(100).split == (0, 1)
    assert fleet.advice.text == "No prefill is ready, and no worker can be spared for that."


def test_a_role_whose_first_worker_is_still_loading_is_not_lost():
    fleet = Fleet("dd")
    fleet.add("p", state="starting", model="", dialect=None)
    assert not fleet.run(100).changes
    fleet.set("w2", state="dead")
    assert fleet.run(10).split == (1, 1)


def test_roles_are_traded_only_among_workers_that_can_exchange_kv():
    fleet = Fleet("pdb", kv_format="old")
    for _ in range(2):
        fleet.add("d", kv_format="new")
    fleet.add("d", model="other")
    assert [change[1:] for change in fleet.run(100).changes] == [("w3", "prefill")]


def test_a_worker_that_refuses_is_passed_over():
    fleet = Fleet("ddd")
    fleet.obeys = False
    assert [name for _, name, _ in fleet.run(200).changes] == ["w0", "w1", "w2"]
    assert "failed to change" in fleet.advice.text


def test_two_balancers_that_no_worker_names_choose_the_same_worker():
    alone, both = Fleet("pddd", "on", **SGLANG), Fleet("pddd", "on", ("a", "b"), **SGLANG)
    for fleet in alone, both:
        fleet.run(100, prefill=1.2, decode=0.5)
    assert len(alone.changes) == 1 and both.changes == alone.changes * 2


def test_only_the_balancer_that_most_workers_name_acts_though_the_two_see_different_workers():
    fleet = Fleet("dddd", balancers=("a", "b"), balancer="a")
    fleet.set("w0", balancer="b")
    views = {key: w for key, w in fleet.workers.items() if key != "w0"}, fleet.workers
    asked = {
        change.worker.id: balancer.own_id
        for now in range(8)
        for balancer, view in zip(fleet.balancers, views, strict=True)
        for change in balancer.step(view, [], now)
    }
    assert asked == {"w1": "a"}
    assert "Another registry makes the changes" in fleet.balancers[1].advice[0].text
