"""Whatever another node sends is acted on, ignored, or ends the worker with a named cause."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdcore.errors import Cause
from tests.workers.damage import damaged
from workers import messages as m
from workers.node.follower import Follower
from workers.node.followers import _Follower
from workers.node.leader import Leader
from workers.node.network import protocol
from workers.node.network.wire import Wire
from workers.settings import WorkerSettings

TERMS = {"--tp-size": "2"}
JOIN = protocol.Join(1, "http://127.0.0.1:2", TERMS, [7])
REPORTS = (
    *(m.Beat("idle", 1, 0, 0, False), m.Ready(), m.Done(1), m.Notice("n"), m.Moving(1, 1)),
    *(
        m.Loaded("cpu", "float32", "gloo", 1, 1),
        m.StorePut(0, "k", b"v"),
        m.Failed("p", "e", "", True),
    ),
)
FROM_FOLLOWER = (
    *(JOIN, protocol.Ping(), protocol.Drain(), protocol.Lost(1, "gone", "words")),
    protocol.Quit(Cause(kind="silent", rank=0, node_rank=0, error="e").model_dump_json()),
    *(protocol.Reported(1, report) for report in REPORTS),
)


def settings_of(node_rank):
    return WorkerSettings(
        model_path="toy", tp_size=2, nnodes=2, node_rank=node_rank, dist_init_addr="127.0.0.1:1"
    )


def from_leader():
    status = protocol.Status(Leader(settings_of(0)).heartbeat().model_dump_json())
    return status, protocol.Refuse("no"), protocol.Ordered(m.Plan(1, [m.Disconnect(1)]))


def frames(rng, messages):
    chosen = [protocol.encode(rng.choice(messages)) for _ in range(rng.randint(1, 4))]
    return [damaged(rng, frame) if rng.random() < 0.8 else frame for frame in chosen]


def leader_after(frames, stage):
    """The leader, once a connection that is `new`, `joined` or `started` has sent these."""
    leader, connection = Leader(settings_of(0)), _Follower(Wire())
    leader.terms = lambda: TERMS
    followers = leader.followers
    followers._connected.append(connection)
    if stage != "new":
        followers._received(connection, protocol.encode(JOIN))
    followers._started = stage == "started"
    for frame in frames:
        followers._received(connection, frame)
    leader.tick(leader.clock())
    leader.heartbeat().model_dump_json()
    assert stage == "started" or not leader.ended, "a node that never started ended the worker"
    assert (leader.state == "failed") == bool(leader.incident)
    return leader


def follower_after(frames, started):
    follower = Follower(settings_of(1))
    follower._started = started
    for frame in frames:
        follower._received(None, frame)
    follower.reason(), follower.rank_statuses(), follower.heartbeat()
    return follower


@settings(max_examples=300)
@given(st.randoms(use_true_random=False), st.sampled_from(["new", "joined", "started"]))
def test_no_frame_from_a_follower_raises_in_the_leader(rng, stage):
    leader_after(frames(rng, FROM_FOLLOWER), stage)


@given(st.randoms(use_true_random=False), st.booleans())
def test_no_frame_from_a_leader_raises_in_the_follower(rng, started):
    follower = follower_after(frames(rng, from_leader()), started)

    assert (follower.state == "failed") == bool(follower.incident)


@given(st.binary(max_size=40), st.sampled_from([protocol.from_follower, protocol.from_leader]))
def test_any_bytes_give_a_message_or_a_typed_error(data, decoder):
    with contextlib.suppress(protocol.NodeMessageError):
        assert isinstance(protocol.decode(decoder, data), protocol.Message)


@pytest.mark.parametrize(
    "frame",
    [
        b"\xc1",
        protocol.encode(protocol.Quit("{")),
        protocol.encode(protocol.Quit('{"kind": "exit", "error": "", "rank": 99}')),
    ],
    ids=["no-message", "no-cause", "no-such-rank"],
)
def test_a_follower_that_breaks_the_protocol_is_named_as_the_cause(frame):
    cause = leader_after([frame], "started").incident.cause

    assert cause.node_rank == 1 and "broke the protocol" in cause.error


def test_a_leader_that_breaks_the_protocol_ends_only_a_follower_that_has_started():
    frame = protocol.encode(protocol.Status("{}"))

    assert not follower_after([frame], started=False).ended
    cause = follower_after([frame], started=True).incident.cause
    assert cause.node_rank == 0 and "broke the protocol" in cause.error
