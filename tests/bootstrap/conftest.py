import asyncio

import pytest

from bootstrap.replication import replicas
from bootstrap.running import feed, registry


@pytest.fixture
async def start(monkeypatch):
    """Starts a server of `servers.py`. Registries in this process hurry their own timers."""
    monkeypatch.setattr(registry, "SETTLE_S", 0.2)
    monkeypatch.setattr(registry, "TICK_S", 0.02)
    monkeypatch.setattr(feed, "BATCH_S", 0.05)
    monkeypatch.setattr(replicas, "WAIT_S", 0.2)
    servers = []

    async def start(server):
        servers.append(server)
        return await server.start()

    yield start
    await asyncio.gather(*(server.stop() for server in servers))
