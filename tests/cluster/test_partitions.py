"""Silent loss on any one path fails no request, and the log names that path."""

import shutil

import pytest
import pytest_asyncio

from testing.cluster import Cluster
from testing.namespaces import network
from testing.partitions import PATHS, PartitionedCluster

pytestmark = [pytest.mark.programs, pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def partitioned(tmp_path_factory):
    if not (shutil.which("nft") and shutil.which("tc")):
        pytest.skip("these need nft and tc, from nftables and iproute2")
    with network() as net, Cluster(tmp_path_factory.mktemp("partitions")) as cluster:
        partitioned = PartitionedCluster(net, cluster)
        await partitioned.start()
        yield partitioned


async def test_a_slow_transfer_is_not_cut_and_its_prefill_serves_others(partitioned):
    slow, *others = await partitioned.throttled_transfer(seconds=7)

    assert [result.fault for result in (slow, *others) if result.fault] == []
    assert slow.delay > 5, "the throttle must outlast the limit on a stall"
    assert await partitioned.prefills[0].metric("pdgate_kv_links_broken_total") == 0


@pytest.mark.parametrize("name", PATHS)
async def test_silent_loss_fails_no_request_and_the_log_names_the_path(partitioned, name):
    # A registry takes a few seconds to give up on a worker that it cannot hear.
    trial = await partitioned.trial(name, seconds=6 if "registry" in name else 0)

    assert trial.faults == []
    assert trial.naming
    assert trial.misplaced_blame == []
    assert bool(trial.delays(on_path=True)) == ("registry" not in name)
