"""What a change of role does to one worker's requests, on virtual time."""

from contextlib import nullcontext

import pytest

from bootstrap.records import RoleRequest
from pdcore.errors import ApiError
from tests.simulation.fleet import Fleet, Leg
from workers.engine.jobs import Job, RoomAddress
from workers.roles import NOTICE_S, STALE_S
from workers.settings import WorkerSettings

TO_PREFILL, TO_DECODE = RoleRequest(role="prefill"), RoleRequest(role="decode")


def outcome(replies):
    last = replies[-1][1]
    return last.code if isinstance(last, ApiError) else last.finish


def refusal(worker, wish):
    with pytest.raises(ApiError) as refused:
        worker.change_role(wish)
    return refused.value.code


@pytest.mark.parametrize("serial", [False, True], ids=["gloo", "nccl"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize(("drain_timeout", "end"), [(120, "length"), (1, "draining")])
def test_an_open_hand_off_finishes_or_is_moved_at_the_deadline(serial, role, drain_timeout, end):
    fleet = Fleet(serial)
    pair = {r: fleet.add(r, 0.01, drain_timeout=drain_timeout) for r in ("prefill", "decode")}
    replies = fleet.ask(*pair.values(), length=300)
    fleet.wait(0.1)

    pair[role].change_role(TO_DECODE if role == "prefill" else TO_PREFILL)
    fleet.wait(NOTICE_S)
    late = fleet.ask(*pair.values()) if role == "decode" else None
    assert pair[role].role == role
    fleet.wait(15)

    assert outcome(replies) == end and (late is None or outcome(late) == "draining")
    assert pair["prefill"].role == pair["decode"].role
    for worker in pair.values():
        assert not (worker.engine.end.links or worker.engine.links() or worker.ranks[0].links)
        assert worker.engine.end.counts["links_broken"] == worker.engine.scheduler.pool.in_use == 0


def test_a_running_stream_does_not_delay_the_change_and_ends_in_full():
    fleet = Fleet()
    prefill, decode = fleet.add("prefill"), fleet.add("decode", token_s=0.01)
    replies = fleet.ask(prefill, decode, max_tokens=300)
    fleet.wait(0.1)

    decode.change_role(TO_PREFILL)
    fleet.wait(1)

    assert decode.role == "prefill" and outcome(replies) is None
    fleet.wait(5)
    assert (len(replies), outcome(replies)) == (300, "length")


def test_a_leg_that_was_read_under_the_old_role_is_refused_however_late():
    fleet, replies = Fleet(), []
    prefill, former = fleet.add("prefill"), fleet.add("prefill")
    former.change_role(TO_DECODE)
    fleet.wait(2 * STALE_S)

    job = Job([1], 1, room=RoomAddress(str(prefill), 8998, 1), role="prefill")
    former.submit(Leg(job, replies.append))

    assert [reply.code for reply in replies] == ["draining"]


@pytest.mark.parametrize(
    ("old", "new", "named", "is_taken"),
    [
        ("auto", "prefill", "alias", True),
        ("auto", "prefill", "another", False),
        ("prefill", "decode", "alias", False),
        ("prefill", "decode", "another", True),
    ],
)
def test_legs_are_told_apart_when_the_router_has_its_own_name_for_the_worker(
    old, new, named, is_taken
):
    fleet = Fleet()
    worker = fleet.add(old)
    worker.change_role(RoleRequest(role=new))
    fleet.wait(1)
    job = Job([1], 1, room=RoomAddress(named, worker.settings.link_port, 1), dialled_host="alias")

    with nullcontext() if is_taken else pytest.raises(ApiError, match=f"has become a {new}"):
        worker.roles.check(job, worker.clock())


def test_a_crash_after_a_change_is_not_blamed_on_the_prefill_of_an_earlier_stream():
    fleet = Fleet()
    prefill, decode = fleet.add("prefill"), fleet.add("decode", token_s=0.01)
    replies = fleet.ask(prefill, decode, max_tokens=300)
    fleet.wait(0.1)
    decode.change_role(TO_PREFILL)
    fleet.wait(1)

    decode.lost(0)

    assert decode.role == "prefill"
    assert (outcome(replies), replies[-1][1].owner) == ("worker_crashed", "decode")


def test_a_decode_that_dials_a_former_prefill_forgets_it():
    fleet = Fleet()
    former, decode = fleet.add("prefill"), fleet.add("decode")
    former.change_role(TO_DECODE)
    fleet.wait(1)

    replies = fleet.ask(former, decode)
    fleet.wait(1)

    assert (outcome(replies), replies[0][1].owner) == ("draining", "prefill")
    assert decode.engine.links() == ()


def test_only_one_change_is_under_way_and_a_drain_overrules_it():
    fleet = Fleet()
    worker = fleet.add("auto")
    worker.change_role(TO_PREFILL)
    worker.change_role(TO_PREFILL)

    beat = worker.heartbeat()
    assert (beat.state, beat.next_role, beat.role_changes) == ("starting", "prefill", 1)
    assert refusal(worker, TO_DECODE) == "role_changing"
    worker.drain()
    assert worker.heartbeat().state == refusal(worker, TO_DECODE) == "draining"
    fleet.wait(1)
    assert (worker.role, worker.state) == ("decode", "stopped")


@pytest.mark.parametrize(("mode", "flags"), [("null", {}), ("decode", {"ssl_certfile": "a.pem"})])
def test_a_worker_that_cannot_take_links_keeps_its_role(mode, flags):
    assert refusal(Fleet().add(mode, **flags), TO_PREFILL) == "role_fixed"


@pytest.mark.parametrize(
    ("mode", "flags", "bound", "for_links"),
    [
        ("prefill", {}, 8998, 8998),
        ("decode", {"disaggregation_bootstrap_port": 9000}, None, 30001),
        ("auto", {}, None, 30001),
        ("auto", {"disaggregation_bootstrap_port": 9000}, 9000, 9000),
        ("auto", {"ssl_certfile": "a.pem"}, 8998, 8998),
    ],
)
def test_a_second_port_is_bound_only_if_it_is_wanted_or_needed(mode, flags, bound, for_links):
    settings = WorkerSettings(model_path="toy", disaggregation_mode=mode, **flags)

    assert (settings.bootstrap_port, settings.link_port) == (bound, for_links)
