import aiohttp
import pytest

from tests.router.puppets import Stage


@pytest.fixture
async def stage(services):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        stage = Stage(services, http)
        yield stage
        await stage.close()
    for service in services.all:
        assert "Traceback" not in service.log
