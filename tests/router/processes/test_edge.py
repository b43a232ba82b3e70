"""An edge that runs on the test's loop, with the test as its parent."""

import asyncio
import socket

import pytest

from pdcore.config.keyring import Keyring
from router.processes import edge
from router.processes import messages as m
from router.processes.channel import Channel
from router.settings import RouterSettings
from router.tenants.sections import Sections
from router.traffic.recorder import Recorder
from testing.waiting import until

CONFIGURE = m.Configure({"api_key": ("key",)}, Sections())
PING = m.Ping(wants_counts=False, wants_traffic=True, spare_connections=0)


class Parent:
    def __init__(self):
        self.heard, self.is_closed = [], asyncio.Event()
        self.channel = Channel(m.ToParent, self.heard.append, self.is_closed.set)

    def send(self, *messages):
        for message in messages:
            self.channel.send(message)


@pytest.fixture
async def parent(monkeypatch):
    monkeypatch.setattr(edge, "settle_heap", lambda: None)
    settings = RouterSettings().model_copy(update={"api_key": Keyring(())})
    (ours, theirs), (dealer, sockets) = socket.socketpair(), socket.socketpair()
    with dealer, sockets:
        parent = Parent()
        parent.edge = asyncio.create_task(edge.run(settings, theirs, sockets))
        await parent.channel.connect(ours)
        yield parent
        parent.channel.close()
        await asyncio.wait_for(parent.edge, 60)


async def test_an_edge_asks_for_no_connections_until_it_has_its_keys(parent):
    """Its first answer to a ping is what makes the parent deal connections to it."""
    parent.send(PING, CONFIGURE, PING, m.Pong({}, 0))  # the last message ends the edge

    await asyncio.wait_for(parent.is_closed.wait(), 60)

    assert [type(message) for message in parent.heard] == [m.Pong]


@pytest.mark.parametrize(
    "lost",
    [m.Configure({}, "no sections"), m.Configure({"no_such_secret": ()}, Sections())],
    ids=["not decoded", "not applied"],
)
async def test_an_edge_that_loses_new_keys_ends_and_does_nothing_more(parent, lost):
    parent.send(CONFIGURE, PING)
    await until(lambda: parent.heard)

    parent.send(lost, PING)

    assert await asyncio.wait_for(parent.edge, 60) == 1
    await asyncio.wait_for(parent.is_closed.wait(), 60)
    assert [type(message) for message in parent.heard] == [m.Pong]


async def test_a_summary_that_fails_does_not_make_an_edge_look_frozen(parent, monkeypatch, caplog):
    monkeypatch.setattr(Recorder, "_publish_summary", lambda recorder: 1 / 0)

    parent.send(CONFIGURE, PING)

    await until(lambda: parent.heard, "an answer to the ping")
    assert "a summary of traffic was lost" in caplog.text
