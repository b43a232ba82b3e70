import asyncio

import pytest

from testing.cluster import Cluster
from testing.models import tiny_model


@pytest.fixture(scope="package")
def _shared(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("shared"), tiny_model(generation={"top_k": 5})) as cluster:
        cluster.add_router()
        # Small chunks and pieces, so that most prompts cross in several parts.
        flags = "--chunked-prefill-size", 24, "--handoff-piece-tokens", 20
        cluster.prefill = cluster.add_worker("prefill", *flags)
        cluster.decode = cluster.add_worker("decode", *flags)
        cluster.alone = cluster.add_worker("null", "--disable-radix-cache", register=False)
        asyncio.run(cluster.ready(cluster.prefill, cluster.decode))
        asyncio.run(cluster.alone.ready())
        asyncio.run(cluster.router.settled())
        yield cluster


@pytest.fixture
async def shared(_shared):
    """A router with a `prefill` and a `decode`, and beside them one worker that serves `alone`."""
    yield _shared
    await _shared.prefill.at_rest()
    await _shared.decode.at_rest()
