import asyncio
import gzip
import socket

from hypothesis import given
from hypothesis import strategies as st

from pdcore.addresses import Endpoint
from pdcore.tasks import Tasks
from router.upstream import Connection, Leg, Origin, Upstreams, discard
from tests.router.puppets import Puppet


def test_no_connection_is_used_at_the_age_when_engines_close_it():
    origin = Origin(Endpoint("engine", 80))
    for since in (80, 94, 96, 98, 99):
        connection = Connection(origin)
        connection.since, origin.idle[connection] = since, None
    taken = iter(lambda: origin.take_idle(now=100), None)
    assert [connection.since for connection in taken] == [99, 98, 80]


async def test_a_leg_tries_each_address_of_a_name_and_keeps_them_while_dns_is_down(monkeypatch):
    puppet, addresses = await Puppet("decode", []).start(), ["127.0.0.2", "127.0.0.1"]

    async def look_up(host, port, **_):
        if not addresses:
            raise socket.gaierror(socket.EAI_AGAIN, "no answer")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (each, port)) for each in addresses]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", look_up)
    async with Tasks() as tasks:
        upstreams, origin = Upstreams(tasks, None, 30), Origin(Endpoint("engine", puppet.port))
        for _ in range(2):
            leg = await upstreams.fetch(origin, "/health", timeout=30)
            assert leg.status == 200, leg.why
            addresses.clear()
    puppet.kill()


class Wire:
    """A transport that accepts whatever is written to it."""

    def __getattr__(self, name):
        return lambda *_: False


def outcome_of(pieces):
    origin, ended = Origin(Endpoint("engine", 80)), []
    origin.silent_s = 0
    connection, leg = Connection(origin), Leg(ended.append)
    connection.connection_made(Wire())
    connection.send(leg, [])
    for piece in pieces:
        if leg.is_open:
            connection.data_received(piece)
    connection.connection_lost(None)
    assert ended == [leg] and leg.broke != "ours"
    return leg.broke or (leg.status, leg.body)


PACKED = gzip.compress(b"hello")
REPLIES = [
    b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nhello",
    b"HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 200 OK\r\nConnection: close\r\n\r\nhello",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nConnection: close\r\n\r\n" + PACKED,
]


def in_pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@given(st.sampled_from(REPLIES), st.integers(1, 40))
def test_a_reply_reads_the_same_in_any_split(reply, size):
    assert outcome_of(in_pieces(reply, size)) == (200, b"hello")


@given(st.sampled_from(REPLIES), st.integers(0, 90), st.binary(max_size=4), st.integers(1, 40))
def test_a_damaged_reply_ends_its_leg_once_with_a_body_or_a_typed_break(reply, at, noise, size):
    outcome = outcome_of(in_pieces(reply[:at] + noise + reply[at + 2 :], size))

    assert outcome in ("lost", "garbled") or isinstance(outcome[1], bytes)


def test_a_replys_trailers_do_not_become_the_next_replys_headers():
    origin, legs = Origin(Endpoint("engine", 80)), [Leg(discard), Leg(discard)]
    origin.pools, origin.silent_s = True, 0
    connection = Connection(origin)
    connection.connection_made(Wire())

    for leg in legs:
        connection.send(leg, [])
        connection.data_received(REPLIES[2].removesuffix(b"\r\n") + b"x-usage-of: a team\r\n\r\n")

    assert [(leg.body, len(leg.headers)) for leg in legs] == [(b"hello", 1)] * 2
