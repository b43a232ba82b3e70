import asyncio
import socket

from pdcore.addresses import Endpoint
from pdcore.tasks import Tasks
from router.upstream import Connection, Origin, Upstreams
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
