import pytest

from tests.workers.api.edge import ScriptedBackend, edge


@pytest.fixture
def backend():
    scripted = ScriptedBackend()
    yield scripted
    assert scripted.open == 0


@pytest.fixture
async def http(backend):
    async with edge(backend) as client:
        yield client
