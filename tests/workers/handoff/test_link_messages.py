"""Whatever a peer sends, it costs at most its link."""

import itertools
import logging
import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdcore.errors import ApiError
from testing.simulation.checker import pages_are_conserved
from testing.simulation.ranks import VOCABULARY
from testing.simulation.scenario import START_S, Cluster
from tests.workers.damage import damaged
from workers import messages
from workers.handoff import protocol
from workers.handoff.layout import Layout
from workers.handoff.protocol import Fault, First, LinkError, Piece
from workers.messages import Token
from workers.node.processes.ranks import _Channel


def any_message(rng, rooms=(1,), sequence=1):
    room, fault = rng.choice(rooms), Fault(503, "peer_left", "é")
    first = rng.choice([None, First(Token(rng.choice([1, -1, 2**40]), -0.5), 0, [])])
    pieces = [Piece(room, rng.choice([0, 1]), rng.randrange(20), first)] * rng.randrange(3)
    return rng.choice(
        [
            protocol.Hello("http://a:1", "id", "boot", "gloo", Layout(2, 4, 2), 16),
            *(protocol.Ask(), protocol.Grant(), protocol.Built(), protocol.Ping(True, sequence)),
            *(protocol.Key("k", b"v"), protocol.Trouble("t"), protocol.Bye(fault)),
            *(protocol.Join(room, b"x"), protocol.Meet(room), protocol.Commit(room)),
            *(protocol.Claim(room, rng.randrange(60)), protocol.Leave(room, fault)),
            *(protocol.Offer(sequence, pieces), protocol.Accept(sequence)),
        ]
    )


@given(st.randoms(use_true_random=False), st.integers(0, 2**63))
def test_a_message_survives_a_round_trip_and_no_part_of_it_passes(rng, epoch):
    data = protocol.encode(epoch, message := any_message(rng))
    assert protocol.decode(data) == (epoch, message)
    for cut in range(len(data)):
        with pytest.raises(LinkError):
            protocol.decode(data[:cut])


@given(st.randoms(use_true_random=False), st.binary(min_size=1, max_size=4))
def test_damaged_bytes_give_a_typed_error_or_a_well_formed_message(rng, noise):
    data = protocol.encode(1, any_message(rng))
    at = rng.randrange(len(data))
    try:
        _, message = protocol.decode(data[:at] + noise + data[at + len(noise) :])
    except LinkError:
        return
    assert isinstance(message, protocol.LinkMessage)


def test_a_message_of_version_1_is_still_understood():
    wire = msgspec.msgpack.encode([3, {"type": "Claim", "room": 7, "start": 16, "added": "later"}])
    assert protocol.decode(wire) == (3, protocol.Claim(7, 16))


def test_a_peer_cannot_dress_a_failure_as_a_success():
    with pytest.raises(LinkError, match="status"):
        protocol.decode(protocol.encode(1, protocol.Leave(7, Fault(200, "fine", "fine"))))


def test_no_message_out_of_turn_breaks_an_engine():
    logging.disable()
    try:
        dropped = sum(interrupt(seed) for seed in range(150))
    finally:
        logging.disable(logging.NOTSET)
    assert dropped > 50


@settings(max_examples=60)
@given(st.integers(0, 1000), st.randoms(use_true_random=False))
def test_no_damaged_message_breaks_an_engine_or_its_heartbeat(seed, rng):
    interrupt(seed, lambda frame: damaged(rng, frame))


def interrupt(seed, change=lambda frame: frame):
    """Say something at random on each link of a busy simulated cluster, in whatever phase."""
    cluster, rng, dropped = Cluster(seed), random.Random(seed), 0
    for number in range(12):
        cluster.world.after(START_S, cluster._arrive, f"request{number}")
    cluster.world.run_until(START_S + rng.random() * rng.choice([0.01, 0.2]))
    for worker in cluster.current.values():
        engine, now = worker.engine, worker.clock()
        for link in list(engine.end.links.values()):
            for _ in range(3):
                message = any_message(rng, [*engine.end.rooms.open, 99], link.sequence + 1)
                engine.end.received(link.number, change(protocol.encode(link.epoch, message)), now)
                engine.step(now)
            dropped += link.number not in engine.end.links
        engine.tick(now)
        worker.heartbeat().model_dump_json()
        pages_are_conserved(engine.scheduler)
        for sequence in engine.scheduler.live:
            assert all(0 <= token < VOCABULARY for token in sequence.tokens)
    return dropped


@given(st.lists(st.integers(0, 400), max_size=8))
def test_any_cut_of_a_ranks_bytes_gives_the_same_reports(cuts):
    reports = [messages.Ready(), messages.StorePut(1, "key", bytes(300)), messages.Done(2)]
    data, heard = b"".join(map(messages.frame, reports)), []
    channel, edges = _Channel(heard.append), [0, *sorted(cuts), len(data)]

    for start, end in itertools.pairwise(edges):
        channel.data_received(data[start:end])

    assert heard == reports


def test_an_error_reads_the_same_from_either_leg():
    error = ApiError(400, "invalid_grammar", "it cannot be enforced", param="response_format")

    sent = msgspec.msgpack.encode(Fault.of(error))

    assert msgspec.msgpack.decode(sent, type=Fault).error().body() == error.body()
