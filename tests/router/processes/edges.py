"""Finds a router's edge processes, and gives a test a connection to each."""

import contextlib
import json

import aiohttp
import psutil

from tests.router.puppets import COMPLETIONS, MODEL, Call
from tests.router.tenants.config_file import key


class Client:
    """One connection that is kept alive, and so stays at one edge."""

    def __init__(self, stage):
        self.url, self.http = stage.url, aiohttp.ClientSession()

    def ask(self, tenant=None, headers=None, **fields):
        body = json.dumps({"model": MODEL, "prompt": "Hi"} | fields)
        return Call(self.http, self.url + COMPLETIONS, body, key(tenant) if tenant else headers)


def edges_of(stage):
    children = psutil.Process(stage.router.pid).children()
    return sorted(filter(is_alive, children), key=lambda child: child.cmdline()[-3])


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


async def spread(stage):
    return [await stage.metric("process_connections", process=number) for number in "01"]


@contextlib.asynccontextmanager
async def a_client_at_each_edge(stage, tenant=None):
    """In the order of the edges' numbers."""
    clients = {}
    async with contextlib.AsyncExitStack() as stack:
        while len(clients) < 2:  # a connection of the test's own may still be counted
            before, client = await spread(stage), Client(stage)
            await stack.enter_async_context(client.http)
            assert (await client.ask(tenant)).status == 200
            after = await spread(stage)
            clients.setdefault(int(after[1] > before[1]), client)
        yield clients[0], clients[1]
