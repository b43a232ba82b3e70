"""A stalled link is given up within seconds and a slow one is not, on virtual time."""

import msgspec
import pytest

from bootstrap.api.app import MAX_HEARTBEAT_BYTES
from tests.simulation.test_fairness import Fleet, outcome
from workers.engine.jobs import Job, RoomAddress
from workers.handoff import protocol
from workers.handoff.decode import MAX_PEERS
from workers.messages import Moving

on_both_backends = pytest.mark.parametrize("serial", [False, True], ids=["gloo", "nccl"])


def linked(serial, prefills=1, decodes=2, **flags):
    fleet = Fleet(serial)
    prefills = [fleet.add("prefill", **flags) for _ in range(prefills)]
    decodes = [fleet.add("decode", **flags) for _ in range(decodes)]
    for prefill in prefills:
        for decode in decodes:
            fleet.ask(prefill, decode)
    fleet.wait(2)
    return fleet, *prefills, *decodes


def kv_pairs(prefill, decode):
    [link] = [c for c in decode.connections.values() if c.ends["prefill"][0] is prefill]
    return list(link.groups.values())


def as_released(worker):
    """Make a worker's messages those of the first release, which has no `begun`."""
    send = worker.to_peer

    def to_peer(link, data):
        epoch, message = msgspec.msgpack.decode(data)
        message.pop("begun", None)
        send(link, msgspec.msgpack.encode((epoch, message)))

    worker.to_peer = to_peer
    worker.engine.end._fail_if_stalled = lambda link, now: None


@on_both_backends
@pytest.mark.parametrize("tp_size", [1, 2])
def test_silent_loss_on_one_pair_costs_its_link_within_seconds(serial, tp_size):
    fleet, prefill, cut_off, sound = linked(serial, tp_size=tp_size)
    kv_pairs(prefill, cut_off)[-1].muted = True
    lost = fleet.ask(prefill, cut_off)
    fleet.wait(0.1)

    other = fleet.ask(prefill, sound)
    fleet.wait(10)

    [(seconds, error)] = lost
    assert 3 < seconds < 5.5
    assert f"to decode {cut_off.url} failed: a transfer made no progress" in error.message
    assert outcome(other) == "answered" and other[0][0] < (4 if serial else 0.5)


def test_a_stalled_build_gives_the_next_link_its_turn():
    fleet, prefill = linked(serial=False, decodes=0)
    cut_off, sound = fleet.add("decode"), fleet.add("decode")
    cut_off.ranks[0]._post = lambda *_: None
    lost = fleet.ask(prefill, cut_off)
    fleet.wait(0.1)

    other = fleet.ask(prefill, sound)
    fleet.wait(10)

    assert "building it made no progress on the KV path" in lost[0][1].message
    assert outcome(other) == "answered" and other[0][0] < 4


@pytest.mark.parametrize(("serial", "seconds"), [(False, 200), (True, 15)], ids=["gloo", "nccl"])
def test_a_slow_transfer_that_keeps_moving_is_not_cut(serial, seconds):
    fleet, prefill, slow = linked(serial, decodes=1)
    kv_pairs(prefill, slow)[0].seconds = seconds

    answer = fleet.ask(prefill, slow)
    fleet.wait(seconds + 2)

    assert outcome(answer) == "answered" and answer[0][0] > seconds


def test_a_slow_transfer_that_stops_moving_is_cut():
    fleet, prefill, slow = linked(serial=False, decodes=1)
    [pair] = kv_pairs(prefill, slow)
    pair.seconds = 100
    answer = fleet.ask(prefill, slow)
    fleet.wait(30)

    pair.muted = True
    fleet.wait(5)

    assert outcome(answer) == "link_broken" and answer[0][0] > 33


def test_on_nccl_a_link_that_waits_behind_a_slow_one_is_not_taken_for_stalled():
    fleet, slow, other, decode = linked(serial=True, prefills=2, decodes=1)
    kv_pairs(slow, decode)[0].seconds = 10
    first = fleet.ask(slow, decode)
    fleet.wait(0.5)

    second = fleet.ask(other, decode)
    fleet.wait(0.5)
    # A real rank posts the second receive at once, though the GPU cannot start it yet.
    waiting = next(link for link in decode.engine.end.links.values() if link.name == other.url)
    decode.reported(0, Moving(waiting.number, waiting.sequence))
    fleet.wait(12)

    assert (outcome(first), outcome(second)) == ("answered", "answered") and second[0][0] > 9


@pytest.mark.parametrize("released", [0, 1], ids=["prefill", "decode"])
def test_with_a_released_peer_a_stall_is_left_to_the_link_timeout(released):
    fleet = Fleet()
    prefill, cut_off, sound = fleet.add("prefill"), fleet.add("decode"), fleet.add("decode")
    as_released([prefill, cut_off][released])
    fleet.ask(prefill, cut_off), fleet.ask(prefill, sound)
    fleet.wait(2)
    kv_pairs(prefill, cut_off)[0].muted = True

    lost = fleet.ask(prefill, cut_off)
    fleet.wait(25)

    assert "outlasted --link-timeout" in lost[0][1].message


def test_a_refused_link_is_redialled_less_and_less_often():
    fleet, prefill, first = linked(serial=False, decodes=1, max_links=1)
    refused = fleet.add("decode")
    fleet.ask(prefill, refused)

    for _ in range(40):
        fleet.ask(prefill, first)
        fleet.wait(1)

    [status] = refused.engine.links()
    assert "--max-links, 1" in status.reason
    assert 4 <= status.epoch <= 9, "each dial has a new epoch"


def test_a_prefill_that_drains_leaves_no_broken_link_behind():
    fleet, prefill, decode = linked(serial=False, decodes=1)

    prefill.drain()
    fleet.wait(0.4)

    assert prefill.engine.stopped
    assert (decode.engine.links(), decode.engine.end.counts["links_broken"]) == ((), 0)


@pytest.mark.parametrize(
    ("templates", "result"),
    [(("a", "a"), "answered"), (("a", ""), "answered"), (("a", "b"), "link_broken")],
    ids=["same", "released-peer", "different"],
)
def test_workers_link_unless_they_name_different_chat_templates(templates, result):
    fleet = Fleet()
    pair = fleet.add("prefill"), fleet.add("decode")
    for worker, template in zip(pair, templates, strict=True):
        end = worker.engine.end
        end.me = msgspec.structs.replace(end.me, template_fingerprint=template)

    answer = fleet.ask(*pair)
    fleet.wait(1)

    assert outcome(answer) == result


def test_no_number_of_failing_prefills_makes_a_heartbeat_too_large():
    fleet = Fleet()
    decode = fleet.add("decode")
    decode.dial = decode.to_peer = decode.hang_up = lambda *_: None
    bye = protocol.encode(1, protocol.Bye(protocol.Fault(503, "link_broken", "\x01" * 10_000)))
    for room in range(1, MAX_PEERS + 1):
        address = RoomAddress(".".join(["a" * 60] * 4), room, room)
        decode.engine.submit(Job([1], 1, room=address), lambda _: None, 0)
        decode.engine.end.received(room, bye, 0)

    beat = decode.heartbeat()

    assert len(beat.links) == MAX_PEERS and len(beat.model_dump_json()) < MAX_HEARTBEAT_BYTES
